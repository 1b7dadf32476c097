"""How a run uses its ranks: for different samples, for one sample's tokens and heads, and for shards of the weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from vcore.errors import VcoreError
from vcore.parallel.cuts import cut_of
from vcore.parallel.groups import Group, make_groups, make_mesh
from vcore.parallel.tensor import TensorParallel
from vcore.parts import Weights
from vcore_train.config import Config
from vcore_train.slices import Slice

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


@dataclass(frozen=True)
class Sizes:
    """`tensor` ranks share each layer. There are `samples` times `tokens` such groups, or `copies` times `shards`."""

    samples: int
    tokens: int
    copies: int
    shards: int
    tensor: int = 1

    @classmethod
    def choose(cls, config: Config, ranks: int) -> Self:
        """By default ranks take different samples as far as the batch goes, and hold one copy of the weights."""
        if ranks % (tensor := config.tp_size or 1):
            raise VcoreError(f"tp_size ({tensor}) must divide the number of ranks ({ranks})")
        if tensor > 1 and config.quantization_aware:
            raise VcoreError("quantization_aware must round whole layers, as its export does, so leave out tp_size")
        count, ranks = f"({ranks})" + (f" over tp_size ({tensor})" if tensor > 1 else ""), ranks // tensor
        tokens, shards = config.sp_size or ranks // math.gcd(ranks, config.batch_size), config.shard_size or ranks
        for name, size in (("sp_size", tokens), ("shard_size", shards)):
            if ranks % size:
                raise VcoreError(f"{name} ({size}) must divide the number of ranks {count}")
        if config.batch_size % (ranks // tokens):
            raise VcoreError(f"batch_size counts all ranks' samples, so it must be a multiple of {ranks // tokens}")
        return cls(ranks // tokens, tokens, ranks // shards, shards, tensor)

    def check(self, dit: Weights) -> None:
        if self.tensor > 1:
            TensorParallel(dit.module, Group(0, self.tensor), dit.tensor_plan).check()

    def __str__(self) -> str:
        heads = f" x {self.tensor} share each layer" if self.tensor > 1 else ""
        return (
            f"ranks: {self.samples} take different samples x {self.tokens} share the tokens{heads}; "
            f"weights: {self.copies} replicated x {self.shards} sharded"
        )


class Ranks:
    """`mesh` is None unless the weights are sharded. Neighbouring ranks share layers, and then tokens and shards."""

    def __init__(self, world: Group, sizes: Sizes, device_type: str, sharded: bool) -> None:
        self.world, self.sizes = world, sizes
        self.samples, self.tokens, self.tensor = make_groups(device_type, sizes.samples, sizes.tokens, sizes.tensor)
        self._peers = make_groups(device_type, sizes.samples * sizes.tokens, sizes.tensor)[0]
        shape = (sizes.copies, sizes.shards) if sizes.copies > 1 else (sizes.shards,)
        self.mesh: DeviceMesh | None = None
        if sharded and sizes.tensor == 1:
            self.mesh = make_mesh(device_type, *shape)
        elif self._peers.size > 1:
            self.mesh = make_mesh(device_type, *shape, sizes.tensor)[("0", "1")[: len(shape)]]

    def split(self, dit: Weights) -> None:
        """Have a DiT load this rank's slices."""
        if self.tensor.size > 1:
            dit.split(self.tensor)

    def cut(self, weights: nn.Module | None) -> None:
        """Keep this rank's slices of a backend's new weights."""
        if self.tensor.size > 1 and weights is not None:
            TensorParallel(weights, self.tensor).cut(weights)

    def average(self, gradients: Sequence[tuple[Tensor, Tensor]], device: torch.device) -> Tensor:
        """Make the local gradient of each (parameter, gradient) that of the mean of all ranks' losses, in place.

        Returns this rank's share of their squared norm. FSDP has averaged the sharded ones over its mesh already.
        """
        sizes, everyone, squared = self.sizes, self.world.size, torch.zeros((), device=device)
        # By whether they are sharded and are slices: who adds them up, their divisor, and how many hold each number.
        for kind, (group, divisor, holders) in {
            (True, True): (Group(), sizes.tensor, sizes.copies),
            (True, False): (self.tensor, sizes.tensor, sizes.copies * sizes.tensor),
            (False, True): (self._peers, everyone, self._peers.size),
            (False, False): (self.world, everyone, everyone),
        }.items():
            own = [x for of, x in gradients if (isinstance(of, DTensor), bool(cut_of(of))) == kind and x.numel()]
            if own and group.size > 1:
                runs = group.add_up(torch.cat([x.flatten() for x in own])).split([x.numel() for x in own])
                torch._foreach_copy_(own, [run.view_as(x) for run, x in zip(runs, own, strict=True)])
            if own and divisor > 1:
                torch._foreach_div_(own, divisor)
            squared += nn.utils.get_total_norm(own).to(device) ** 2 / holders
        return squared


def local(x: Tensor) -> Tensor:
    """This rank's part, in the same memory."""
    return x.to_local().detach() if isinstance(x, DTensor) else x.detach()


def whole(x: Tensor) -> Tensor:
    """Every rank must ask."""
    own, cut = (x.own, x.cut) if isinstance(x, Slice) else (x, cut_of(x))
    own = own.full_tensor() if isinstance(own, DTensor) else own
    return cut.gather(own) if cut else own


def placed_like(part: Tensor, like: Tensor) -> Tensor:
    """Undo `local`, for a tensor that is sharded as `like` is."""
    if isinstance(like, DTensor):
        part = DTensor.from_local(part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())
    return Slice(part, cut) if (cut := cut_of(like)) else part
