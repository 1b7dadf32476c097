"""The LoRAs that requests bring: read once, kept in host memory while they are in use, and checked."""

from collections import OrderedDict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from vcore.digests import stamp
from vcore.errors import VcoreError
from vcore.lora import Lora
from vcore.lora._changes import Target
from vcore.lora._files import PEFT_CONFIG, locate
from vcore.lora._matching import Match, match
from vcore.transform import Change

# Of LoRAs that the latest request does not use.
KEPT_BYTES = 4 << 30

Changes = Mapping[str, Sequence[Change]]
"""By the name of a DiT."""


def changes_of(matches: Sequence[Match], names: Collection[str]) -> dict[str, list[Change]]:
    return {name: [x for found in matches for x in found.changes[at] if x.scale] for at, name in enumerate(names)}


class Adapters:
    """`fixed` names the parameters that cannot change once a DiT has loaded."""

    def __init__(self, targets: Mapping[str, Target], fixed: Collection[str]) -> None:
        self._targets, self._fixed = targets, fixed
        self._kept = OrderedDict[object, tuple[Match, int]]()

    def _match(self, lora: Lora) -> Match:
        path = locate(lora.file)
        if (key := (lora, stamp(path), stamp(path.with_name(PEFT_CONFIG)) if path.name else None)) not in self._kept:
            found = match(lora, list(self._targets.values()))
            if name := next((x.name for changes in found.changes for x in changes if x.name in self._fixed), None):
                raise VcoreError(
                    f"the LoRA {path} changes {name}, which this model reads only once. Load it with the model"
                )
            self._kept[key] = found, path.stat().st_size
        self._kept.move_to_end(key)
        return self._kept[key][0]

    def match(self, loras: Sequence[Lora]) -> list[Match]:
        matches = [self._match(replace(lora, merge=False)) for lora in loras]
        while sum(size for _, size in list(self._kept.values())[: -len(set(map(id, matches))) or None]) > KEPT_BYTES:
            self._kept.popitem(last=False)
        return matches
