"""Quantises queries, keys and values into the layout of `granules`. The first two have their kernels in `rotate`."""

import dataclasses
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from vcore.attention import QKNorm
from vcore_block_sparse.int8.granules import GRANULE, SAMPLE, TINY, Runs, sample_stride
from vcore_block_sparse.int8.rotate import rotate_and_round, rotation, takes
from vcore_block_sparse.int8.triton_granules import run_at, to_byte

_CHUNKS, _VALUE_GRANULES, _TINY = 128, 8, tl.constexpr(TINY)
_MAGIC_BITS = tl.constexpr(0x4B400000)
"""What `to_byte` gives for 0."""


@triton.jit(do_not_specialize=["tokens"])
def _extremes(v_ptr, out_ptr, batch_stride, stride, tokens, DIM: tl.constexpr, HEAD: tl.constexpr):
    """The least and the greatest value of each channel in one chunk of the tokens."""
    head, chunk, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    channel, size = tl.arange(0, DIM), tl.cdiv(tokens, tl.num_programs(1))
    low, high = tl.full((32, DIM), float("inf"), tl.float32), tl.full((32, DIM), -float("inf"), tl.float32)
    for first in range(chunk * size, tl.minimum(chunk * size + size, tokens), 32):
        token = tl.minimum(first + tl.arange(0, 32), tokens - 1).to(tl.int64)[:, None]
        v = tl.load(v_ptr + batch * batch_stride + token * stride + head * HEAD + channel[None, :]).to(tl.float32)
        low, high = tl.minimum(low, v), tl.maximum(high, v)
    out_ptr += ((batch * tl.num_programs(0) + head) * tl.num_programs(1) + chunk) * 2 * DIM + channel
    tl.store(out_ptr, tl.min(low, 0))
    tl.store(out_ptr + DIM, tl.max(high, 0))


@triton.jit(do_not_specialize=["sampled"])
def _statistics(
    extremes_ptr, sample_ptr, ranges_ptr, mean_ptr, batch_stride, stride, sampled,
    DIM: tl.constexpr, HEAD: tl.constexpr, CHUNKS: tl.constexpr, SAMPLE: tl.constexpr, UNSIGNED: tl.constexpr,
):  # fmt: skip
    """For 16 channels, the values' scale and the value of 0, and the mean key."""
    head, batch = tl.program_id(0), tl.program_id(2).to(tl.int64)
    both, channel = batch * tl.num_programs(0) + head, tl.program_id(1) * 16 + tl.arange(0, 16)
    extremes_ptr += (both * CHUNKS + tl.arange(0, CHUNKS)[:, None]) * 2 * DIM + channel[None, :]
    low, high = tl.min(tl.load(extremes_ptr), 0), tl.max(tl.load(extremes_ptr + DIM), 0)
    tl.store(ranges_ptr + (both * DIM + channel) * 2, tl.maximum((high - low) / 254, _TINY))
    tl.store(ranges_ptr + (both * DIM + channel) * 2 + 1, low if UNSIGNED else (high + low) / 2)
    token = tl.arange(0, SAMPLE).to(tl.int64)[:, None]
    keys = tl.load(sample_ptr + batch * batch_stride + token * stride + head * HEAD + channel, token < sampled, 0.0)
    tl.store(mean_ptr + both * DIM + channel, tl.sum(keys.to(tl.float32), 0) / sampled)


