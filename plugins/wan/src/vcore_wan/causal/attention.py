"""Block-causal attention: a block of frames sees itself and earlier frames, at once or through a KV cache."""

import itertools
from typing import Self

import pydantic
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from vcore.attention import Call, Case
from vcore.dense import Dense, DenseOptions, dense_attention

CLIP_FRAMES = "clip frames"
"""A sampler that goes block by block puts the clip's length under this key of the attention's state."""
ROLLOUT = "rollout"
"""A trainer that goes block by block puts this key there."""


class CausalOptions(DenseOptions):
    """All in latent frames. `window` counts the block itself and the `sink`, the first frames, which always stay."""

    frames_per_block: PositiveInt = 3
    first_block: PositiveInt | None = None
    window: PositiveInt | None = None
    sink: NonNegativeInt = 0

    @pydantic.model_validator(mode="after")
    def _fits(self) -> Self:
        if self.sink and not self.window:
            raise ValueError("a sink needs a window")
        if self.window and self.window < self.sink + max(self.frames_per_block, self.first_block or 0):
            raise ValueError(f"the window ({self.window}) must hold the sink and a block")
        return self

    def blocks(self, frames: int) -> list[range]:
        """The last one may be short."""
        edges = [0, *range(self.first_block or self.frames_per_block, frames, self.frames_per_block), frames]
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def visible(self, end: int) -> tuple[range, range]:
        """The frames that a block sees if it ends before the frame `end`: the sink, and the latest."""
        sink = min(self.sink, end)
        return range(sink), range(max(sink, end - (self.window or end) + self.sink), end)

    def slot(self, frame: int) -> int:
        """Attention cannot tell the keys' order, so a new frame takes the oldest's place and nothing is shifted."""
        return (
            frame
            if not self.window or frame < self.window
            else self.sink + (frame - self.sink) % (self.window - self.sink)
        )

    def cached_frames(self, frames: int) -> int:
        return min(self.window or frames, frames)


class Causal(Dense):
    options_type = CausalOptions
    options: CausalOptions

    def unsupported(self, case: Case) -> str | None:
        return "it has no place for text tokens in self-attention" if case.geometry.text_length else None

    def kernel(self, case: Case) -> str:
        return f"{super().kernel(case)}, block by block"

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        by_frame = [x.unflatten(1, (call.plan.case.geometry.grid[0], -1)) for x in (q, k, v)]
        if CLIP_FRAMES not in call.state and ROLLOUT not in call.state:
            return self._whole(*by_frame)
        k, v = (self._remembered if ROLLOUT in call.state else self._cached)(by_frame[1:], call).flatten(2, 3)
        return dense_attention(q, k, v, self.options.kernel)

    def _whole(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """All of [batch, frames, tokens, heads, head_dim]. No mask is made, and hidden frames cost nothing."""

        def taken(x: Tensor, *runs: range) -> Tensor:
            parts = [x[:, run.start : run.stop] for run in runs if run]
            return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).flatten(1, 2)

        seen = ((block, self.options.visible(block.stop)) for block in self.options.blocks(q.shape[1]))
        inputs = ((taken(q, own), taken(k, *runs), taken(v, *runs)) for own, runs in seen)
        return torch.cat([dense_attention(*block, self.options.kernel) for block in inputs], 1)

    def _cached(self, new: list[Tensor], call: Call) -> Tensor:
        """The keys and values that a block sees, stacked. Every pass writes the block's own over its slots."""
        (batch, frames, *rest), first = new[0].shape, call.plan.case.geometry.first_frame
        if call.layer not in call.state:
            size = self.options.cached_frames(call.state[CLIP_FRAMES])
            call.state[call.layer] = new[0].new_empty(2, batch, size, *rest)
        cache, slots = call.state[call.layer], [self.options.slot(first + frame) for frame in range(frames)]
        breaks = [0, *(at for at in range(1, frames) if slots[at] != slots[at - 1] + 1), frames]
        for (start, end), (half, x) in itertools.product(itertools.pairwise(breaks), zip(cache, new, strict=True)):
            half[:, slots[start] : slots[start] + end - start] = x[:, start:end]
        return cache[:, :, : first + frames]

    def _remembered(self, new: list[Tensor], call: Call) -> Tensor:
        """The same for training, where a pass may be recomputed once later blocks have run.

        So no frame is dropped, and passes with gradients record nothing.
        """
        own, first = torch.stack(new), call.plan.case.geometry.first_frame
        if not torch.is_grad_enabled():
            call.state.update({(call.layer, frame): x for frame, x in enumerate(own.split(1, 2), first)})
        seen = itertools.chain(*self.options.visible(first + own.shape[2]))
        return torch.cat([*(call.state[call.layer, frame] for frame in seen if frame < first), own], 2)
