"""Shards a DiT's repeated blocks with FSDP2, each as soon as it has loaded."""

import warnings
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

import torch
from torch import nn

from vcore import _loading
from vcore.checkpoint import Checkpoint
from vcore.parts import Weights
from vcore.runtime import Runtime

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh

__all__ = ["join_shards", "load_by_block", "shard"]


def load_by_block(part: Weights, checkpoint: Checkpoint, runtime: Runtime, then: Callable[[nn.Module], None]) -> None:
    """As `part.load`, but `then` gets each block before the next one takes room."""
    _loading.load_in_blocks(part, checkpoint, runtime, (), False, None, then)


def shard(module: nn.Module, parameters: Collection[nn.Parameter], mesh: "DeviceMesh", dtype: torch.dtype) -> None:
    """Shard some of a module's parameters, to be gathered in `dtype` while it runs. The others stay on every rank.

    A mesh of two dimensions holds a copy for each row. Gradients are averaged over the whole mesh, in float32.
    """
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    policy, others = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False), {*module.parameters()}
    ignored = others - {*parameters}
    fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy, ignored_params=ignored)


def join_shards(dit: nn.Module, mesh: "DeviceMesh", dtype: torch.dtype) -> None:
    """Call this once its blocks are sharded, so that each is gathered while the one before it runs."""
    shard(dit, (), mesh, dtype)
    # The hook that this warns of losing has no parameters to gather.
    warnings.filterwarnings("ignore", rf"FSDP2-wrapped module \({type(dit).__name__}\) returned a view")
