"""The transform interface: what changes a DiT's blocks as they load, such as merging, quantising or sharding."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.options import Configurable
from vcore.parts import DiT, Weights
from vcore.runtime import Runtime
from vcore.weights import load_weights, tensors_of

__all__ = ["Change", "Transform", "load_transformed"]


@dataclass(frozen=True)
class Change:
    """A LoRA adds `scale * up @ down` to the parameter `name` from `row` on, or without `down`, `scale * up`.

    The parameter counts as a matrix: its first dimension by all others. A change that `replaces` also subtracts
    `scale` times the base's rows, so that at a scale of 1 they become `up`.
    """

    name: str
    row: int
    up: Tensor
    down: Tensor | None
    scale: float
    replaces: bool = False


class Transform(Configurable):
    """Each block goes through all transforms before the next takes room: LoRAs, the user's, sharding, streaming."""

    shardable = False
    """Whether the blocks that it leaves can be sharded over ranks."""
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
    return module.eval() if whole else part.finished()
