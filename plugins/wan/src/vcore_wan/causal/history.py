"""What one expert keeps from block to block of a causal stream, and its pass over a block."""

import dataclasses
import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vcore.attention import Attention, Geometry
from vcore.replay import Replay
from vcore.sampling import Branch
from vcore.stage import Run
from vcore_wan.causal.attention import CLIP_FRAMES, CausalOptions
from vcore_wan.dit import Context


class History:
    """One expert in one branch: its text keys and KV cache, and with `replays`, recordings of its passes.

    Once the window is full, blocks of one phase differ only in their rotary tables, and share a recording.
    """

    def __init__(
        self, run: Run, part: str, expert: int, branch: Branch, context: Context, replays: CausalOptions | None
    ) -> None:
        self._run, self._part, self._replays = run, part, replays
        bound = functools.partial(
            _attention, run, expert, branch, {CLIP_FRAMES: run.model.latent_shape(run.request)[2]}
        )
        self._attention = functools.lru_cache(maxsize=1)(bound)
        self._tables = functools.lru_cache(maxsize=2)(functools.partial(_tables, run, part))
        self._dit = weakref.ref(run.part(self._part))
        self.read(context)

    def read(self, context: Context) -> None:
        """From now on, cross-attention reads this. The KV cache stays."""
        self._context = context
        self._recorded: dict[range, Replay] = {}
        self._shapes: dict[int, list[torch.Size]] = {}

    def record(self, block: range) -> None:
        """The first pass of each length is not recorded, since it makes the caches and loads kernels."""
        if not (options := self._replays) or options.phase(block) in self._recorded or len(block) not in self._shapes:
            return
        dit, attention, device = self._run.part(self._part), self._attention(block), self._run.runtime.device
        context, tables = self._context, [x.clone() for x in self._tables(block)]
        count = len(tables)

        def work(timesteps: Tensor, latents: Tensor, *others: Tensor) -> Tensor:
            rope = others[-1] if count == 1 else others[-count:]
            return dit(latents, timesteps, context, attention, rope, *others[:-count])

        buffers = [torch.empty(shape, device=device) for shape in ((1,), *self._shapes[len(block)])]
        # The block before this one still has a pass to make.
        since = min(block.start - 1, options.window or block.start)
        self._recorded = {phase: replay for phase, replay in self._recorded.items() if phase.stop > since}
        try:
            self._recorded[options.phase(block)] = Replay(dit, work, *buffers, *tables)
        except torch.OutOfMemoryError:  # A recording cannot use memory that the allocator has cached, as a pass can.
            self._replays, self._recorded = None, {}

    def __call__(self, block: range, inputs: Sequence[Tensor], sigma: float, step: int | None) -> Tensor:
        """`inputs` are float32: the latents, and what else the DiT takes of the block.

        Without a `step`, the pass that commits a finished block, which a step cache must not skip.
        """
        self.record(block)
        self._shapes[len(block)] = [x.shape for x in inputs]
        timesteps = inputs[0].new_full((1,), 1000 * sigma)
        if self._replays and (replay := self._recorded.get(self._replays.phase(block))):
            return replay(timesteps, *inputs, *self._tables(block))
        attention = self._attention(block)
        attention = dataclasses.replace(
            attention, step=step or 0, sigma=sigma, cache=None if step is None else attention.cache
        )
        if (dit := self._run.part(self._part)) is not self._dit():
            self._dit = weakref.ref(dit)
            for context in filter(None, (self._context, self._context.negative)):
                context.cache.clear()  # An expert that was loaded anew would add to it each time.
        return dit(inputs[0], timesteps, self._context, attention, None, *inputs[1:])


def _geometry(run: Run, block: range) -> Geometry:
    whole = run.model.geometry(run.request)
    return dataclasses.replace(whole, grid=(len(block), *whole.grid[1:]), first_frame=block.start)


def _tables(run: Run, part: str, block: range) -> Sequence[Tensor]:
    rope = run.part(part).rope(_geometry(run, block), run.runtime.device)
    return [rope] if isinstance(rope, Tensor) else rope


def _attention(run: Run, expert: int, branch: Branch, state: dict[Any, Any], block: range) -> Attention:
    fresh = run.attention(_geometry(run, block), branch.negative)
    return dataclasses.replace(fresh, state=state, expert=expert, skipped_layers=branch.skipped_layers, mix=branch.mix)
