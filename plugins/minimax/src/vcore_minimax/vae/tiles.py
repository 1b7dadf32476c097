"""The decoder's tiles. It never saw a larger picture, so their places and seams are part of the result."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

TILE, LEAST_OVERLAP = 256, 64


def tile_starts(length: int, tile: int, least_overlap: int) -> list[int]:
    """The fewest tiles that cover `length`, as evenly as can be. The earlier seams are the wider ones."""
    if length <= tile:
        return [0]
    seams = math.ceil((length - tile) / (tile - least_overlap))
    step, longer = divmod(length - tile, seams)
    return list(itertools.accumulate([step] * (seams - longer) + [step + 1] * longer, initial=0))


def fade_in(x: Tensor, before: Tensor, dim: int) -> None:
    """Blend the start of `x` with what came `before` it in the same place."""
    length = before.shape[dim]
    weights = (torch.arange(length, device=x.device) / length).view(-1, *[1] * (x.ndim - dim - 1))
    start = x.narrow(dim, 0, length)
    start.copy_(before.float().lerp(start.float(), weights))


def stitch(tiles: Sequence[Tensor], tops: Sequence[int], lefts: Sequence[int]) -> Tensor:
    """Tiles of [frames, height, width, 3], row by row, as one float32 picture. Later ones cover earlier ones."""
    frames, height, width, _ = tiles[0].shape
    whole = tiles[0].new_empty(frames, tops[-1] + height, lefts[-1] + width, 3, dtype=torch.float32)
    for number, tile in enumerate(tiles):
        row, column = divmod(number, len(lefts))
        place = whole.narrow(1, tops[row], height).narrow(2, lefts[column], width).copy_(tile)
        if row:
            fade_in(place, tiles[number - len(lefts)][:, tops[row] - tops[row - 1] :], 1)
        if column:
            fade_in(place, tiles[number - 1][:, :, lefts[column] - lefts[column - 1] :], 2)
    return whole
