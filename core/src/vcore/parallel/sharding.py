"""Shards a DiT's repeated blocks with FSDP2, each as soon as it has loaded."""

import functools
import warnings
from collections.abc import Collection
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from vcore.parallel.cuts import cut_of, with_cut
from vcore.transform import Transform

__all__ = ["join_shards", "shard"]


def shard(module: nn.Module, parameters: Collection[nn.Parameter], mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Shard some of a module's parameters, to be gathered in `dtype` while it runs. The others stay on every rank.

    A mesh of two dimensions holds a copy for each row. Gradients are averaged over the whole mesh, in float32.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy, others = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False), {*module.parameters()}
    ignored = others - {*parameters}
    cuts = {name: cut_of(parameter) for name, parameter in module.named_parameters()}
    fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=ignored)
    for name, parameter in module.named_parameters():
        with_cut(parameter, cuts[name])


def join_shards(dit: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Call this once its blocks are sharded, so that each is gathered while the one before it runs."""
    shard(dit, (), mesh, dtype)
    # The hook that this warns of losing has no parameters to gather.
    warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({type(dit).__name__}\) returned a view")


class _LowBits:
    """Shards the parameters of 8 bits and fewer, which FSDP2 does not take. Between passes they are empty."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh = mesh
        self._shards: list[Tensor] = []
        self._arriving: dict[int, tuple[Any, Tensor]] = {}

    def add(self, block: nn.Module) -> None:
        if not (low := [(x, x.shape) for x in block.parameters() if x.itemsize == 1]):
            return
        # Kernels want each tensor aligned as the allocator would have it.
        runs = [nn.functional.pad(x.flatten().view(torch.uint8), (0, -x.numel() % 512)) for x, _ in low]
        flat, sizes = torch.cat(runs), list(map(len, runs))
        flat = nn.functional.pad(flat, (0, -len(flat) % self._mesh.size()))
        self._shards.append(flat.view(self._mesh.size(), -1)[self._mesh.get_local_rank()].clone())

        def before(index: int, *_: Any) -> None:
            self._arriving = {at: self._fetch(at) for at in range(index, min(index + 2, len(self._shards)))}
            work, whole = self._arriving.pop(index)
            work.wait()
            for (x, shape), run in zip(low, whole[: sum(sizes)].split(sizes), strict=True):
                x.data = run[: shape.numel()].view(x.dtype).view(shape)

        def after(*_: Any) -> None:
            for x, _shape in low:
                x.data = x.new_empty(0)

        after()
        block.register_forward_pre_hook(functools.partial(before, len(self._shards) - 1))
        block.register_forward_hook(after, always_call=True)

    def _fetch(self, index: int) -> tuple[Any, Tensor]:
        if index in self._arriving:
            return self._arriving[index]
        whole = self._shards[index].new_empty(self._mesh.size(), len(self._shards[index]))
        return dist.all_gather(list(whole), self._shards[index], self._mesh.get_group(), async_op=True), whole.view(-1)


class Shard(Transform):
    """For generating. The first block stays whole, as when streaming, since a step cache's signal may come from it."""

    def __init__(self, mesh: DeviceMesh, dtype: torch.dtype, first: nn.Module) -> None:
        super().__init__()
        self._mesh, self._dtype, self._first = mesh, dtype, first
        self._low_bits = _LowBits(mesh)

    def apply(self, block: nn.Module, name: str) -> None:
        if block is not self._first:
            shard(block, [x for x in block.parameters() if x.dtype == self._dtype and x.ndim], self._mesh, self._dtype)
            self._low_bits.add(block)

    def finish(self, dit: nn.Module) -> None:
        join_shards(dit, self._mesh, self._dtype)
