"""The kernels behind `AlongTime`. A query has only a few keys, so a program takes one token with all its heads."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["frames", "places"])
def _norm(
    x_ptr, turns_ptr, out_ptr, x_batch, x_frame, x_place, frames, places, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, TURNED: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    place, frame, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    at, inside = head * DIM + channel, (head < HEADS) & (channel < DIM)
    x = tl.load(x_ptr + batch * x_batch + frame * x_frame + place * x_place + at, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
    turns = tl.load(turns_ptr + frame * TURNED + channel + 0 * head, inside & (channel < TURNED), 0.0)
    cos, sin = tl.split(tl.reshape(turns, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
    even, odd = tl.split(tl.reshape(x, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
    turned = tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (BLOCK_HEADS, BLOCK_DIM))
    token = (batch * frames + frame) * places + place
    tl.store(out_ptr + token * HEADS * DIM + at, tl.where(channel < TURNED, turned, x), inside)


@triton.jit(do_not_specialize=["frames", "places", "keys"])
def _attend(
    q_ptr, k_ptr, v_ptr, out_ptr, q_batch, q_frame, q_place, k_batch, k_frame, k_place, v_batch, v_frame, v_place,
    frames, places, keys, scale, HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    place, frame, batch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    at, inside = head * DIM + channel, (head < HEADS) & (channel < DIM)
    q = tl.load(q_ptr + batch * q_batch + frame * q_frame + place * q_place + at, inside, 0.0).to(tl.float32) * scale
    k_at, v_at = k_ptr + batch * k_batch + place * k_place + at, v_ptr + batch * v_batch + place * v_place + at
    highest, total = tl.full((BLOCK_HEADS,), float("-inf"), tl.float32), tl.zeros((BLOCK_HEADS,), tl.float32)
    read = tl.zeros((BLOCK_HEADS, BLOCK_DIM), tl.float32)
    for _ in range(keys):
        score = tl.sum(q * tl.load(k_at, inside, 0.0).to(tl.float32), 1)
        higher = tl.maximum(highest, score)
        kept, weight = tl.exp(highest - higher), tl.exp(score - higher)
        read = read * kept[:, None] + weight[:, None] * tl.load(v_at, inside, 0.0).to(tl.float32)
        highest, total = higher, total * kept + weight
        k_at += k_frame
        v_at += v_frame
    token = (batch * frames + frame) * places + place
    tl.store(out_ptr + token * HEADS * DIM + at, read / total[:, None], inside)


def _strides(x: Tensor) -> list[int]:
    """Of the batch, the frames and the places. A token's heads must lie together."""
    assert x[0, 0, 0].is_contiguous()
    return [x.stride(dim) if x.shape[dim] > 1 else 0 for dim in range(3)]


def norm(x: Tensor, turns: Tensor, eps: float) -> Tensor:
    (batch, frames, places, heads, dim), out = x.shape, torch.empty_like(x, memory_format=torch.contiguous_format)
    _norm[places, frames, batch](
        x, turns.contiguous(), out, *_strides(x), frames, places, eps, heads, dim, 2 * turns.shape[1],
        triton.next_power_of_2(heads), triton.next_power_of_2(dim), num_warps=2, enable_fp_fusion=True,
    )  # fmt: skip
    return out


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    (batch, frames, places, heads, dim), out = q.shape, torch.empty_like(q, memory_format=torch.contiguous_format)
    _attend[places, frames, batch](
        q, k, v, out, *_strides(q), *_strides(k), *_strides(v), frames, places, k.shape[1], dim**-0.5, heads, dim,
        triton.next_power_of_2(heads), triton.next_power_of_2(dim), num_warps=2, enable_fp_fusion=True,
    )  # fmt: skip
    return out