@triton.jit(do_not_specialize=["tokens", "granules"])
def _round_values(
    v_ptr, ranges_ptr, runs_ptr, out_ptr, sums_ptr, lost_ptr, batch_stride, stride, tokens, granules,
    DIM: tl.constexpr, HEAD: tl.constexpr, GRANULES: tl.constexpr,
):  # fmt: skip
    """A few granules of one head, and the sum of what rounding took from each channel, in units of its scale."""
    part, head, batch, heads = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64), tl.num_programs(1)
    both, slot, channel = batch * heads + head, tl.arange(0, 16)[:, None], tl.arange(0, DIM)[None, :]
    ranges_ptr += (both * DIM + channel) * 2
    inverse, zero, lost = 1 / tl.load(ranges_ptr), tl.load(ranges_ptr + 1), tl.zeros((16, DIM), tl.float32)
    for granule in range(part * GRANULES, tl.minimum(part * GRANULES + GRANULES, granules)):
        _, start, count = run_at(runs_ptr, granule, tokens, 16)
        real, token = slot < count, (start + slot).to(tl.int64)
        v = tl.load(v_ptr + batch * batch_stride + token * stride + head * HEAD + channel, real, 0.0).to(tl.float32)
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
    k_mean: Tensor
    """[batch, heads, head_dim]: what was taken from each key, before the rotation."""
    sums: Tensor | None
    """If asked for, [batch, granules, 3, heads, head_dim]: each granule's sum of queries, of keys and of values."""

    def by_frame(self, frames: int, on_hopper: bool) -> list[Tensor]:
        """The keys, values, notes, ranges and rotated mean key, each [batch, heads, frames, ...], for a cache."""
        # cuBLAS takes ten times as long over so small a product.
        matrix = rotation(self.q.shape[-1], self.q.device, on_hopper)
        shared = self.v_ranges, (self.k_mean[:, :, None] * matrix).sum(-1)
        own = [x.unflatten(2, (frames, -1)) for x in (self.k, self.v, self.notes)]
        return own + [x.unsqueeze(2).expand(-1, -1, frames, *x.shape[2:]) for x in shared]


def _rows(x: Tensor) -> Tensor:
    """`x`, copied only if its heads are not whole and aligned."""
    aligned = x.data_ptr() % 16 == 0 and all(stride % 8 == 0 for stride in x.stride()[:3])
    return x if aligned and x.stride(3) == 1 and x.stride(2) <= x.stride(1) else x.new_empty(x.shape).copy_(x)


def pack(
    q: Tensor, k: Tensor, v: Tensor, query_runs: Runs, key_runs: Runs, norm: QKNorm | None, sums: bool, on_hopper: bool
) -> Packed:
    """The runs are granules. `sums` needs the same for both.

    Values run from 0 to 254 for the Hopper kernel, and otherwise from -127 to 127.
    """
    if norm and not takes(norm):
        (q, k), norm = norm(q, k), None
    (q, k, v), (batch, queries, heads, dim), keys = map(_rows, (q, k, v)), q.shape, k.shape[1]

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
        empty(dim),
        q.new_empty(batch, granules, 3, heads, dim, dtype=torch.float32) if sums else None,
    )
    q_sums, k_sums, v_sums = [None] * 3 if packed.sums is None else packed.sums.unbind(2)
    extremes, sample = empty(_CHUNKS, 2, dim), k[:, :: sample_stride(keys)]
    if norm:
        sample = dataclasses.replace(norm, rope=norm.rope[:: sample_stride(keys)]).keys(sample)
    _extremes[heads, _CHUNKS, batch](v, extremes, *v.stride()[:2], keys, dim, v.stride(2), enable_fp_fusion=True)
    _statistics[heads, dim // 16, batch](
        extremes, sample, packed.v_ranges, packed.k_mean, *sample.stride()[:2], sample.shape[1], dim, sample.stride(2),
        _CHUNKS, SAMPLE, on_hopper, enable_fp_fusion=True,
    )  # fmt: skip
    lost = empty(parts := triton.cdiv(granules, _VALUE_GRANULES), dim)
    _round_values[parts, heads, batch](
        v, packed.v_ranges, key_runs[0], packed.v, v_sums, lost, *v.stride()[:2], keys, granules, dim, v.stride(2),
        _VALUE_GRANULES, num_warps=2, enable_fp_fusion=True,
    )  # fmt: skip
    _restore_means[batch * heads, dim // 16](lost, packed.v_ranges, parts, keys, dim, enable_fp_fusion=True)
    rotate_and_round(q, norm, None, query_runs, (packed.q, packed.q_scales, q_sums), on_hopper)
    rotate_and_round(k, norm, packed.k_mean, key_runs, (packed.k, packed.notes, k_sums), on_hopper)
    return packed
