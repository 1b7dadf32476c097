"""Decodes a clip in overlapping tiles, for when a whole frame does not fit."""

import itertools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

# In latents. A smaller tile would be mostly overlap.
LEAST_SIDE = 8
_FRAMES_A_CHUNK = 8


def _cuts(length: int, side: int) -> list[slice]:
    """Evenly spaced, and overlapping by a quarter or more."""
    gaps = math.ceil(max(length - side, 0) / (0.75 * side))
    starts = [round(number * (length - side) / gaps) if gaps else 0 for number in range(gaps + 1)]
    return [slice(start, min(start + side, length)) for start in starts]


def _ramp(length: int) -> Tensor:
    """A tile counts least at its edges, where the decoder saw padding in place of neighbours."""
    inward = torch.arange(1, length + 1, dtype=torch.float32)
    return torch.minimum(inward, inward.flip(0)) ** 3


def decode_in_tiles(decode: Callable[[Tensor], Iterator[Tensor]], latents: Tensor, side: int) -> Iterator[Tensor]:
    """`decode` for tiles of `side` latents, each through the whole clip. The blend is on the host."""
    total = weights = torch.empty(0)
    for rows, columns in itertools.product(*(_cuts(length, side) for length in latents.shape[-2:])):
        pixels = torch.cat([chunk.cpu() for chunk in decode(latents[..., rows, columns])]).float()
        (frames, height, width, _), scale = pixels.shape, pixels.shape[1] // (rows.stop - rows.start)
        if not len(total):
            total = torch.zeros(frames, scale * latents.shape[-2], scale * latents.shape[-1], 3)
            weights = torch.zeros(*total.shape[1:3], 1)
        area = tuple(slice(scale * cut.start, scale * cut.stop) for cut in (rows, columns))
        weight = torch.outer(_ramp(height), _ramp(width))[..., None]
        total[:, *area].addcmul_(pixels, weight)
        weights[area] += weight
    yield from total.div_(weights).split(_FRAMES_A_CHUNK)
