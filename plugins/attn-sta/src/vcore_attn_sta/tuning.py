"""Which windows to try, and which of them each head gets."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vcore_attn_sta.attention import Window, spans
from vcore_attn_sta.search import Losses


def largest_windows(tile_grid: Window, sparsity: float) -> list[Window]:
    """The windows that leave out at least `sparsity` of the tiles, and would not if they grew on any axis.

    On Wan's 3 x 6 x 10 tiles, 0.8 gives upstream's six candidates. If none is that sparse, a single tile stands in.
    """
    limit = (1 - sparsity) * math.prod(tile_grid) + 1e-9
    sizes = [sorted({*range(1, side, 2), side}) for side in tile_grid]

    def can_grow(window: Window, axis: int) -> bool:
        grown = min(window[axis] + 2, tile_grid[axis])
        return grown > window[axis] and math.prod(window) // window[axis] * grown <= limit

    fitting = [(t, h, w) for t, h, w in itertools.product(*sizes) if t * h * w <= limit]
    return [window for window in fitting if not any(can_grow(window, axis) for axis in range(3))] or [(1, 1, 1)]


def tune(
    searches: Sequence[Losses],
    candidates: Sequence[Window],
    tile_grid: Window,
    dense_steps: int,
    budget: float | None,
    branches: int,
) -> tuple[list[list[tuple[Window, ...]]], NDArray[np.float64]]:
    """Each head's window and its relative error, by step, layer and head.

    Losses are averaged over the prompts and the first `branches` CFG branches. Without a `budget` the least loss wins,
    as upstream has it. With one, the fewest tiles within it win, and a head that no candidate suits stays dense.
    """

    def mean(arrays: list[NDArray[np.float32]]) -> NDArray[np.float64]:
        return np.nanmean(np.concatenate([array[:branches] for array in arrays]), 0, np.float64)

    losses = np.stack([mean([search.windows[window] for search in searches]) for window in candidates])
    errors = np.sqrt(losses / np.maximum(mean([search.dense for search in searches]), 1e-30))
    dense = len(candidates)
    if budget is None:
        chosen = losses.argmin(0)
    else:
        tiles = np.array([math.prod(spans(window, tile_grid)) for window in candidates]).reshape(-1, 1, 1, 1)
        costs = np.where(errors <= budget, tiles, np.inf)
        sparsest = np.where(costs == costs.min(0), losses, np.inf).argmin(0)
        chosen = np.where(np.isfinite(costs.min(0)), sparsest, dense)
    chosen[:dense_steps] = dense
    choices, errors = [*candidates, tile_grid], np.concatenate([errors, np.zeros_like(errors[:1])])
    windows = [[tuple(choices[index] for index in heads) for heads in layers] for layers in chosen.tolist()]
    return windows, np.take_along_axis(errors, chosen[None], 0)[0]
