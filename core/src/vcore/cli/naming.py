"""Names output files after their prompts."""

import hashlib
import itertools
import logging
import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.media.comment import SUFFIXES, read_settings
from vcore.pipeline import Pipeline
from vcore.request import Request

log = logging.getLogger("vcore")

_MAX_SLUG_BYTES = 60
_VIRAMA = 9  # The combining class of the signs that join two consonants into one letter.
_THAI_AND_LAO_AM = "\u0e33\u0eb3"  # Vowel signs that Unicode classes as letters.


def _letters(text: str) -> list[str]:
    """Letters and digits, each with the marks that belong to it, and a dash for whatever stands between words."""
    letters = ["-"]
    for character in unicodedata.normalize("NFC", text.lower()):
        category = unicodedata.category(character)
        if category == "Cf" or "VARIATION SELECTOR" in unicodedata.name(character, ""):
            continue  # These are invisible.
        is_mark = category in ("Mn", "Mc") or character in _THAI_AND_LAO_AM
        is_conjunct = character.isalpha() and unicodedata.combining(letters[-1][-1]) == _VIRAMA
        if letters[-1] != "-" and (is_mark or is_conjunct):
            letters[-1] += character
        elif character.isalnum():
            letters.append(character)
        elif letters[-1] != "-":
            letters.append("-")
    return letters[1:]


def slug(prompt: str) -> str:
    """Words of any script, joined by dashes and short enough for any file system."""
    name = ""
    for letter in _letters(prompt):
        if len((name + letter).encode()) > _MAX_SLUG_BYTES:
            break
        name += letter
    return name.strip("-") or "video"


def is_folder(output: str) -> bool:
    path = user_path(output)
    return output.endswith(("/", os.sep)) or os.path.isdir(path) or not path.suffix  # noqa: PTH112 (never raises)


def free_name(folder: Path, stem: str, ending: str) -> Path:
    names = (folder / (f"{stem}-{count}{ending}" if count > 1 else stem + ending) for count in itertools.count(1))
    return next(path for path in names if not os.path.lexists(path))


def suffixes(pipe: Pipeline) -> tuple[str, ...]:
    return (*SUFFIXES, product.suffix) if (product := pipe.model.product_type) else SUFFIXES


def stored_settings(path: Path, pipe: Pipeline) -> dict[str, Any] | None:
    product = pipe.model.product_type
    return read_settings(path) or (product.read_settings(path) if product else None)


def with_seed(path: Path, seed: int | None, pipe: Pipeline) -> Path:
    suffix = path.suffix if path.suffix.lower() in suffixes(pipe) else ""
    return path if seed is None else path.with_name(f"{path.name.removesuffix(suffix)}-{seed}{suffix}")


def is_empty(path: Path) -> bool:
    return path.is_file() and not path.is_symlink() and not path.stat().st_size


def _holds(path: Path, settings: Mapping[str, Any], pipe: Pipeline) -> bool:
    stored = stored_settings(path, pipe) or {}
    return all(stored.get(name) == value for name, value in settings.items())


class RowNames:
    """Names that end in a digest of what was asked for, so a finished row is recognised even if rows have moved."""

    def __init__(self, folder: Path, pipe: Pipeline, overwrite: bool, crf: int | None = None) -> None:
        self._folder, self._pipe, self._overwrite = folder, pipe, overwrite
        self._quality, self._given = "" if crf is None else f" crf {crf}", set[str]()
        self._digests, self._seen = {True: pipe.digests(), False: pipe.digests(["seed"])}, Counter[str]()
        try:
            files = sorted(folder.iterdir()) if folder.is_dir() else []
        except OSError as error:
            raise VcoreError(f"cannot read {folder}: {error.strerror}") from None
        self._existing = defaultdict[str, list[Path]](list)
        for path in files:
            self._existing[path.name.rpartition("-")[2]].append(path)

    def given(
        self, name: object, seed: int | None, request: Request, seeded: bool, suffix: str
    ) -> tuple[Path, bool, str]:
        """The file that a row names, whether it is finished, and the digest that tells so."""
        inner = Path(str(name).replace("\\", "/"))
        if not isinstance(name, str | int) or PureWindowsPath(inner).anchor or ".." in inner.parts or not inner.name:
            raise VcoreError(f"the output is a name inside the folder of -o, not {name!r}")
        whole = inner if inner.suffix.lower() in suffixes(self._pipe) else inner.with_name(inner.name + suffix)
        path = with_seed(self._folder / whole, seed, self._pipe)
        # Most desktop file systems ignore case.
        if (key := unicodedata.normalize("NFC", str(path)).casefold()) in self._given:
            raise VcoreError(f"an earlier row writes {path} too")
        self._given.add(key)
        digest = hashlib.sha256((self._digests[seeded](request) + self._quality).encode()).hexdigest()
        return path, _holds(path, {"digest": digest}, self._pipe) and not self._overwrite, digest

    def name(self, number: int, request: Request, seeded: bool, suffix: str) -> tuple[Path, bool]:
        """The row's file, and whether it is finished. Another file under its name is kept, unless it is empty."""
        text = self._digests[seeded](request) + self._quality
        self._seen[text] += 1
        ending = hashlib.sha256(f"{text}{self._seen[text]}".encode()).hexdigest()[:12] + suffix
        found, own = (
            self._existing[ending],
            type(request).model_fields.keys() - {"lora", *request.inputs(), *([] if seeded else ["seed"])},
        )
        settings = {
            name: value for name, value in self._pipe.describe(request).items() if name in own - {"height", "width"}
        }
        if whole := [path for path in found if _holds(path, settings, self._pipe)]:
            return whole[0], not self._overwrite
        if replaceable := [path for path in found if self._overwrite or is_empty(path)]:
            return replaceable[0], False
        path = free_name(self._folder, f"{number:04d}-{slug(request.prompt)}", f"-{ending}")
        if found:
            log.warning(f"{found[0]} is damaged or is another file. It is kept, and its row goes to {path.name}")
        return path, False
