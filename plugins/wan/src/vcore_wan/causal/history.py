"""What one expert keeps from block to block of a causal stream, and its pass over a block."""

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from vcore.attention import Attention
from vcore.sampling import Branch
from vcore.stage import Run
from vcore_wan.causal.attention import CLIP_FRAMES
from vcore_wan.causal.replay import Replay
from vcore_wan.dit import Context
from vcore_wan.spec import EXPERTS


class History:
    """One expert in one branch: its text keys and KV cache, and if `replays`, a recording of each block's pass."""

    def __init__(self, run: Run, expert: int, branch: Branch, context: Context, replays: bool) -> None:
        self._run, self._part, self._replays = run, list(EXPERTS)[expert], replays
        self._context, self._shape = context, run.model.latent_shape(run.request)
        bound = functools.partial(_attention, run, expert, branch, {CLIP_FRAMES: self._shape[2]})
        self._attention = functools.lru_cache(maxsize=1)(bound)
        self._dit = weakref.ref(run.part(self._part))
        self._recorded: dict[range, Replay] = {}
        self._lengths_run: set[int] = set()

    def record(self, block: range) -> None:
        """The first pass of each length is not recorded, since it makes the caches and loads kernels."""
        if not self._replays or block in self._recorded or len(block) not in self._lengths_run:
            return
        dit, attention, device = self._run.part(self._part), self._attention(block), self._run.runtime.device
        rope = dit.rope(attention.plan.case.geometry, device)
        work = functools.partial(dit, context=self._context, attention=attention, rope=rope)
        buffers = (
            torch.empty(*self._shape[:2], len(block), *self._shape[3:], device=device),
            torch.empty(1, device=device),
        )
        try:
            self._recorded = {**dict([*self._recorded.items()][-1:]), block: Replay(dit, work, *buffers)}
        except torch.OutOfMemoryError:  # A recording cannot use memory that the allocator has cached, as a pass can.
            self._replays = False

    def __call__(self, block: range, latents: Tensor, sigma: float, step: int | None) -> Tensor:
        """Without a `step`, the pass that commits a finished block, which a step cache must not skip."""
        self.record(block)
        self._lengths_run.add(len(block))
        timesteps = latents.new_full((1,), 1000 * sigma)
        if block in self._recorded:
            return self._recorded[block](latents, timesteps)
        attention = self._attention(block)
        attention = dataclasses.replace(
            attention, step=step or 0, sigma=sigma, cache=None if step is None else attention.cache
        )
        if (dit := self._run.part(self._part)) is not self._dit():
            self._dit = weakref.ref(dit)
            for context in filter(None, (self._context, self._context.negative)):
                context.cache.clear()  # An expert that was loaded anew would add to it each time.
        return dit(latents, timesteps, self._context, attention)


def _attention(run: Run, expert: int, branch: Branch, state: dict[Any, Any], block: range) -> Attention:
    whole = run.model.geometry(run.request)
    geometry = dataclasses.replace(whole, grid=(len(block), *whole.grid[1:]), first_frame=block.start)
    fresh = run.attention(geometry, branch.negative)
    return dataclasses.replace(fresh, state=state, expert=expert, skipped_layers=branch.skipped_layers, mix=branch.mix)
