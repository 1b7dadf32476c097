"""What a LoRA does to a DiT, in the DiT's own names, whichever dialect it came in."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.namemap import NameMap, Piece
from vcore.parts import Weights
from vcore.runtime import Runtime
from vcore.transform import Change, Transform, merged


@dataclass(frozen=True)
class Target:
    """A DiT as LoRAs see it: its folder, its parameters on the meta device, and the ways of naming them."""

    folder: str
    parameters: Mapping[str, Tensor]
    namings: Mapping[str, NameMap]
    refused: Mapping[str, str] = field(default_factory=dict)
    working_elements: int = 0
    """How many of its numbers unmerged LoRAs copy at one time."""

    @classmethod
    def of(cls, part: Weights) -> Self:
        namings = {"diffusers": part.names, **part.other_names}
        parameters = dict(part.module.named_parameters())
        later = [sum(x.numel() for x in block.parameters()) for block in list(part.named_blocks().values())[1:]]
        kept = sum(x.numel() for x in parameters.values()) - sum(x.numel() for x in part.left_in_files().values())
        return cls(part.folder, parameters, namings, part.refused_loras, kept - sum(later) + max(later, default=0))

    def tensors(self, naming: str) -> dict[str, list[Piece]]:
        """The pieces of each stored tensor."""
        return self.namings[naming].by_stored(self.parameters)

    @functools.cached_property
    def table(self) -> Mapping[str, Sequence[Piece]]:
        """The same for all namings. Some dialects write dots as underscores, which no rule can undo, so all do here."""
        tensors = (item for naming in reversed(list(self.namings)) for item in self.tensors(naming).items())
        return {name.replace(".", "_"): pieces for name, pieces in tensors}


def by_name(changes: Iterable[Change]) -> dict[str, list[Change]]:
    groups: dict[str, list[Change]] = {}
    for change in changes:
        groups.setdefault(change.name, []).append(change)
    return groups


class Merge(Transform):
    """Adds LoRAs to one DiT's weights as it loads."""

    shardable = True

    def __init__(self, changes: Sequence[Change], part: Weights, runtime: Runtime) -> None:
        super().__init__()
        self._part, self._runtime, self._blocks = part, runtime, tuple(f"{name}." for name in part.named_blocks())
        self.in_float32: dict[str, list[Change]] = by_name(changes)
        if lacking := self.in_float32.keys() - dict(part.module.named_parameters()).keys():
            raise VcoreError(f"a LoRA changes {min(lacking)}, which this checkpoint lacks")

    def _merge(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        for name, parameter in parameters:
            if changes := self.in_float32.get(name):
                parameter.data = merged(parameter, changes).to(self._part.dtype_of(name, self._runtime))

    def apply(self, block: nn.Module, name: str) -> None:
        self._merge(block.named_parameters(name))

    def finish(self, dit: nn.Module) -> None:
        self._merge((name, x) for name, x in dit.named_parameters() if not name.startswith(self._blocks))
