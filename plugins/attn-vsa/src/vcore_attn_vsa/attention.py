"""The VSA operator: coarse attention between pooled tiles, and fine attention in the tiles that score highest."""

import math
import numbers
from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore.attention import QKNorm
from vcore.errors import VcoreError
from vcore_block_sparse import (
    KernelChoice,
    Tiling,
    block_sparse_attention,
    check_inputs,
    choose_kernel,
    pool_tiles,
    tile_inputs,
    top_tiles,
    with_text,
)
from vcore_block_sparse.int8 import quantised

TILE = (4, 4, 4)
Budget = Literal["tiles", "tokens"]


def tiles_kept(tiling: Tiling, sparsity: float, budget: Budget) -> int:
    """Upstream's arithmetic exactly, rounding included: 0.7 of 20 tiles keeps 7.

    "tiles" is its current rule. "tokens" is that of February 2026, which keeps fewer when some tiles are short.
    """
    if not isinstance(sparsity, numbers.Real) or not 0 <= float(sparsity) <= 1 or budget not in ("tiles", "tokens"):
        raise VcoreError(f"sparsity is from 0 to 1 and budget is 'tiles' or 'tokens', not {sparsity} and {budget!r}")
    total = tiling.video_tiles if budget == "tiles" else tiling.video_tokens / math.prod(TILE)
    return min(max(math.ceil((1 - sparsity) * total), 1), tiling.video_tiles)


def select(q: Tensor, k: Tensor, tiling: Tiling, kept: int, kernel: str) -> Tensor:
    """The mask between all tiles, from the pooled [batch, heads, video tiles, head_dim]."""
    q, k = q.detach(), k.detach()
    if kernel != "torch" and q.is_cuda:
        # Scores in 16 bits would tie all the time.
        scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT, out_dtype=torch.float32).unflatten(0, q.shape[:2])
    else:
        scores = q.float() @ k.float().mT
    mask = top_tiles(scores, kept, kernel)
    return with_text(mask, tiling) if tiling.tiles > tiling.video_tiles else mask


def _coarse_and_mask(
    means: Sequence[Tensor], tiling: Tiling, kept: int, scale: float | None, kernel: str, packed: bool
) -> tuple[Tensor | None, Tensor]:
    """From the tiles' mean queries, keys and, if the coarse term is wanted, values.

    In a `packed` sequence, the tiles after the video's take part in the coarse term too.
    """
    video, coarse = tiling.video_tiles, None
    pooled = tiling.tiles if packed else video
    q, k, *v = (x[:, :pooled].transpose(1, 2) for x in means)
    if v:
        coarse = F.scaled_dot_product_attention(q, k, v[0], scale=scale).transpose(1, 2)
        if tiling.tiles > pooled:
            coarse = F.pad(coarse, (0, 0, 0, 0, 0, tiling.tiles - pooled))  # Text queries get no coarse term.
    return coarse, select(q[:, :, :video], k[:, :, :video], tiling, kept, kernel)


def attend_in_tile_order(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    tiling: Tiling,
    kept: int,
    scale: float | None,
    kernel: str,
    with_coarse: bool = True,
    packed: bool = False,
) -> Tensor:
    """Leaving out the coarse term is what a gate of zeros does."""
    kernel = choose_kernel(kernel, q.device, q.dtype, q.shape[-1])
    means = [pool_tiles(x, tiling, kernel) for x in ((q, k, v) if with_coarse else (q, k))]
    coarse, mask = _coarse_and_mask(means, tiling, kept, scale, kernel, packed)
    return block_sparse_attention(q, k, v, tiling, mask, coarse=coarse, gate=gate, scale=scale, kernel=kernel)


def attend_in_int8(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    gate: Tensor | None,
    tiling: Tiling,
    kept: int,
    norm: QKNorm | None,
    kernel: str,
    packed: bool = False,
) -> Tensor:
    """The fine branch alone is in 8 bits. Without a gate there is no coarse term."""
    inputs = quantised(q, k, v, tiling, norm, kernel, with_means=True)
    means = inputs.means()[: 2 if gate is None else 3]
    kernel = choose_kernel(kernel, q.device, q.dtype, q.shape[-1])
    coarse, mask = _coarse_and_mask(means, tiling, kept, None, kernel, packed)
    return inputs.attend(mask, coarse, gate)


def video_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int],
    sparsity: float,
    gate: Tensor | None = None,
    *,
    text_length: int | None = None,
    budget: Budget = "tiles",
    scale: float | None = None,
    kernel: KernelChoice = "auto",
) -> Tensor:
    """VSA on [batch, tokens, heads, head_dim], with the tokens of `grid` (time, height, width) in raster order.

    `gate` multiplies the coarse term, and counts as 1 if absent. Tokens after the grid's are text, of which the first
    `text_length` are real (by default all): these join every query's softmax, and text queries see every real token.
    """
    check_inputs(q, k, v, gate)
    tiling = tile_inputs(q, grid, TILE, text_length)
    q, k, v = (x[:, tiling.order] for x in (q, k, v))
    gate = None if gate is None else gate[:, tiling.order]
    kept = tiles_kept(tiling, sparsity, budget)
    return attend_in_tile_order(q, k, v, gate, tiling, kept, scale, kernel)[:, tiling.inverse]
