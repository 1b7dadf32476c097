"""What one expert keeps from block to block of a causal stream, and its pass over a block."""

import dataclasses
import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from vcore.attention import Attention
from vcore.stage import Run
from vcore_wan.causal_attention import CLIP_FRAMES
from vcore_wan.replay import Replay


class Branch:
    """One expert under one prompt: its text keys and KV cache, and if `replays`, a recording of each block's pass."""

    def __init__(self, run: Run, part: str, text: Tensor, negative: bool, replays: bool) -> None:
        self._run, self._part, self._replays = run, part, replays
        self._context, self._shape = run.part(part).context(text), run.model.latent_shape(run.request)
        bound = functools.partial(_attention, run, negative, {CLIP_FRAMES: self._shape[2]})
        self._attention = functools.lru_cache(maxsize=1)(bound)
        self._dit = weakref.ref(run.part(part))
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

    def __call__(self, block: range, latents: Tensor, timestep: float, step: int | None) -> Tensor:
        """Without a `step`, the pass that commits a finished block, which TeaCache must not skip."""
        self.record(block)
        self._lengths_run.add(len(block))
        timesteps = latents.new_full((1,), timestep)
        if block in self._recorded:
            return self._recorded[block](latents, timesteps)
        attention = self._attention(block)
        attention = dataclasses.replace(
            attention, step=step or 0, shortcut=None if step is None else attention.shortcut
        )
        if (dit := self._run.part(self._part)) is not self._dit():
            self._dit = weakref.ref(dit)
            self._context.cache.clear()  # An expert that was loaded anew would add to it each time.
        return dit(latents, timesteps, self._context, attention)


def _attention(run: Run, negative: bool, state: dict[Any, Any], block: range) -> Attention:
    whole = run.model.geometry(run.request)
    geometry = dataclasses.replace(whole, grid=(len(block), *whole.grid[1:]), first_frame=block.start)
    return dataclasses.replace(run.attention(geometry, negative), state=state)
