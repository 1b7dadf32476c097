"""How a run uses its ranks: for different samples, for one sample's tokens, and for shards of the weights."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from torch import Tensor
from torch.distributed.tensor import DTensor

from vcore.errors import VcoreError
from vcore.parallel.groups import Group, make_groups, make_mesh
from vcore_train.config import Config

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Sizes:
    """`samples` times `tokens` ranks are all, and so are `copies` times `shards`."""

    samples: int
    tokens: int
    copies: int
    shards: int

    @classmethod
    def choose(cls, config: Config, ranks: int) -> Self:
        """By default ranks take different samples as far as the batch goes, and hold one copy of the weights."""
        tokens, shards = config.sp_size or ranks // math.gcd(ranks, config.batch_size), config.shard_size or ranks
        for name, size in (("sp_size", tokens), ("shard_size", shards)):
            if ranks % size:
                raise VcoreError(f"{name} ({size}) must divide the number of ranks ({ranks})")
        if config.batch_size % (ranks // tokens):
            raise VcoreError(f"batch_size counts all ranks' samples, so it must be a multiple of {ranks // tokens}")
        return cls(ranks // tokens, tokens, ranks // shards, shards)

    def __str__(self) -> str:
        return (
            f"ranks: {self.samples} take different samples x {self.tokens} share the tokens; "
            f"weights: {self.copies} replicated x {self.shards} sharded"
        )


class Ranks:
    """`mesh` is None unless the weights are sharded. Neighbouring ranks share tokens and shards."""

    def __init__(self, world: Group, sizes: Sizes, device_type: str, sharded: bool) -> None:
        self.world, self.sizes = world, sizes
        self.samples, self.tokens = make_groups(device_type, sizes.samples, sizes.tokens)
        shape = (sizes.copies, sizes.shards) if sizes.copies > 1 else (sizes.shards,)
        self.mesh: DeviceMesh | None = make_mesh(device_type, *shape) if sharded else None


def local(x: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return x.to_local().detach() if isinstance(x, DTensor) else x.detach()


def whole(x: Tensor) -> Tensor:
    """Every rank must ask."""
    return x.full_tensor() if isinstance(x, DTensor) else x


def placed_like(part: Tensor, like: Tensor) -> Tensor:
    """Undo `local`, for a tensor that is sharded as `like` is."""
    if not isinstance(like, DTensor):
        return part
    return DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
