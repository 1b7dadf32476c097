"""Triton kernels that pool tiles and choose among them."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["tokens", "mean"])
def _pool(x_ptr, starts_ptr, out_ptr, stride, width, tokens, mean, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    tile, batch = tl.program_id(1), tl.program_id(2).to(tl.int64)
    start, end = tl.load(starts_ptr + tile), tl.load(starts_ptr + tile + 1)
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(start, end, ROWS):
        token = first + tl.arange(0, ROWS)[:, None]
        inside = (token < end) & (column < width)[None, :]
        sums += tl.load(x_ptr + (batch * tokens + token) * stride + column[None, :], inside, 0.0).to(tl.float32)
    total = tl.sum(sums, 0) / tl.where(mean != 0, end - start, 1)
    tl.store(out_ptr + (batch * tl.num_programs(1) + tile) * width + column, total, column < width)


def pool(x: Tensor, starts: Tensor, mean: bool, out: Tensor) -> None:
    batch, tokens, heads, dim = x.shape
    grid = triton.cdiv(heads * dim, 256), len(starts) - 1, batch
    _pool[grid](
        x, starts, out, x.stride(1), heads * dim, tokens, int(mean), ROWS=16, COLUMNS=256, num_warps=2,
        enable_fp_fusion=True,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tiles", "count"])
def _top(scores_ptr, mask_ptr, tiles, count, TILES: tl.constexpr):
    tile = tl.arange(0, TILES)
    at = tl.program_id(0).to(tl.int64) * tiles + tile
    bits = tl.load(scores_ptr + at, tile < tiles, 0.0).to(tl.int32, bitcast=True)
    # Whole numbers in the order of the scores, with both zeros alike and the filler below them all.
    lowest = tl.full((), -(2**31), tl.int32)
    key = tl.where(tile < tiles, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits), lowest)

    # Find the highest threshold that `count` keys reach, from its top bit down, stopping if exactly that many do.
    reached = tl.sum((key >= 0).to(tl.int32))
    threshold = tl.where(reached >= count, 0, lowest)
    bit = tl.full((), 2**30, tl.int32)
    while (bit > 0) & (reached != count):
        reached = tl.sum((key >= threshold + bit).to(tl.int32))
        threshold += tl.where(reached >= count, bit, 0)
        bit >>= 1
    chosen = key >= threshold
    if reached != count:
        tied = (key == threshold).to(tl.int32)
        chosen = (key > threshold) | (
            (tied != 0) & (tl.cumsum(tied, 0) <= count - tl.sum((key > threshold).to(tl.int32)))
        )
    tl.store(mask_ptr + at, chosen.to(tl.uint8), tile < tiles)


def top(scores: Tensor, count: int) -> Tensor:
    mask, tiles = torch.empty_like(scores, dtype=torch.uint8), scores.shape[-1]
    padded = max(triton.next_power_of_2(tiles), 128)
    _top[(scores.numel() // tiles,)](
        scores, mask, tiles, count, padded, num_warps=max(padded // 2048, 1),
        enable_fp_fusion=True,
    )  # fmt: skip
    return mask.view(torch.bool)
