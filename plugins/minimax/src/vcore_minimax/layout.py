"""Where each token lies in the packed sequence and in rotary space.

The model's own order is text, conditions, audio, video. Attention cannot tell orders apart, so here the video comes
first, as backends and ranks expect: video, conditions, audio, text.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from vcore_minimax.modulation import Row
from vcore_minimax.spec import AUDIO_LATENTS_PER_SECOND, CLIP_LATENTS, FPS

# Rotary time counts audio latents. A picture of any size covers the same rotary area.
_FRAME, _SIDE = AUDIO_LATENTS_PER_SECOND / FPS, 32


@dataclass(frozen=True)
class Condition:
    """A key frame, which has an `anchor` in the video's own time, or a reference, which comes before it.

    `video` is patches, [frames, height, width, features], and `audio` is [2, length, channels].
    """

    video: Tensor | None = None
    audio: Tensor | None = None
    anchor: Literal["first", "last"] | None = None


@dataclass(frozen=True)
class Layout:
    """`positions` is float32 [tokens, 3] and `rows` is int32 [tokens]. `segments` counts the tokens after the video."""

    positions: Tensor
    rows: Tensor
    segments: tuple[int, int, int]


def _frame_times(frames: int) -> Tensor:
    """When each latent frame begins, and when the last one ends. A clip's first holds 1 frame and the others 4."""
    lengths = [1 if frame % CLIP_LATENTS == 0 else 4 for frame in range(frames)]
    return _FRAME * torch.tensor([0, *lengths], dtype=torch.float64).cumsum(0)


def _axes(height: int, width: int) -> list[Tensor]:
    step = _SIDE / math.sqrt(height * width)
    return [_SIDE / 2 + step * (torch.arange(side, dtype=torch.float64) - side / 2) for side in (height, width)]


def _video(grid: Sequence[int], start: float) -> Tensor:
    return torch.cartesian_prod(start + _frame_times(grid[0])[:-1], *_axes(*grid[1:]))


def _audio(length: int, start: float, grid: Sequence[int]) -> Tensor:
    """The left side lies at the picture's left edge, and the right side at its right."""
    edges, times = _axes(*grid[1:])[1][[0, -1]], start + torch.arange(length, dtype=torch.float64)
    return torch.cartesian_prod(edges, times, times.new_zeros(1)).roll(-1, 1)


def lay_out(grid: Sequence[int], audio_length: int, in_picture: Tensor, conditions: Sequence[Condition]) -> Layout:
    """`in_picture` is true for each text token that stands for part of a picture."""
    words = len(in_picture)
    now, given = float(words), []
    for condition in conditions:
        own, duration = grid if condition.video is None else condition.video.shape[:3], 0.0
        if condition.audio is not None:
            duration = condition.audio.shape[1]
            given.append((_audio(condition.audio.shape[1], now, own), Row.GIVEN_AUDIO))
        if condition.video is not None:
            offset = float(_frame_times(grid[0])[-1]) - _FRAME if condition.anchor == "last" else 0
            given.append((_video(own, now + offset), Row.GIVEN_VIDEO))
            duration = max(duration, 1 if own[0] == 1 else float(_frame_times(own[0])[-1]))
        now += 0 if condition.anchor else duration
    pieces = [(_video(grid, now), Row.VIDEO), *given, (_audio(audio_length, now, grid), Row.AUDIO)]
    text = torch.arange(words, dtype=torch.float64)[:, None] * torch.tensor([1, 0, 0])
    rows = [torch.full((len(positions),), row.value) for positions, row in pieces]
    return Layout(
        torch.cat([*(positions for positions, _ in pieces), text]).float(),
        torch.cat([*rows, torch.where(in_picture, Row.VIDEO.value, Row.TEXT.value)]).int(),
        (sum(len(positions) for positions, _ in given), 2 * audio_length, words),
    )
