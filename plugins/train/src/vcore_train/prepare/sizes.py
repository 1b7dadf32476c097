"""Which size and length each clip is brought to."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from vcore import Pipeline
from vcore.errors import CheckFailed, VcoreError
from vcore.model import SizeRule

MAX_SIDE, MAX_FRAMES, MAX_CLIPS = 4096, 1024, 1000
MAX_CLIP_PIXELS = 1 << 30
_ASPECTS = (1, 4 / 3, 16 / 9, 21 / 9)
# A usual aspect this near to the target's own gives way to it.
_NEAR = 0.1

Size = tuple[int, int]


def _distance(size: Size, aspect: float) -> float:
    return abs(math.log(size[1] / size[0] / aspect))


def bucket_sizes(target: Size, rule: SizeRule) -> tuple[Size, ...]:
    """The target, and the usual aspects at its area, each lying and standing."""
    lying = min(target), max(target)
    sizes = [lying, *(rule.fit(math.prod(target), aspect) for aspect in _ASPECTS if _distance(lying, aspect) > _NEAR)]
    return tuple(dict.fromkeys([target, *sizes, *((width, height) for height, width in sizes)]))


@dataclass(frozen=True)
class Sizes:
    """`buckets` are heights and widths. `lengths` are the frame counts that a video may get, in rising order."""

    buckets: tuple[Size, ...]
    lengths: tuple[int, ...]
    fps: float
    clips: int = 1
    stills: bool = True

    @classmethod
    def choose(cls, pipe: Pipeline, given: Mapping[str, Any], i2v: bool) -> Self:
        if (given["height"] is None) != (given["width"] is None):
            raise VcoreError("give --height and --width together. Add --buckets to keep each clip's shape at that area")
        target = pipe.defaults(**{name: given[name] for name in ("height", "width", "num_frames", "fps")})
        size, frames, rule = (target.height, target.width), target.num_frames, pipe.model.size_rule
        if max(size) > MAX_SIDE or frames > MAX_FRAMES or math.prod(size) * frames > MAX_CLIP_PIXELS:
            raise VcoreError(
                f"{frames} x {size[0]} x {size[1]} is too large. The limits are {MAX_FRAMES} frames, "
                f"{MAX_SIDE} pixels a side and {MAX_CLIP_PIXELS:,} pixels a clip"
            )
        if problems := list(rule.check(target)):
            raise CheckFailed(problems)
        if i2v and frames == 1:
            raise VcoreError("image-to-video needs more than one frame")
        least = min(frames, max(2, frames // 4)) if given["min_frames"] is None else given["min_frames"]
        if not 1 + i2v <= least <= frames:
            raise VcoreError(f"--min-frames must be from {1 + i2v} to {frames}, the length of a clip, not {least}")
        if not 1 <= (clips := 1 if given["clips"] is None else given["clips"]) <= MAX_CLIPS:
            raise VcoreError(f"--clips must be from 1 to {MAX_CLIPS}, not {clips}")

        def valid(length: int) -> bool:
            return not any(rule.check(target.model_copy(update={"num_frames": length})))

        several = given["height"] is None if given["buckets"] is None else given["buckets"]
        lengths = tuple(filter(valid, range(least, frames + 1)))
        return cls(bucket_sizes(size, rule) if several else (size,), lengths, target.fps, clips, valid(1) and not i2v)

    def nearest(self, aspect: float) -> Size:
        """The bucket that crops least from a picture whose width over height is `aspect`."""
        return min(self.buckets, key=lambda size: _distance(size, aspect))
