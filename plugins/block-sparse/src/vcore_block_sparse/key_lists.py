"""Turns each row of a tile mask into the list of tokens that the attention kernels walk.

A list is int32: the number of whole blocks; the number of left-over tokens; the start of each whole block; and from a
fixed offset, the start of each granule of left-overs. The kernels gather the left-overs of all short tiles into full
blocks, so a short tile costs only its own tokens.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _append(list_ptr, length, start, count, step):
    """For each tile, append `count` numbers from `start` on. Returns the list's new length."""
    place = length + tl.cumsum(count, 0) - count
    for index in range(tl.max(count)):
        tl.store(list_ptr + place + index, start + index * step, index < count)
    return length + tl.sum(count)


@triton.jit(do_not_specialize=["tiles", "width", "rest_at", "block_shift", "shift"])
def _key_lists(mask_ptr, starts_ptr, lists_ptr, tiles, width, rest_at, block_shift, shift, CHUNK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    list_ptr = lists_ptr + row * width
    whole, granules, left_over = 0, 0, 0
    for first in range(0, tiles, CHUNK):
        tile = first + tl.arange(0, CHUNK)
        seen = tl.load(mask_ptr + row * tiles + tile, tile < tiles, 0) != 0
        start = tl.load(starts_ptr + tile, tile < tiles, 0)
        count = tl.where(seen, tl.load(starts_ptr + tile + 1, tile < tiles, 0) - start, 0)
        covered = count >> block_shift << block_shift
        whole = _append(list_ptr + 2, whole, start, count >> block_shift, 1 << block_shift)
        begun = (count - covered + (1 << shift) - 1) >> shift
        granules = _append(list_ptr + rest_at, granules, start + covered, begun, 1 << shift)
        left_over += tl.sum(count - covered)
    tl.store(list_ptr, whole)
    tl.store(list_ptr + 1, left_over)


def key_lists(mask: Tensor, starts: Tensor, sizes: Sequence[int]) -> tuple[Tensor, tuple[int, ...]]:
    """The lists, and what a kernel needs to find and read one.

    That is: the rows from one batch item and from one head to the next, a row's width, the offset of its left-overs
    and the log2 of a granule.
    """
    (batch, heads, tiles, _), (block, _, shift, whole, granules) = mask.shape, sizes
    width, mask = 2 + whole + granules, mask.contiguous().view(torch.uint8)
    lists = torch.empty(batch * heads * tiles, width, dtype=torch.int32, device=mask.device)
    _key_lists[(len(lists),)](
        mask, starts, lists, tiles, width, 2 + whole, block.bit_length() - 1, shift, CHUNK=128, num_warps=1,
        enable_fp_fusion=True,
    )  # fmt: skip
    return lists, (heads * tiles * (batch > 1), tiles * (heads > 1), width, 2 + whole, shift)
