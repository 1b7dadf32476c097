"""The transform interface: what changes a DiT's blocks as they load, such as merging, quantising or sharding."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from vcore._engine.registry import make
from vcore.checkpoint import Checkpoint
from vcore.options import Configurable
from vcore.parts import DiT, Weights
from vcore.runtime import Runtime
from vcore.weights import load_weights, tensors_of

__all__ = ["Adaptable", "Change", "Transform", "load_transformed", "make_transform", "merged"]


@dataclass(frozen=True)
class Change:
    """A LoRA adds `scale * up @ down` to the parameter `name` from `row` on, or without `down`, `scale * up`.

    The parameter counts as a matrix: its first dimension by all others. A change that `replaces` also subtracts
    `scale` times the base's rows, so that at a scale of 1 they become `up`. LoKr, LoHa and DoRA are subclasses.
    """

    name: str
    row: int
    up: Tensor
    down: Tensor | None
    scale: float
    replaces: bool = False

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + len(self.up))

    @property
    def low_rank(self) -> bool:
        """Whether it is just `scale * up @ down`."""
        return type(self) is Change and self.down is not None

    @property
    def tensors(self) -> list[Tensor]:
        found: list[Tensor] = []
        self.map(lambda x: found.append(x) or x)  # type: ignore[func-returns-value]
        return found

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """The same change with each tensor passed through a function, as to another device."""
        own: dict[str, Any] = {name: function(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        own |= {name: x.map(function) for name, x in vars(self).items() if isinstance(x, Change)}
        return replace(self, **own)

    def add_to(self, rows: Tensor, base: Tensor) -> None:
        """Change its float32 rows in place. `base` is what they were before any change."""
        if self.replaces:
            rows.sub_(base, alpha=self.scale).add_(self.up.to(rows), alpha=self.scale)
        elif self.down is None:
            rows.add_(self.up.to(rows), alpha=self.scale)
        else:
            rows.addmm_(self.up.to(rows), self.down.to(rows), alpha=self.scale)


def merged(weight: Tensor, changes: Sequence[Change]) -> Tensor:
    """A changed copy. It is summed in float32, so that a stack of adapters is rounded only once."""
    base = weight.detach().reshape(len(weight), -1)
    match changes:
        case []:
            return weight
        case [Change(up=up, down=Tensor() as down, scale=1, low_rank=True)] if (
            len(up) == len(base) and up.dtype == down.dtype == base.dtype and up.device == base.device
        ):
            return torch.addmm(base, up, down).view(weight.shape)  # A matrix product sums in float32 by itself.
    total = base.to(torch.float32, copy=True)
    for change in sorted(changes, key=lambda change: not change.replaces):
        change.add_to(total[change.rows], base[change.rows])
    return total.to(weight.dtype).view(weight.shape)


class Adaptable(nn.Module):
    """A layer that keeps its weight in a form of its own, such as 8 bits, and applies a request's LoRAs itself."""

    changes: Sequence[Change] = ()
    """What they do to its weight. The core sets this around each pass, with the tensors on the device."""


class Transform(Configurable):
    """Each block goes through all transforms before the next takes room: LoRAs, the user's, sharding, streaming."""

    shardable = False
    """Whether the blocks that it leaves can be sharded over ranks, and it can meet slices of their layers."""
    in_float32: Collection[str] = ()
    """Parameters that it wants to meet in float32, and will cast itself."""
    reads: Collection[str] = ()
    """Parameters that it loads itself, LoRAs included. They reach it on the meta device."""
    takes_packed = False
    """Whether it can meet the layers of a quantised file still packed. If not, they are widened first."""

    def unsupported(self, runtime: Runtime) -> str | None:
        """Why it cannot run, or None if it can."""
        return None

    def prepare(self, block: nn.Module) -> None:
        """Called on the meta device, before kernels are compiled. The block's tensors must keep their names."""

    def sizes(self, block: nn.Module) -> Mapping[str, int]:
        """For placement: the bytes that will stand for each parameter that it replaces. Called on the meta device."""
        return {}

    def apply(self, block: nn.Module, name: str) -> None:
        """Change a loaded block in place. Only its parameters are streamed, and not its buffers."""

    def finish(self, dit: nn.Module) -> None:
        """Called once all blocks, and the tensors outside them, have loaded."""

    def for_text_encoder(self) -> "Transform | None":
        """What it does to the blocks of text encoders, if anything."""
        return None


def make_transform(name: str, options: Mapping[str, Any] | None = None) -> Transform:
    """An installed one."""
    return make("transform", name, options)


def load_transformed(
    part: Weights,
    checkpoint: Checkpoint,
    runtime: Runtime,
    transforms: Sequence[Transform],
    ready: Mapping[str, nn.Module] = {},
) -> nn.Module:
    """As `part.load`, block by block. The blocks in `ready` take their places as they are."""
    module, blocks = part.module, part.named_blocks()
    exact = {name for transform in transforms for name in transform.in_float32}
    # A plugin's own loading code expects the whole module, as it is stored.
    whole = type(part).load is not Weights.load or (part.finish is not None and isinstance(module, DiT))
    pieces, stored = ([], {}) if whole and part.load(checkpoint, runtime) else part.pieces(checkpoint)

    def read(names: Collection[str]) -> None:
        own = [piece for piece in pieces if piece.ours in names]
        load_weights(
            module, own, stored, runtime.device, lambda n: torch.float32 if n in exact else part.dtype_of(n, runtime)
        )
        for name in set(part._absent).intersection(names):
            owner, _, attribute = name.rpartition(".")
            zeros = torch.zeros_like(
                module.get_parameter(name), dtype=part.dtype_of(name, runtime), device=runtime.device
            )
            module.get_submodule(owner).register_parameter(attribute, nn.Parameter(zeros, requires_grad=False))

    members = {prefix: set(tensors_of(block, prefix)) for prefix, block in blocks.items()}
    outside = set(tensors_of(module)).difference(*members.values())
    for prefix, block in blocks.items():
        if prefix in ready:
            module.set_submodule(prefix, ready[prefix])
            continue
        read(members[prefix].difference(*(transform.reads for transform in transforms)))
        for transform in transforms:
            transform.apply(block, prefix)
    read(outside.difference(*(transform.reads for transform in transforms)))
    for transform in transforms:
        transform.finish(module)
    return part._connected() if whole else part.finished()
