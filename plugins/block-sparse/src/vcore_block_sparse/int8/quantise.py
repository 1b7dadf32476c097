"""Kernels that norm, turn and quantise queries, keys and values into the layout of `granules`."""

import ctypes
import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from vcore import hopper
from vcore.attention import QKNorm
from vcore.layers import HeadNorm
from vcore_block_sparse.int8.granules import GRANULE, SAMPLE, TINY, hadamard, run_table, sample_stride

SOURCE = Path(__file__).with_name("rotate_and_round.cu")
_CHUNKS, _VALUE_GRANULES, _TINY = 128, 8, tl.constexpr(TINY)
_MAGIC_BITS = tl.constexpr(0x4B400000)
"""What `to_byte` gives for 0."""


@triton.jit
def to_byte(x):
    """Rounds to the nearest: adding 1.5 * 2^23 leaves the whole number in the low bits."""
    return (x + 12582912.0).to(tl.int32, bitcast=True)


@triton.jit
def run_at(runs_ptr, number, tokens, SIZE: tl.constexpr):
    """A row of a `run_table`."""
    if runs_ptr is None:
        tile, start = 0, number * SIZE
        count = tl.minimum(tokens - start, SIZE)
    else:
        runs_ptr += 3 * number
        tile, start, count = tl.load(runs_ptr), tl.load(runs_ptr + 1), tl.load(runs_ptr + 2)
    return tile, start, count


@triton.jit(do_not_specialize=["tokens"])
def _extremes(v_ptr, out_ptr, batch_stride, stride, tokens, DIM: tl.constexpr):
    """The least and the greatest value of each channel in one chunk of the tokens."""
    head, chunk, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    channel, size = tl.arange(0, DIM), tl.cdiv(tokens, tl.num_programs(1))
    low, high = tl.full((32, DIM), float("inf"), tl.float32), tl.full((32, DIM), -float("inf"), tl.float32)
    for first in range(chunk * size, tl.minimum(chunk * size + size, tokens), 32):
        token = tl.minimum(first + tl.arange(0, 32), tokens - 1).to(tl.int64)[:, None]
        v = tl.load(v_ptr + batch * batch_stride + token * stride + head * DIM + channel[None, :]).to(tl.float32)
        low, high = tl.minimum(low, v), tl.maximum(high, v)
    out_ptr += ((batch * tl.num_programs(0) + head) * tl.num_programs(1) + chunk) * 2 * DIM + channel
    tl.store(out_ptr, tl.min(low, 0))
    tl.store(out_ptr + DIM, tl.max(high, 0))


@triton.jit(do_not_specialize=["sampled"])
def _statistics(
    extremes_ptr, sample_ptr, ranges_ptr, mean_ptr, batch_stride, stride, sampled,
    DIM: tl.constexpr, CHUNKS: tl.constexpr, SAMPLE: tl.constexpr, UNSIGNED: tl.constexpr,
):  # fmt: skip
    """For 16 channels, the values' scale and the value of 0, and the mean key."""
    head, batch = tl.program_id(0), tl.program_id(2).to(tl.int64)
    both, channel = batch * tl.num_programs(0) + head, tl.program_id(1) * 16 + tl.arange(0, 16)
    extremes_ptr += (both * CHUNKS + tl.arange(0, CHUNKS)[:, None]) * 2 * DIM + channel[None, :]
    low, high = tl.min(tl.load(extremes_ptr), 0), tl.max(tl.load(extremes_ptr + DIM), 0)
    tl.store(ranges_ptr + (both * DIM + channel) * 2, tl.maximum((high - low) / 254, _TINY))
    tl.store(ranges_ptr + (both * DIM + channel) * 2 + 1, low if UNSIGNED else (high + low) / 2)
    token = tl.arange(0, SAMPLE).to(tl.int64)[:, None]
    keys = tl.load(sample_ptr + batch * batch_stride + token * stride + head * DIM + channel, token < sampled, 0.0)
    tl.store(mean_ptr + both * DIM + channel, tl.sum(keys.to(tl.float32), 0) / sampled)


