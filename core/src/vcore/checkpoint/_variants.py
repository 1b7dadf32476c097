"""The names that diffusers and transformers give a part's weights, with and without a variant such as fp16."""

import re
from collections.abc import Collection, Iterable

from vcore.errors import VcoreError, suggest

_STEMS = ("diffusion_pytorch_model", "model")
_FILE = re.compile(
    rf"(?P<part>[^/]+)/({'|'.join(_STEMS)})(-\d+-of-\d+)?(\.(?P<variant>[^./]+?))?(-\d+-of-\d+)?\.safetensors"
)


def weight_names(variant: str | None = None) -> list[str]:
    return [".".join(filter(None, (stem, variant, "safetensors"))) for stem in _STEMS]


def index_names(variant: str | None = None) -> list[str]:
    """A variant's index has had two names."""
    endings = (f"index.{variant}", f"{variant}.index") if variant else ("index",)
    return [f"{stem}.safetensors.{ending}.json" for stem in _STEMS for ending in endings]


def choose(files: Iterable[str], wanted: str | None, where: str) -> dict[str, str]:
    """The variant to read, by part: the wanted one where a part has it, or else a part's only one."""
    found: dict[str, set[str | None]] = {}
    for match in filter(None, map(_FILE.fullmatch, files)):
        found.setdefault(match["part"], set()).add(match["variant"])
    known: Collection[str] = sorted({name for names in found.values() for name in names if name})
    if wanted and wanted not in known:
        advice = suggest(wanted, known) if known else "It has no variants."
        raise VcoreError(f"{where} has no weights of the variant {wanted!r}. {advice}")
    chosen = {part: names & {wanted} or names for part, names in found.items()}
    return {part: name for part, (name, *others) in chosen.items() if name and not others}
