"""Block-causal attention: a block of frames sees itself and earlier frames, at once or through a KV cache."""

import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Literal, Self

import pydantic
import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from vcore.attention import AttentionBackend, Call, Case, QKNorm, make_backend
from vcore.dense import DenseOptions
from vcore.errors import VcoreError
from vcore.options import Options
from vcore.runtime import Runtime

CLIP_FRAMES = "clip frames"
"""A sampler that goes block by block puts the clip's length under this key of the attention's state."""
ROLLOUT = "rollout"
"""A trainer that goes block by block puts this key there."""
_OWN = "the inner backend's own cache"
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class CausalOptions(DenseOptions):
    """All in latent frames. `window` counts the block itself and the `sink`, the first frames, which always stay."""

    frames_per_block: PositiveInt = 3
    first_block: PositiveInt | None = None
    window: PositiveInt | None = None
    sink: NonNegativeInt = 0
    precision: Literal["exact", "int8"] = "exact"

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

    def endless_blocks(self) -> Iterator[range]:
        edges = itertools.chain([0], itertools.count(self.first_block or self.frames_per_block, self.frames_per_block))
        return itertools.starmap(range, itertools.pairwise(edges))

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

    def written_together(self, block: range) -> list[range]:
        """The slots that a block sees, in runs that each come from one block. They depend on its `phase` alone."""

        def source(frame: int) -> tuple[bool, int]:
            if frame >= block.start:
                return False, 0
            # Counted backwards, a long first block is cut up, and so looks like any that will follow it.
            since = (self.first_block or self.frames_per_block) if frame < self.sink else block.start
            return frame < self.sink, (frame - since) // self.frames_per_block

        frames = sorted(itertools.chain(*self.visible(block.stop)), key=self.slot)
        runs = (list(run) for _, run in itertools.groupby(frames, source))
        return [range(self.slot(run[0]), self.slot(run[-1]) + 1) for run in runs]

    def phase(self, block: range) -> range:
        """The first block that writes the same slots of a full cache, or else the block itself."""
        if not self.window or block.start < self.window:
            return block
        start = self.window + (block.start - self.window) % (self.window - self.sink)
        return range(start, start + len(block))

    def cached_frames(self, frames: int) -> int:
        return min(self.window or frames, frames)


class Causal(AttentionBackend):
    """It picks each block's keys, and leaves the attention itself to `dense` or, in 8 bits, to `sage`."""

    options_type = CausalOptions
    options: CausalOptions
    reads_hidden = False

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        name = "sage" if self.options.precision == "int8" else "dense"
        self._unmasked = make_backend(name, {"kernel": self.options.kernel})

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        try:
            return None if make_backend("sage").fast(runtime) is None else {"precision": "int8"}
        except VcoreError:  # It is not installed.
            return None

    @property
    def in_8_bits(self) -> bool:
        return self._unmasked.in_8_bits

    def unsupported(self, case: Case) -> str | None:
        if case.geometry.text_length:
            return "it has no place for text tokens in self-attention"
        return self._unmasked.unsupported(case)

    def kernel(self, case: Case) -> str:
        return f"{self._unmasked.kernel(case)}, block by block"

    def warm_up(self, heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        if cache := self._unmasked.kv_cache(2):
            x = torch.zeros(1, 128, heads, head_dim, device=device, dtype=dtype)
            for seen in ([range(2)], [range(1), range(1, 2)]):
                cache.attend(x, x, x, None, range(2), seen)
        else:
            self._unmasked.warm_up(heads, head_dim, device, dtype)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        return self.norm_and_attend(q, k, v, None, call)

    def norm_and_attend(self, q: Tensor, k: Tensor, v: Tensor, norm: QKNorm | None, call: Call) -> Tensor:
        def attend(*block: Tensor) -> Tensor:
            q, k, v = (x.flatten(1, 2) for x in block)
            return self._unmasked.attend(q, k, v, call)

        options, state, geometry = self.options, call.state, call.plan.case.geometry
        block = range(geometry.first_frame, geometry.first_frame + geometry.grid[0])
        if CLIP_FRAMES in state and ROLLOUT not in state and (_OWN, call.layer) not in state:
            state[_OWN, call.layer] = self._unmasked.kv_cache(options.cached_frames(state[CLIP_FRAMES]))
        if cache := state.get((_OWN, call.layer)):
            return cache.attend(q, k, v, norm, [*map(options.slot, block)], options.written_together(block))
        q, k = norm(q, k) if norm else (q, k)
        q, k, v = (x.unflatten(1, (len(block), -1)) for x in (q, k, v))
        return self.by_block(attend, q, k, v, call.layer, state, block.start)

    def by_block(
        self, attend: Attend, q: Tensor, k: Tensor, v: Tensor, layer: Hashable, state: dict[Any, Any], first: int
    ) -> Tensor:
        """`attend` of each block's queries and the keys and values that it sees, joined along the second dimension.

        All are [batch, frames, ...] from the frame `first` on. Earlier frames lie in `state` under the name `layer`.
        """
        if CLIP_FRAMES not in state and ROLLOUT not in state:
            return self._whole(attend, q, k, v)
        k, v = (self._remembered if ROLLOUT in state else self._cached)([k, v], layer, state, first)
        return attend(q, k, v)

    def _whole(self, attend: Attend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """No mask is made, and hidden frames cost nothing."""

        def taken(x: Tensor, *runs: range) -> Tensor:
            parts = [x[:, run.start : run.stop] for run in runs if run]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

        seen = ((block, self.options.visible(block.stop)) for block in self.options.blocks(q.shape[1]))
        return torch.cat([attend(taken(q, own), taken(k, *runs), taken(v, *runs)) for own, runs in seen], 1)

    def _cached(self, new: list[Tensor], layer: Hashable, state: dict[Any, Any], first: int) -> Tensor:
        """The keys and values that a block sees, stacked. Every pass writes the block's own over its slots."""
        batch, frames, *rest = new[0].shape
        if layer not in state:
            state[layer] = new[0].new_empty(2, batch, self.options.cached_frames(state[CLIP_FRAMES]), *rest)
        cache, slots = state[layer], [self.options.slot(first + frame) for frame in range(frames)]
        breaks = [0, *(at for at in range(1, frames) if slots[at] != slots[at - 1] + 1), frames]
        for (start, end), (half, x) in itertools.product(itertools.pairwise(breaks), zip(cache, new, strict=True)):
            half[:, slots[start] : slots[start] + end - start] = x[:, start:end]
        return cache[:, :, : first + frames]

    def _remembered(self, new: list[Tensor], layer: Hashable, state: dict[Any, Any], first: int) -> Tensor:
        """The same for training, where a pass may be recomputed once later blocks have run.

        So no frame is dropped, and passes with gradients record nothing.
        """
        own = torch.stack(new)
        if not torch.is_grad_enabled():
            state.update({(layer, frame): x for frame, x in enumerate(own.split(1, 2), first)})
        seen = itertools.chain(*self.options.visible(first + own.shape[2]))
        return torch.cat([*(state[layer, frame] for frame in seen if frame < first), own], 2)
