"""Shards a DiT's repeated blocks with FSDP2, each as soon as it has loaded."""

import warnings
from collections.abc import Collection

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from vcore.transform import Transform

__all__ = ["join_shards", "shard"]


def shard(module: nn.Module, parameters: Collection[nn.Parameter], mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Shard some of a module's parameters, to be gathered in `dtype` while it runs. The others stay on every rank.

    A mesh of two dimensions holds a copy for each row. Gradients are averaged over the whole mesh, in float32.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy, others = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False), {*module.parameters()}
    ignored = others - {*parameters}
    fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=ignored)


def join_shards(dit: nn.Module, mesh: DeviceMesh, dtype: torch.dtype) -> None:
    """Call this once its blocks are sharded, so that each is gathered while the one before it runs."""
    shard(dit, (), mesh, dtype)
    # The hook that this warns of losing has no parameters to gather.
    warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({type(dit).__name__}\) returned a view")


class Shard(Transform):
    """For generating. The first block stays whole, as when streaming, since a step cache's signal may come from it."""

    def __init__(self, mesh: DeviceMesh, dtype: torch.dtype, first: nn.Module) -> None:
        super().__init__()
        self._mesh, self._dtype, self._first = mesh, dtype, first

    def apply(self, block: nn.Module, name: str) -> None:
        if block is not self._first:
            shard(block, [x for x in block.parameters() if x.dtype == self._dtype], self._mesh, self._dtype)

    def finish(self, dit: nn.Module) -> None:
        join_shards(dit, self._mesh, self._dtype)
