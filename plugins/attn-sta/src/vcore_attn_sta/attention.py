"""The STA operator: each head sees a window of whole tiles, which slides inwards at the borders."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore.errors import VcoreError
from vcore_block_sparse import KernelChoice, Tiling, block_sparse_attention, check_inputs, tile_video

TILE = (6, 8, 8)
Window = tuple[int, int, int]


def tile_grid_of(grid: Sequence[int], tile: Sequence[int]) -> Window:
    t, h, w = (-(-side // size) for side, size in zip(grid, tile, strict=True))
    return t, h, w


def spans(window: Sequence[int], tile_grid: Sequence[int]) -> Window:
    """The tiles really seen on each axis. An even size acts as the next odd one, and none exceeds its axis."""
    t, h, w = (min(size // 2 * 2 + 1, side) for size, side in zip(window, tile_grid, strict=True))
    return t, h, w


@functools.lru_cache(maxsize=256)
def window_mask(window: Window, tile_grid: Window, visible_tiles: int, tiles: int, device: torch.device) -> Tensor:
    """[query tiles, key tiles]. Real text is seen by all, text sees all that is real, and nothing sees padding."""
    mask = torch.ones(1, 1, dtype=torch.bool)
    for span, side in zip(spans(window, tile_grid), tile_grid, strict=True):
        position = torch.arange(side)
        first = (position - span // 2).clamp(0, side - span)[:, None]
        mask = torch.kron(mask, (position >= first) & (position < first + span))
    mask = F.pad(mask, (0, tiles - len(mask)) * 2, value=True)
    mask[:, visible_tiles:] = False
    return mask.to(device)


def check_window(window: Any, name: str = "a window") -> Window:
    if not isinstance(window, Sequence) or len(window) != 3 or not all(type(n) is int and n > 0 for n in window):
        raise VcoreError(f"{name} must be three positive whole numbers (time, height, width), not {window!r:.60}")
    return window[0], window[1], window[2]


@torch.compiler.assume_constant_result
def head_masks(windows: Sequence[Window], tile_grid: Window, visible: int, tiles: int, device: torch.device) -> Tensor:
    """[1, heads, tiles, tiles], or one mask for all if the windows are the same."""
    distinct = windows[:1] if len(set(windows)) == 1 else windows
    return torch.stack([window_mask(window, tile_grid, visible, tiles, device) for window in distinct])[None]


def attend_in_tile_order(
    q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, windows: Sequence[Window], scale: float | None, kernel: str
) -> Tensor:
    mask = head_masks(tuple(windows), tiling.tile_grid, tiling.visible_tiles, tiling.tiles, q.device)
    return block_sparse_attention(q, k, v, tiling, mask, scale=scale, kernel=kernel)


def sliding_tile_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int],
    windows: Sequence[int] | Sequence[Sequence[int]],
    tile: Sequence[int] = TILE,
    text_length: int = 0,
    *,
    scale: float | None = None,
    kernel: KernelChoice = "auto",
) -> Tensor:
    """STA on [batch, tokens, heads, head_dim], with the tokens of `grid` (time, height, width) in raster order.

    `windows` holds a (time, height, width) in tiles for each head, or one for all. Tokens after the grid's are text,
    of which the first `text_length` are real and the rest padding.
    """
    check_inputs(q, k, v)
    if (slots := q.shape[1] - math.prod(grid)) < 0:
        raise VcoreError(f"the grid {tuple(grid)} has {math.prod(grid)} tokens, but q has only {q.shape[1]}")
    listed = [check_window(window) for window in ([windows] if windows and isinstance(windows[0], int) else windows)]
    if len(listed) not in (1, q.shape[2]):
        raise VcoreError(f"there are {len(listed)} windows for {q.shape[2]} heads")
    tiling = tile_video(grid, tile, q.device, text_length, slots)
    q, k, v = (x[:, tiling.order] for x in (q, k, v))
    return attend_in_tile_order(q, k, v, tiling, listed, scale, kernel)[:, tiling.inverse]
