"""8-bit attention in Triton, for cards from Ampere on.

Triton multiplies only signed bytes, so here the softmax weights have 127 levels, and a scale for each 64 keys.
"""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence

import triton
import triton.language as tl
from torch import Tensor

from vcore_block_sparse.int8.granules import GRANULE, granule_starts, run_table
from vcore_block_sparse.int8.parts import in_parts
from vcore_block_sparse.int8.quantise import Packed
from vcore_block_sparse.int8.triton_granules import run_at, to_byte
from vcore_block_sparse.key_lists import key_lists

_WHOLE, _LOG2_127 = 4, tl.constexpr(math.log2(127))
_ROWS, _STEP = 64, 4


@triton.jit
def _granules(list_ptr, place, length, whole, rest_at):
    """The granules at places in a list of `key_lists`, whose blocks are 4 granules. Later places repeat the last."""
    place = tl.minimum(place, length - 1)
    if list_ptr is not None:
        listed = tl.load(list_ptr + tl.where(place < whole, 2 + place // 4, rest_at + place - whole))
        place = listed + tl.where(place < whole, place % 4, 0)
    return place


@triton.jit
def _step(
    q, q_scale, k_ptr, v_ptr, notes_ptr, list_ptr, first, length, whole, rest_at, left, right, peak, unit, total,
    DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr, FULL: tl.constexpr,
):  # fmt: skip
    """`STEP` granules from the place `first` on. If `FULL`, they follow each other and have no empty slots."""
    slot, group, channel = tl.arange(0, 16 * STEP), tl.arange(0, 4 * STEP), tl.arange(0, DIM)
    row, granule, noted = slot % 16, first + slot // 16, first + group // 4
    if not FULL:
        granule = _granules(list_ptr, granule, length, whole, rest_at)
        noted = _granules(list_ptr, noted, length, whole, rest_at)
    k_at = row[:, None] * DIM + ((channel // 16)[None, :] ^ (row % (DIM // 16))[:, None]) * 16 + channel[None, :] % 16
    k_at = tl.max_contiguous(tl.multiple_of(granule[:, None] * 16 * DIM + k_at, (1, 16)), (1, 16))
    products = tl.reshape(tl.dot(q, tl.load(k_ptr + k_at).T).to(tl.float32), (ROWS, STEP, 2, 4, 2))
    k_scale, real = tl.split(tl.load((notes_ptr + noted * 8 + group % 4 * 2)[:, None] + tl.arange(0, 2)[None, :]))
    top = tl.max(tl.reshape(tl.max(tl.max(products, 4), 2), (ROWS, 4 * STEP)) * k_scale[None, :], 1) * q_scale
    # The margin covers rounding, since a level of 128 would be negative. The floor keeps the sums finite.
    peak = tl.maximum(peak, top)
    top = tl.maximum(top + 4e-7 * tl.abs(top), peak - 40)
    # From the keys' rows to [ROWS, group, slot], which moves nothing between threads.
    products = tl.reshape(tl.permute(products, (0, 1, 3, 2, 4)), (ROWS, 4 * STEP, 4))
    logits = products * (q_scale[:, None] * k_scale[None, :])[:, :, None] - (top - _LOG2_127)[:, None, None]
    levels = to_byte(tl.exp2(logits))
    if not FULL:
        real = tl.where(first + group // 4 < length, real.to(tl.int32, bitcast=True) * 255, 0)
        levels &= ((real[:, None] >> (8 * tl.arange(0, 4)[None, :])) & 255)[None, :, :]
    levels = tl.reshape(levels, (ROWS, 16 * STEP))
    # The sums are kept in units of this step's levels, so that its products are added as they are.
    decay = tl.exp2(unit - top)
    total = total * decay + (tl.sum(levels, 1) & 0xFFFF).to(tl.float32)
    v_at = tl.arange(0, DIM // 2)[None, :] * 16 + row[:, None]
    v_at = tl.max_contiguous(tl.multiple_of(granule[:, None] * 16 * DIM + v_at, (16, 1)), (16, 1))
    levels = levels.to(tl.int8)
    left = left * decay[:, None] + tl.dot(levels, tl.load(v_ptr + v_at)).to(tl.float32)
    right = right * decay[:, None] + tl.dot(levels, tl.load(v_ptr + 8 * DIM + v_at)).to(tl.float32)
    return left, right, peak, top, total


@triton.jit(do_not_specialize=["queries", "granules", "tiles", "batch_rows", "head_rows", "width", "rest_at"])
def _attend(
    q_ptr, q_scales_ptr, k_ptr, v_ptr, notes_ptr, ranges_ptr, coarse_ptr, gate_ptr, out_ptr, runs_ptr, list_ptr,
    queries, granules, tiles, batch_rows, head_rows, width, rest_at,
    DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    head, heads, batch = tl.program_id(1), tl.num_programs(1), tl.program_id(2).to(tl.int64)
    both, channel = batch * heads + head, tl.arange(0, DIM)
    tile, start, count = run_at(runs_ptr, tl.program_id(0), queries, ROWS)
    mine = tl.arange(0, ROWS) < count
    query = start + tl.where(mine, tl.arange(0, ROWS), 0)
    q = tl.load(q_ptr + (both * queries + query[:, None]) * DIM + channel[None, :])
    q_scale = tl.load(q_scales_ptr + both * queries + query)
    whole, length = 0, granules
    if list_ptr is not None:
        list_ptr += (batch * batch_rows + head * head_rows + tile) * width
        whole = 4 * tl.load(list_ptr)
        length = whole + tl.load(list_ptr + 1)

    k_ptr += both * granules * 16 * DIM
    v_ptr += both * granules * 16 * DIM
    notes_ptr += both * granules * 8
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    unit = peak
    # In two halves of the channels: before Hopper, Triton would split a wide product's columns among the warps.
    left, right = tl.zeros((ROWS, DIM // 2), tl.float32), tl.zeros((ROWS, DIM // 2), tl.float32)
    rest = 0
    if list_ptr is None and runs_ptr is None:
        rest = (length - 1) // STEP * STEP
        for first in range(0, rest, STEP):
            left, right, peak, unit, total = _step(
                q, q_scale, k_ptr, v_ptr, notes_ptr, None, first, length, whole, rest_at, left, right, peak, unit,
                total, DIM, ROWS, STEP, True,
            )  # fmt: skip
    for first in tl.range(rest, length, STEP, num_stages=1 if runs_ptr is None else None):
        left, right, peak, unit, total = _step(
            q, q_scale, k_ptr, v_ptr, notes_ptr, list_ptr, first, length, whole, rest_at, left, right, peak, unit,
            total, DIM, ROWS, STEP, False,
        )  # fmt: skip

    for half in tl.static_range(2):
        column = half * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
        range_ptr = ranges_ptr + (both * DIM + column) * 2
        scale, centre = tl.load(range_ptr), tl.load(range_ptr + 1)
        out = (right if half else left) * (1 / tl.maximum(total, 1.0))[:, None] * scale
        out += tl.where(total[:, None] == 0, 0.0, centre)
        at = ((batch * queries + query[:, None]) * heads + head) * DIM + column
        if coarse_ptr is not None:
            coarse = tl.load(coarse_ptr + ((batch * tiles + tile) * heads + head) * DIM + column).to(tl.float32)
            out += coarse if gate_ptr is None else coarse * tl.load(gate_ptr + at).to(tl.float32)
        tl.store(out_ptr + at, out, mine[:, None])


@triton.jit(
    do_not_specialize=["queries", "granules", "slots", "part_slots", "parts", "all_parts"],
    do_not_specialize_on_alignment=["logs_ptr"],
)
def _attend_to_cache(
    q_ptr, q_scales_ptr, k_ptr, v_ptr, notes_ptr, ranges_ptr, means_ptr, out_ptr, logs_ptr, queries, granules, slots,
    part_slots, parts, all_parts, DIM: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """One part, which is `part_slots` frames of `granules` that share their ranges and mean key."""
    head, heads = tl.program_id(1), tl.num_programs(1)
    batch, part = tl.program_id(2).to(tl.int64) // parts, tl.program_id(2) % parts
    both, channel = batch * heads + head, tl.arange(0, DIM)
    query = tl.minimum(tl.program_id(0) * ROWS + tl.arange(0, ROWS), queries - 1)
    slot = both * slots + part * part_slots
    q = tl.load(q_ptr + (both * queries + query[:, None]) * DIM + channel[None, :])
    q_scale = tl.load(q_scales_ptr + both * queries + query)
    peak, total = tl.full((ROWS,), -float("inf"), tl.float32), tl.zeros((ROWS,), tl.float32)
    unit, rest = peak, (granules - 1) // STEP * STEP
    left, right = tl.zeros((ROWS, DIM // 2), tl.float32), tl.zeros((ROWS, DIM // 2), tl.float32)
    for frame in range(part_slots):
        at = (slot + frame) * granules
        keys, values, notes = k_ptr + at * 16 * DIM, v_ptr + at * 16 * DIM, notes_ptr + at * 8
        for first in range(0, rest, STEP):
            left, right, peak, unit, total = _step(
                q, q_scale, keys, values, notes, None, first, granules, 0, 0, left, right, peak, unit, total, DIM, ROWS,
                STEP, True,
            )  # fmt: skip
        left, right, peak, unit, total = _step(
            q, q_scale, keys, values, notes, None, rest, granules, 0, 0, left, right, peak, unit, total, DIM, ROWS,
            STEP, False,
        )  # fmt: skip

    row = ((batch * all_parts + part) * queries + query) * heads + head
    if logs_ptr is not None:
        of_mean = tl.sum(q.to(tl.float32) * tl.load(means_ptr + slot * DIM + channel)[None, :], 1) * q_scale
        tl.store(logs_ptr + row, unit + tl.log2(total) + of_mean)
    for half in tl.static_range(2):
        column = half * (DIM // 2) + tl.arange(0, DIM // 2)[None, :]
        range_ptr = ranges_ptr + (slot * DIM + column) * 2
        out = (right if half else left) * (1 / total)[:, None] * tl.load(range_ptr) + tl.load(range_ptr + 1)
        tl.store(out_ptr + row[:, None] * DIM + column, out)


@functools.lru_cache(maxsize=64)
def _list_sizes(counts: tuple[int, ...]) -> tuple[int, int, int, int, int]:
    """As `Tiling.sizes`, with granules for tokens."""
    granules = [-(-count // GRANULE) for count in counts]
    return _WHOLE, max(granules), 0, sum(n // _WHOLE for n in granules), sum(n % _WHOLE for n in granules)


def attend(
    packed: Packed,
    counts: tuple[tuple[int, ...], tuple[int, ...]],
    mask: Tensor | None,
    coarse: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    (batch, queries, heads, dim), lists, numbers = out.shape, None, [0, 0, 0, 0]
    if mask is not None:
        lists, (*numbers, _) = key_lists(mask, granule_starts(counts[1], out.device), _list_sizes(counts[1]))
    # Dense programs share each load among more queries. Tiles may have only 64.
    rows = _ROWS if len(counts[0]) > 1 else 2 * _ROWS
    jobs, count = run_table(counts[0], rows, out.device)
    _attend[count, heads, batch](
        packed.q, packed.q_scales, packed.k, packed.v, packed.notes, packed.v_ranges, coarse, gate, out, jobs, lists,
        queries, packed.k.shape[2], len(counts[1]), *numbers, dim, rows, _STEP, num_warps=rows // 16, num_stages=3,
        enable_fp_fusion=True,
    )  # fmt: skip


def _alike(seen: Sequence[range]) -> Iterator[list[tuple[int, range]]]:
    """Numbered ranges, in groups that one launch can take: of one length, and each straight after the last."""
    groups = itertools.groupby(enumerate(seen), lambda x: (len(x[1]), x[1].start - x[0] * len(x[1])))
    return (list(group) for _, group in groups)


def attend_to_cache(packed: Packed, cache: Sequence[Tensor], seen: Sequence[range], out: Tensor) -> None:
    """`cache` holds what `Packed.by_frame` gives."""
    (batch, queries, heads, dim), (slots, granules), rows = out.shape, cache[0].shape[2:4], 2 * _ROWS
    with in_parts(out, len(seen)) as (partial, logs):
        for group in _alike(seen):
            number, first = group[0]
            _attend_to_cache[triton.cdiv(queries, rows), heads, batch * len(group)](
                packed.q, packed.q_scales, *(x[:, :, first.start] for x in cache), partial[:, number],
                None if logs is None else logs[:, number], queries, granules, slots, len(first), len(group), len(seen),
                dim, rows, _STEP, num_warps=rows // 16, num_stages=3, enable_fp_fusion=True,
            )  # fmt: skip