@triton.jit(do_not_specialize=["tokens"])
def _rotate_and_round(
    x_ptr, gain_ptr, rope_ptr, mean_ptr, hadamard_ptr, runs_ptr, out_ptr, scales_ptr, sums_ptr, batch_stride, stride,
    tokens, eps, factor, heads, DIM: tl.constexpr,
):  # fmt: skip
    """One granule of all heads: of keys if there is a mean, or else of queries. With a gain, the norm comes first."""
    granule, granules, batch = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    slot, channel = tl.arange(0, 16), tl.arange(0, DIM)[None, :]
    _, start, count = run_at(runs_ptr, granule, tokens, 16)
    filled = tl.minimum(tl.minimum(slot, (count - 1) // 4 * 4 + slot % 4), count - 1)
    token = (start + filled).to(tl.int64)
    x_ptr += batch * batch_stride + token[:, None] * stride + channel
    hadamard = tl.load(hadamard_ptr + tl.arange(0, DIM)[:, None] * DIM + channel)
    if gain_ptr is not None:
        squares = tl.zeros((16, DIM), tl.float32)
        for head in tl.range(heads, loop_unroll_factor=4):
            raw = tl.load(x_ptr + head * DIM).to(tl.float32)
            squares += raw * raw
        rope = tl.load(rope_ptr + token[:, None] * DIM + channel)
        rope *= tl.rsqrt(tl.sum(squares, 1) / (heads * DIM) + eps)[:, None]
        cos, sin = tl.split(tl.reshape(rope, (16, DIM // 2, 2)))

    for head in tl.range(heads, num_stages=3):
        both, x = batch * heads + head, tl.load(x_ptr + head * DIM).to(tl.float32)
        if gain_ptr is not None:
            x *= tl.load(gain_ptr + head * DIM + channel).to(tl.float32)
            even, odd = tl.split(tl.reshape(x, (16, DIM // 2, 2)))
            x = tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (16, DIM))
        if sums_ptr is not None:
            total = tl.sum(tl.where(slot[:, None] < count, x, 0.0), 0)[None, :]
            tl.store(sums_ptr + ((batch * granules + granule) * 3 * heads + head) * DIM + channel, total)
        if mean_ptr is not None:
            x -= tl.load(mean_ptr + both * DIM + channel)
        x = tl.dot(x.to(hadamard.dtype), hadamard, input_precision="ieee")
        largest = tl.max(tl.abs(x), 1)
        if mean_ptr is None:
            scale = largest / 127 + _TINY
            out = to_byte(x * (1 / scale)[:, None]).to(tl.int8)
            tl.store(out_ptr + (both * tokens + token[:, None]) * DIM + channel, out, slot[:, None] < count)
            tl.store(scales_ptr + both * tokens + token, scale * factor, slot < count)
        else:
            scales = tl.maximum(tl.max(tl.reshape(largest, (4, 4)), 1) / 127, _TINY)
            inverse = tl.reshape(tl.broadcast_to((1 / scales)[:, None], (4, 4)), (16,))
            row = (slot % 4 // 2 * 8 + slot // 4 * 2 + slot % 2)[:, None]
            at = row * DIM + ((channel // 16) ^ (row % (DIM // 16))) * 16 + channel % 16
            at = tl.max_contiguous(tl.multiple_of(at, (1, 16)), (1, 16))
            tl.store(out_ptr + (both * granules + granule) * 16 * DIM + at, to_byte(x * inverse[:, None]).to(tl.int8))
            group = tl.arange(0, 4)
            real = (0x01010101 >> (8 * tl.minimum(tl.maximum(4 * group + 4 - count, 0), 3))) * (4 * group < count)
            notes_ptr = scales_ptr + (both * granules + granule) * 8 + 2 * group
            tl.store(notes_ptr, scales)
            tl.store(notes_ptr.to(tl.pointer_type(tl.int32)) + 1, real)


@triton.jit(do_not_specialize=["tokens", "granules"])
def _round_values(
    v_ptr, ranges_ptr, runs_ptr, out_ptr, sums_ptr, lost_ptr, batch_stride, stride, tokens, granules,
    DIM: tl.constexpr, GRANULES: tl.constexpr,
):  # fmt: skip
    """A few granules of one head, and the sum of what rounding took from each channel, in units of its scale."""
    part, head, batch, heads = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64), tl.num_programs(1)
    both, slot, channel = batch * heads + head, tl.arange(0, 16)[:, None], tl.arange(0, DIM)[None, :]
    ranges_ptr += (both * DIM + channel) * 2
    inverse, zero, lost = 1 / tl.load(ranges_ptr), tl.load(ranges_ptr + 1), tl.zeros((16, DIM), tl.float32)
    for granule in range(part * GRANULES, tl.minimum(part * GRANULES + GRANULES, granules)):
        _, start, count = run_at(runs_ptr, granule, tokens, 16)
        real, token = slot < count, (start + slot).to(tl.int64)
        v = tl.load(v_ptr + batch * batch_stride + token * stride + head * DIM + channel, real, 0.0).to(tl.float32)
        if sums_ptr is not None:
            at = ((batch * granules + granule) * 3 * heads + head) * DIM + channel
            tl.store(sums_ptr + at, tl.sum(v, 0)[None, :])
        v = tl.where(real, (v - zero) * inverse, 0.0)
        codes = to_byte(v)
        lost += v - (codes - _MAGIC_BITS).to(tl.float32)
        tl.store(out_ptr + (both * granules + granule) * 16 * DIM + channel * 16 + slot, codes.to(tl.int8))
    tl.store(lost_ptr + (both * tl.num_programs(0) + part) * DIM + channel, tl.sum(lost, 0)[None, :])


@triton.jit(do_not_specialize=["parts", "tokens"])
def _restore_means(lost_ptr, ranges_ptr, parts, tokens, DIM: tl.constexpr):
    """16-bit values lie on a grid, so their rounding errors do not cancel. Spread attention would add them up."""
    both, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * 16 + tl.arange(0, 16)
    lost = tl.zeros((256, 16), tl.float32)
    for first in range(0, parts, 256):
        part = first + tl.arange(0, 256)[:, None]
        lost += tl.load(lost_ptr + (both * parts + part) * DIM + channel[None, :], part < parts, 0.0)
    ranges_ptr += (both * DIM + channel) * 2
    tl.store(ranges_ptr + 1, tl.load(ranges_ptr + 1) + tl.load(ranges_ptr) * tl.sum(lost, 0) / tokens)


@dataclass
class Packed:
    """All begin with [batch, heads]. A query's scale includes the softmax's, for logits in base 2."""

    q: Tensor
    q_scales: Tensor
    k: Tensor
    v: Tensor
    notes: Tensor
    v_ranges: Tensor
    """[batch, heads, head_dim, 2]: each channel's scale, and the value that 0 stands for."""
    sums: Tensor | None
    """If asked for, [batch, granules, 3, heads, head_dim]: each granule's sum of queries, of keys and of values."""


@functools.cache
def _on_hopper(device: torch.device, dtype: torch.dtype) -> hopper.Kernel:
    return hopper.Kernel(SOURCE, device, dtype, 256, 0)


def _rows(x: Tensor) -> Tensor:
    """`x`, copied only if its tokens are not whole and aligned."""
    aligned = x.data_ptr() % 16 == x.stride(0) % 8 == x.stride(1) % 8 == 0
    return x if aligned and x.stride()[2:] == (x.shape[3], 1) else x.new_empty(x.shape).copy_(x)


def pack(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    counts: tuple[tuple[int, ...], tuple[int, ...]],
    norm: QKNorm | None,
    sums: bool,
    on_hopper: bool,
) -> Packed:
    """`counts` has the tiles' sizes for the queries and for the keys. `sums` needs the same for both.

    Values run from 0 to 254 for the Hopper kernel, and otherwise from -127 to 127.
    """
    (q, k, v), (batch, queries, heads, dim), keys = map(_rows, (q, k, v)), q.shape, k.shape[1]
    query_runs, key_runs = (run_table(tiles, GRANULE, q.device) for tiles in counts)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return q.new_empty(batch, heads, *shape, dtype=dtype)

    granules = key_runs[1]
    packed = Packed(
        empty(queries, dim, dtype=torch.int8),
        empty(queries),
        empty(granules, GRANULE, dim, dtype=torch.int8),
        empty(granules, dim, GRANULE, dtype=torch.int8),
        empty(granules, 4, 2),
        empty(dim, 2),
        q.new_empty(batch, granules, 3, heads, dim, dtype=torch.float32) if sums else None,
    )
    q_sums, k_sums, v_sums = [None] * 3 if packed.sums is None else packed.sums.unbind(2)
    extremes, mean, sample = empty(_CHUNKS, 2, dim), empty(dim), k[:, :: sample_stride(keys)]
    if norm:
        sample = norm.k(sample.flatten(2), norm.rope[:: sample_stride(keys)])
    _extremes[heads, _CHUNKS, batch](v, extremes, *v.stride()[:2], keys, dim, enable_fp_fusion=True)
    _statistics[heads, dim // 16, batch](
        extremes, sample, packed.v_ranges, mean, *sample.stride()[:2], sample.shape[1], dim, _CHUNKS, SAMPLE,
        on_hopper, enable_fp_fusion=True,
    )  # fmt: skip
    lost = empty(parts := triton.cdiv(granules, _VALUE_GRANULES), dim)
    _round_values[parts, heads, batch](
        v, packed.v_ranges, key_runs[0], packed.v, v_sums, lost, *v.stride()[:2], keys, granules, dim, _VALUE_GRANULES,
        num_warps=2, enable_fp_fusion=True,
    )  # fmt: skip
    _restore_means[batch * heads, dim // 16](lost, packed.v_ranges, parts, keys, dim, enable_fp_fusion=True)

    def rotate_and_round(x: Tensor, layer: HeadNorm | None, mean: Tensor | None, runs: Any, *out: object) -> None:
        gain, rope = (layer.weight.to(x.dtype), norm.rope.contiguous()) if norm and layer else (None, None)
        eps = layer.eps if layer else 0.0
        numbers = x.shape[1], eps, math.log2(math.e) / dim**1.5, heads
        if on_hopper:
            strides = ctypes.c_int64(x.stride(0) // 8), x.stride(1) // 8
            _on_hopper(x.device, x.dtype)((runs[1], batch, 1), x, gain, rope, mean, runs[0], *out, *strides, *numbers)
        else:
            _rotate_and_round[runs[1], batch](
                x, gain, rope, mean, hadamard(dim, x.device, x.dtype), runs[0], *out, *x.stride()[:2], *numbers, dim,
                enable_fp_fusion=True,
            )  # fmt: skip

    rotate_and_round(q, norm.q if norm else None, None, query_runs, packed.q, packed.q_scales, q_sums)
    rotate_and_round(k, norm.k if norm else None, mean, key_runs, packed.k, packed.notes, k_sums)
    return packed
