"""The STA operator: each head sees a window of whole tiles, which slides inwards at the borders."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from vcore.errors import VcoreError
from vcore_block_sparse import KernelChoice, Tiling, block_sparse_attention, check_inputs, three_sizes, tile_inputs

TILE = (6, 8, 8)
Window = tuple[int, int, int]


def tile_grid_of(grid: Sequence[int], tile: Sequence[int]) -> Window:
    t, h, w = (-(-side // size) for side, size in zip(grid, tile, strict=True))
    return t, h, w


def spans(window: Sequence[int], tile_grid: Sequence[int]) -> Window:
    """The tiles really seen on each axis. An even size acts as the next odd one, and none exceeds its axis."""
    t, h, w = (min(size // 2 * 2 + 1, side) for size, side in zip(window, tile_grid, strict=True))
    return t, h, w


def _window_mask(window: Window, tile_grid: Window, visible_tiles: int, tiles: int, device: torch.device) -> Tensor:
    """[query tiles, key tiles]. Real text is seen by all, text sees all that is real, and nothing sees padding."""
    mask = torch.ones(1, 1, dtype=torch.bool, device=device)
    for span, side in zip(spans(window, tile_grid), tile_grid, strict=True):
        position = torch.arange(side, device=device)
        first = (position - span // 2).clamp(0, side - span)[:, None]
        seen = (position >= first) & (position < first + span)
        mask = (mask[:, None, :, None] & seen[:, None]).flatten(2).flatten(0, 1)
    return F.pad(mask, (0, tiles - len(mask)) * 2, value=True) & (torch.arange(tiles, device=device) < visible_tiles)


window_mask = functools.lru_cache(maxsize=256)(_window_mask)


def head_masks(windows: Sequence[Window], tile_grid: Window, visible: int, tiles: int, device: torch.device) -> Tensor:
    """[1, heads, tiles, tiles], or one mask for all if the windows are the same."""
    # A graph makes its own masks, since it could not keep cached ones alive.
    in_graph = torch.compiler.is_compiling() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing())
    make = _window_mask if in_graph else window_mask
    masks = {window: make(window, tile_grid, visible, tiles, device) for window in dict.fromkeys(windows)}
    return torch.stack([masks[window] for window in (windows if len(masks) > 1 else windows[:1])])[None]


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
    text_length: int | None = 0,
    *,
    scale: float | None = None,
    kernel: KernelChoice = "auto",
) -> Tensor:
    """STA on [batch, tokens, heads, head_dim], with the tokens of `grid` (time, height, width) in raster order.

    `windows` holds a (time, height, width) in tiles for each head, or one for all. Tokens after the grid's are text,
    of which the first `text_length` are real (all, for None) and the rest padding.
    """
    check_inputs(q, k, v)
    given: Any = windows.tolist() if isinstance(windows, Tensor | np.ndarray) else windows
    several = isinstance(given, list | tuple) and given and isinstance(given[0], list | tuple | Tensor | np.ndarray)
    listed = [three_sizes(window, "a window") for window in (given if several else [given])]
    if len(listed) not in (1, q.shape[2]):
        raise VcoreError(f"there are {len(listed)} windows for {q.shape[2]} heads")
    tiling = tile_inputs(q, grid, tile, text_length)
    q, k, v = (x[:, tiling.order] for x in (q, k, v))
    return attend_in_tile_order(q, k, v, tiling, listed, scale, kernel)[:, tiling.inverse]
