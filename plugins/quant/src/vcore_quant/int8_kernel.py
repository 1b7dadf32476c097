"""The INT8 product, scaled as it is written. PyTorch's writes 32-bit sums, which then take passes of their own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# Rows, columns and depth of a tile, then warps and stages. It fits the 99 KiB of shared memory of RTX cards.
TILE = 128, 128, 128, 4, 3


@triton.jit(do_not_specialize=["rows"])
def _product(
    x_ptr, x_scale_ptr, weight_ptr, weight_scale_ptr, bias_ptr, out_ptr, rows, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr, TILE_ROWS: tl.constexpr, TILE_COLUMNS: tl.constexpr, TILE_DEPTH: tl.constexpr,
):  # fmt: skip
    # Programs go down bands of eight tiles, so that those which run together share their inputs in the L2 cache.
    per_band = 8 * tl.cdiv(COLUMNS, TILE_COLUMNS)
    top, place = tl.program_id(0) // per_band * 8, tl.program_id(0) % per_band
    height = tl.minimum(tl.cdiv(rows, TILE_ROWS) - top, 8)
    row = (top + place % height) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    column, depth = place // height * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS), tl.arange(0, TILE_DEPTH)
    x_at = x_ptr + (row % rows).to(tl.int64)[:, None] * DEPTH + depth[None, :]
    weight_at = weight_ptr + (column % COLUMNS)[None, :] * DEPTH + depth[:, None]
    sums = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.int32)
    for start in range(0, DEPTH, TILE_DEPTH):
        if DEPTH % TILE_DEPTH == 0:
            x, weight = tl.load(x_at), tl.load(weight_at)
        else:
            inside = depth < DEPTH - start
            x, weight = tl.load(x_at, inside[None, :], 0), tl.load(weight_at, inside[:, None], 0)
        sums = tl.dot(x, weight, sums, out_dtype=tl.int32)
        x_at += TILE_DEPTH
        weight_at += TILE_DEPTH
    out = sums.to(tl.float32) * tl.load(x_scale_ptr + row % rows)[:, None]
    out *= tl.load(weight_scale_ptr + column % COLUMNS)[None, :]
    if bias_ptr is not None:
        out += tl.load(bias_ptr + column % COLUMNS).to(tl.float32)[None, :]
    wanted = (row < rows)[:, None] & (column < COLUMNS)[None, :]
    tl.store(out_ptr + row.to(tl.int64)[:, None] * COLUMNS + column[None, :], out, wanted)


def product(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """int8 [rows, depth] by [columns, depth], each with a scale for every row of its own."""
    out, (*tile, warps, stages) = x.new_empty(len(x), len(weight), dtype=dtype), TILE
    _product[(triton.cdiv(len(x), tile[0]) * triton.cdiv(len(weight), tile[1]),)](
        x,
        x_scale,
        weight,
        weight_scale,
        bias,
        out,
        len(x),
        *weight.shape,
        *tile,
        num_warps=warps,
        num_stages=stages,
        enable_fp_fusion=True,
    )
    return out
