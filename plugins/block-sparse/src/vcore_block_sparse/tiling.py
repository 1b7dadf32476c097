"""How tokens are grouped into tiles, and tiles into the blocks that the kernels work on."""

import functools
import math
import numbers
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vcore.errors import VcoreError

MAX_TILES = 16384
# A CUDA graph holds only the addresses of what it reads, so these tilings must outlive the cache.
_CAPTURED: dict[int, "Tiling"] = {}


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

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        """The tokens in each tile."""
        return tuple(self.starts.diff().tolist())


def _whole(value: Any) -> int | None:
    """Under torch.compile this also makes a size constant, so that another one compiles anew."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | torch.SymInt):
        return None
    return operator.index(value)


def three_sizes(values: Any, name: str) -> tuple[int, int, int]:
    """Time, height and width, from a sequence, an array or a tensor."""
    listed = values.tolist() if isinstance(values, Tensor | np.ndarray) else values
    sizes = [_whole(size) or 0 for size in listed] if isinstance(listed, list | tuple) else []
    if len(sizes) != 3 or min(sizes) < 1:
        raise VcoreError(f"{name} must be three positive whole numbers (time, height, width), not {values!r:.60}")
    return sizes[0], sizes[1], sizes[2]


def check_tile(grid: Sequence[int], tile: Sequence[int]) -> None:
    if math.prod(-(-side // size) for side, size in zip(grid, tile, strict=True)) > MAX_TILES:
        raise VcoreError(f"the tile {tile} cuts the grid {grid} into more than {MAX_TILES} tiles, which is the limit")


def _chunks(total: int, size: int) -> list[int]:
    return [min(size, total - start) for start in range(0, total, size)]


@functools.lru_cache(maxsize=16)
def _tile_video(
    grid: tuple[int, int, int], tile: tuple[int, int, int], device: torch.device, segments: tuple[int, ...], slots: int
) -> Tiling:
    check_tile(grid, tile)
    times, rows, columns = (_chunks(side, size) for side, size in zip(grid, tile, strict=True))
    volume, video_tokens = math.prod(tile), math.prod(grid)
    block = 128 if times[0] * rows[0] * columns[0] >= 128 else 64
    video = [t * h * w for t in times for h in rows for w in columns]
    text = [count for length in segments for count in _chunks(length, max(volume, block))]
    counts = [*video, *text, *_chunks(slots - sum(segments), max(volume, block))]
    starts = [0, *torch.tensor(counts).cumsum(0).tolist()]

    t, h, w = (torch.arange(side) // size for side, size in zip(grid, tile, strict=True))
    tile_of = ((t[:, None, None] * len(rows) + h[:, None]) * len(columns) + w).flatten()
    order = torch.cat([tile_of.argsort(stable=True), video_tokens + torch.arange(slots)])
    # Text queries see every key and so take longest; starting them first keeps them off the end of a launch.
    blocks = [
        (number, starts[number] + index * block, length)
        for number in (*range(len(video), len(counts)), *range(len(video)))
        for index, length in enumerate(_chunks(counts[number], block))
    ]
    # Only a list's last granule may be short, so the last tile, often a prompt's odd remainder, has no say.
    granule = math.gcd(block, *counts[:-1])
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
        (block, max(counts), granule.bit_length() - 1, whole, -(-left_over // granule)),
    )


def _cached(grid: Sequence[int], tile: Sequence[int], device: torch.device, text: Sequence[int], slots: int) -> Tiling:
    # Tensors made in inference mode could not be saved for a later backward pass.
    with torch.inference_mode(False):
        tiling = _tile_video(tuple(grid), tuple(tile), device, tuple(text), slots)
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        _CAPTURED[id(tiling)] = tiling
    return tiling


@torch.compiler.assume_constant_result
def _numbers(*arguments: Any) -> tuple[int, ...]:
    tiling = _cached(*arguments)
    return *tiling.tile_grid, tiling.video_tokens, tiling.visible_tiles, tiling.tiles, len(tiling.blocks), *tiling.sizes


@torch.library.custom_op("vcore::tiling", mutates_args=())
def _tables(
    grid: list[int], tile: list[int], device: torch.device, text: list[int], slots: int, tiles: int, blocks: int
) -> list[Tensor]:
    """A tiling's tensors for a compiled graph, which may overwrite what an op returns."""
    tiling = _cached(grid, tile, device, text, slots)
    return [x.clone() for x in (tiling.order, tiling.inverse, tiling.starts, tiling.tile_of_token, tiling.blocks)]


@_tables.register_fake
def _(grid: list[int], tile: Any, device: torch.device, text: Any, slots: int, tiles: int, blocks: int) -> list[Tensor]:
    order, inverse, tile_of = (torch.empty(math.prod(grid) + slots, dtype=torch.int64, device=device) for _ in range(3))
    starts, runs = (torch.empty(shape, dtype=torch.int32, device=device) for shape in ((tiles + 1,), (blocks, 3)))
    return [order, inverse, starts, tile_of, runs]


def tile_video(
    grid: Sequence[int],
    tile: Sequence[int],
    device: torch.device,
    text_length: int = 0,
    text_slots: int | None = None,
    segments: Sequence[int] = (),
) -> Tiling:
    """Tiles at the far end of an axis may be short. Of `text_slots` tokens after the video, `text_length` are real.

    If those are of several kinds, `segments` counts each kind's, and no tile spans two.
    """
    text, slots = _whole(text_length), _whole(text_length if text_slots is None else text_slots)
    if text is None or slots is None:
        raise VcoreError(f"text_length is one whole number for the batch, not {text_length!r:.60}")
    if not 0 <= text <= slots:
        raise VcoreError(f"text_length is {text}, but {slots} tokens follow the video")
    if segments and (sum(segments) != text or min(segments) < 0):
        raise VcoreError(f"the segments {list(segments)} must add up to text_length, which is {text}")
    arguments = three_sizes(grid, "grid"), three_sizes(tile, "tile"), device, tuple(segments) or (text,), slots
    if not torch.compiler.is_compiling():
        return _cached(*arguments)
    t, h, w, video_tokens, visible, tiles, blocks, block, largest, shift, whole, granules = _numbers(*arguments)
    order, inverse, starts, tile_of, runs = _tables(*arguments, tiles, blocks)
    sizes = block, largest, shift, whole, granules
    return Tiling((t, h, w), video_tokens, visible, order, inverse, starts, tile_of, runs, sizes)
