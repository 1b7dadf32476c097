"""How tokens are grouped into tiles, and tiles into the blocks that the kernels work on."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from vcore.errors import VcoreError

MAX_TILES = 16384


@dataclass(frozen=True)
class Tiling:
    """Tokens in tile order: each tile's tokens are adjacent, with no filler, and any text comes last.

    Video tiles are numbered in raster order over `tile_grid`. Tiles of real text follow, up to `visible_tiles`, and
    then tiles of text padding.
    """

    tile_grid: tuple[int, int, int]
    video_tokens: int
    visible_tiles: int
    order: Tensor
    """[tokens]: where each token is in raster order."""
    inverse: Tensor
    starts: Tensor
    """int32 [tiles + 1]: where each tile begins."""
    tile_of_token: Tensor
    blocks: Tensor
    """int32 [blocks, 3]: the tile, start and length of each run of queries that one program takes."""
    sizes: tuple[int, int, int, int, int]
    """The tokens in a block and in the largest tile; then for the kernels' key lists, the log2 of a granule, and the
    number of whole blocks and of left-over granules in all tiles together."""

    @property
    def video_tiles(self) -> int:
        return math.prod(self.tile_grid)

    @property
    def tiles(self) -> int:
        return len(self.starts) - 1


def _three_sizes(name: str, values: Sequence[int]) -> tuple[int, int, int]:
    if len(values) != 3 or any(size != int(size) or size < 1 for size in values):
        raise VcoreError(f"{name} must be three positive whole numbers (time, height, width), not {values}")
    return int(values[0]), int(values[1]), int(values[2])


def check_tile(grid: Sequence[int], tile: Sequence[int]) -> None:
    if math.prod(-(-side // size) for side, size in zip(grid, tile, strict=True)) > MAX_TILES:
        raise VcoreError(f"the tile {tile} cuts the grid {grid} into more than {MAX_TILES} tiles, which is the limit")


def _chunks(total: int, size: int) -> list[int]:
    return [min(size, total - start) for start in range(0, total, size)]


@functools.lru_cache(maxsize=16)
def _tile_video(
    grid: tuple[int, int, int], tile: tuple[int, int, int], device: torch.device, text_length: int, text_slots: int
) -> Tiling:
    check_tile(grid, tile)
    times, rows, columns = (_chunks(side, size) for side, size in zip(grid, tile, strict=True))
    volume, video_tokens = math.prod(tile), math.prod(grid)
    block = 128 if times[0] * rows[0] * columns[0] >= 128 else 64
    video = [t * h * w for t in times for h in rows for w in columns]
    text = _chunks(text_length, max(volume, block))
    counts = [*video, *text, *_chunks(text_slots - text_length, max(volume, block))]
    starts = [0, *torch.tensor(counts).cumsum(0).tolist()]

    t, h, w = (torch.arange(side) // size for side, size in zip(grid, tile, strict=True))
    numbers = ((t[:, None, None] * len(rows) + h[:, None]) * len(columns) + w).flatten()
    order = torch.cat([numbers.argsort(stable=True), video_tokens + torch.arange(text_slots)])
    # Text queries see every key and so take longest; starting them first keeps them off the end of a launch.
    blocks = [
        (number, starts[number] + index * block, length)
        for number in (*range(len(video), len(counts)), *range(len(video)))
        for index, length in enumerate(_chunks(counts[number], block))
    ]
    granule = math.gcd(block, *counts)
    whole, left_over = sum(count // block for count in counts), sum(count % block for count in counts)
    return Tiling(
        (len(times), len(rows), len(columns)),
        video_tokens,
        len(video) + len(text),
        order.to(device),
        order.argsort().to(device),
        torch.tensor(starts, dtype=torch.int32, device=device),
        torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)).to(device),
        torch.tensor(blocks, dtype=torch.int32, device=device),
        (block, max(counts), granule.bit_length() - 1, whole, left_over // granule),
    )


@torch.compiler.assume_constant_result
def tile_video(
    grid: Sequence[int], tile: Sequence[int], device: torch.device, text_length: int = 0, text_slots: int | None = None
) -> Tiling:
    """Tiles at the far end of an axis may be short. Of `text_slots` tokens after the video, `text_length` are real."""
    text_slots = text_length if text_slots is None else text_slots
    if not 0 <= text_length <= text_slots:
        raise VcoreError(f"text_length is {text_length}, but {text_slots} tokens follow the video")
    # The result is cached, and tensors made in inference mode could not be saved for a later backward pass.
    with torch.inference_mode(False):
        return _tile_video(_three_sizes("grid", grid), _three_sizes("tile", tile), device, text_length, text_slots)
