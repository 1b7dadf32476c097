"""LoRA files: how users name them. The package's other modules read, merge and write them."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

import pydantic

from vcore.digests import file_digest
from vcore.errors import VcoreError, suggest
from vcore.files import user_path
from vcore.lora._files import locate, pinned, read_record

__all__ = ["Lora", "trained_for"]

_SUFFIXES = re.compile(r"(?P<file>.+?)(:(?P<strength>[^:@/\\]*))?(@(?P<expert>[0-9]{1,3}))?", re.DOTALL)


@dataclass(frozen=True)
class Lora:
    """A safetensors file, a PEFT folder or a hub's `owner/name[@REVISION][/FILE]`, and how to apply it.

    `expert` counts a model's DiTs from 1, in the order in which they denoise; None means the one that the file is
    for, or all if it does not say. With `allow_unmatched`, keys that fit nothing in the model are skipped with a
    warning. Without `merge` it is applied as a request's are: beside the weights, which stay as they are.
    """

    file: str | os.PathLike[str]
    strength: float = 1.0
    expert: int | None = None
    allow_unmatched: bool = False
    merge: bool = True


def trained_for(lora: Lora) -> dict[str, Any]:
    """The settings, as in a `vcore.json`, that a LoRA which vcore trained needs. Other LoRAs have none."""
    record = read_record(locate(lora.file))
    return record.settings if record else {}


def describe_lora(lora: Lora) -> dict[str, Any]:
    """For a video's metadata: a file by its name and digest, and a hub's by its commit."""
    file = pinned(lora.file) or {"name": user_path(lora.file).absolute().name, "sha256": file_digest(locate(lora.file))}
    others = {
        name: x for name in ("expert", "allow_unmatched", "merge") if (x := getattr(lora, name)) != getattr(Lora, name)
    }
    return {"file": file, "strength": lora.strength, **others}


def split_suffixes(text: str) -> dict[str, str]:
    """The fields in `FILE[:STRENGTH][@EXPERT]`. A file's name may itself hold those signs."""
    match = None if os.path.lexists(user_path(text)) else _SUFFIXES.fullmatch(text)
    if match and match["strength"] is not None and os.path.lexists(user_path(file := text[: match.end("strength")])):
        return {"file": file, "expert": match["expert"]}
    return {name: value for name, value in match.groupdict().items() if value is not None} if match else {"file": text}


def _one(given: Any) -> Lora:
    if isinstance(given, Lora):
        values = vars(given)
    elif isinstance(given, str):
        values = split_suffixes(given)
    elif isinstance(given, os.PathLike | tuple):
        values = dict(zip(("file", "strength"), given if _is_pair(given) else (given,), strict=False))  # type: ignore
    else:
        values = dict(given) if isinstance(given, Mapping) else {}
    known = [field.name for field in fields(Lora)]
    if unknown := [name for name in values if name not in known]:
        raise VcoreError(f"lora: unknown option {unknown[0]!r}. {suggest(str(unknown[0]), known)}")
    if not isinstance(file := values.get("file"), str | os.PathLike) or not os.fspath(file):
        raise VcoreError(f"a LoRA is FILE[:STRENGTH][@EXPERT], a (file, strength) or a vcore.Lora, not {given!r:.80}")

    def field(name: str, kind: Any, wanted: str) -> Any:
        value = getattr(Lora, name) if values.get(name) is None else values[name]
        try:
            return pydantic.TypeAdapter(kind).validate_python(value)
        except pydantic.ValidationError:
            raise VcoreError(f"the {name} of the LoRA {file} must be {wanted}, not {value!r:.40}") from None

    return Lora(
        os.fspath(file),
        field("strength", pydantic.FiniteFloat, "a number, as in FILE:0.8"),
        field("expert", pydantic.PositiveInt | None, "1 or more"),
        field("allow_unmatched", bool, "true or false"),
        field("merge", bool, "true or false"),
    )


def _is_pair(given: Any) -> bool:
    return isinstance(given, tuple) and len(given) == 2 and isinstance(given[1], int | float)


def parse_loras(given: Any) -> tuple[Lora, ...]:
    """From None, one LoRA in any of its forms, or a list of them."""
    several = isinstance(given, list | tuple) and not _is_pair(given)
    return tuple(map(_one, given if several else () if given is None else [given]))
