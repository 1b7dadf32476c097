"""What one expert keeps from block to block of a causal stream, and its pass over a block."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vcore.attention import Attention
from vcore.replay import Replay
from vcore.sampling import Branch
from vcore.stage import Run
from vcore_wan.causal.attention import CLIP_FRAMES
from vcore_wan.dit import Context


class History:
    """One expert in one branch: its text keys and KV cache, and if `replays`, a recording of each block's pass."""

    def __init__(self, run: Run, part: str, expert: int, branch: Branch, context: Context, replays: bool) -> None:
        self._run, self._part, self._replays = run, part, replays
        bound = functools.partial(
            _attention, run, expert, branch, {CLIP_FRAMES: run.model.latent_shape(run.request)[2]}
        )
        self._attention = functools.lru_cache(maxsize=1)(bound)
        self._dit = weakref.ref(run.part(self._part))
        self.read(context)

    def read(self, context: Context) -> None:
        """From now on, cross-attention reads this. The KV cache stays."""
        self._context = context
        self._recorded: dict[range, Replay] = {}
        self._shapes: dict[int, list[torch.Size]] = {}

    def record(self, block: range) -> None:
        """The first pass of each length is not recorded, since it makes the caches and loads kernels."""
        if not self._replays or block in self._recorded or len(block) not in self._shapes:
            return
        dit, attention, device = self._run.part(self._part), self._attention(block), self._run.runtime.device
        context, rope = self._context, dit.rope(attention.plan.case.geometry, device)

        def work(timesteps: Tensor, latents: Tensor, *others: Tensor) -> Tensor:
            return dit(latents, timesteps, context, attention, rope, *others)

        buffers = [torch.empty(shape, device=device) for shape in ((1,), *self._shapes[len(block)])]
        try:
            self._recorded = {**dict([*self._recorded.items()][-1:]), block: Replay(dit, work, *buffers)}
        except torch.OutOfMemoryError:  # A recording cannot use memory that the allocator has cached, as a pass can.
            self._replays = False

    def __call__(self, block: range, inputs: Sequence[Tensor], sigma: float, step: int | None) -> Tensor:
        """`inputs` are float32: the latents, and what else the DiT takes of the block.

        Without a `step`, the pass that commits a finished block, which a step cache must not skip.
        """
        self.record(block)
        self._shapes[len(block)] = [x.shape for x in inputs]
        timesteps = inputs[0].new_full((1,), 1000 * sigma)
        if block in self._recorded:
            return self._recorded[block](timesteps, *inputs)
        attention = self._attention(block)
        attention = dataclasses.replace(
            attention, step=step or 0, sigma=sigma, cache=None if step is None else attention.cache
        )
        if (dit := self._run.part(self._part)) is not self._dit():
            self._dit = weakref.ref(dit)
            for context in filter(None, (self._context, self._context.negative)):
                context.cache.clear()  # An expert that was loaded anew would add to it each time.
        return dit(inputs[0], timesteps, self._context, attention, None, *inputs[1:])


def _attention(run: Run, expert: int, branch: Branch, state: dict[Any, Any], block: range) -> Attention:
    whole = run.model.geometry(run.request)
    geometry = dataclasses.replace(whole, grid=(len(block), *whole.grid[1:]), first_frame=block.start)
    fresh = run.attention(geometry, branch.negative)
    return dataclasses.replace(fresh, state=state, expert=expert, skipped_layers=branch.skipped_layers, mix=branch.mix)
