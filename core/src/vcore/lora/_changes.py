"""What a LoRA does to a DiT, in the DiT's own names, whichever dialect it came in."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.namemap import NameMap, Piece
from vcore.parts import Weights
from vcore.runtime import Runtime
from vcore.transform import Change, Transform


@dataclass(frozen=True)
class Target:
    """A DiT as LoRAs see it: its folder, its parameters on the meta device, and the ways of naming them."""

    folder: str
    parameters: Mapping[str, Tensor]
    namings: Mapping[str, NameMap]
    refused: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, part: Weights) -> Self:
        namings = {"diffusers": part.names, **part.other_names}
        return cls(part.folder, dict(part.module.named_parameters()), namings, part.refused_loras)

    def tensors(self, naming: str) -> dict[str, list[Piece]]:
        """The pieces of each stored tensor."""
        return self.namings[naming].by_stored(self.parameters)


def merge(parameter: Tensor, changes: Sequence[Change]) -> Tensor:
    """The changed parameter, in float32, so that a stack of adapters is rounded only once."""
    merged = parameter.detach().float()
    matrix = merged.view(len(merged), -1)
    if replacing := [change for change in changes if change.replaces]:
        share = matrix.new_ones(len(matrix), 1)
        for change in replacing:
            share[change.row : change.row + len(change.up)] -= change.scale
        matrix.mul_(share)
    for change in changes:
        rows, up = matrix[change.row : change.row + len(change.up)], change.up.to(merged.device).float()
        if change.down is None:
            rows.add_(up, alpha=change.scale)
        else:
            rows.addmm_(up, change.down.to(merged.device).float(), alpha=change.scale)
    return merged


class Merge(Transform):
    """Adds LoRAs to one DiT's weights as it loads."""

    shardable = True

    def __init__(self, changes: Sequence[Change], part: Weights, runtime: Runtime) -> None:
        super().__init__()
        self._part, self._runtime, self._blocks = part, runtime, tuple(f"{name}." for name in part.named_blocks())
        self.in_float32: dict[str, list[Change]] = {}
        for change in changes:
            self.in_float32.setdefault(change.name, []).append(change)
        if lacking := self.in_float32.keys() - dict(part.module.named_parameters()).keys():
            raise VcoreError(f"a LoRA changes {min(lacking)}, which this checkpoint lacks")

    def _merge(self, parameters: Iterable[tuple[str, Tensor]]) -> None:
        for name, parameter in parameters:
            if changes := self.in_float32.get(name):
                parameter.data = merge(parameter, changes).to(self._part.dtype_of(name, self._runtime))

    def apply(self, block: nn.Module, name: str) -> None:
        self._merge(block.named_parameters(name))

    def finish(self, dit: nn.Module) -> None:
        self._merge((name, x) for name, x in dit.named_parameters() if not name.startswith(self._blocks))
