"""The kernels behind `vcore.layers`.

Sizes and switches are run-time arguments, so a model compiles each kernel once whatever the request.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["tokens", "has_update", "has_gate", "has_norm", "has_rows"])
def _add_norm(
    x_ptr, update_ptr, gate_ptr, scale_ptr, shift_ptr, rows_ptr, sum_ptr, out_ptr,
    gate_batch, gate_row, scale_batch, scale_row, shift_batch, shift_row,
    tokens, eps, has_update, has_gate, has_norm, has_rows, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    CENTRED: tl.constexpr,
):  # fmt: skip
    token, batch = tl.program_id(0), tl.program_id(1)
    column = tl.arange(0, BLOCK)
    inside = column < WIDTH
    at = (batch.to(tl.int64) * tokens + token) * WIDTH + column
    row = tl.load(rows_ptr + token, has_rows != 0, 0)
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if has_update:
        update = tl.load(update_ptr + at, inside, 0.0).to(tl.float32)
        if has_gate:
            update *= tl.load(gate_ptr + batch * gate_batch + row * gate_row + column, inside, 0.0)
        x += update
        tl.store(sum_ptr + at, x, inside)
    if has_norm:
        centred = tl.where(inside, x - tl.sum(x) / WIDTH, 0.0) if CENTRED else x
        normed = centred * tl.rsqrt(tl.sum(centred * centred) / WIDTH + eps)
        scale = tl.load(scale_ptr + batch * scale_batch + row * scale_row + column, inside)
        shift = tl.load(shift_ptr + batch * shift_batch + row * shift_row + column, inside)
        tl.store(out_ptr + at, normed * scale + shift, inside)


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


def add_norm(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor | None,
    shift: Tensor | None,
    rows: Tensor | None,
    dtype: torch.dtype,
    eps: float,
    centred: bool = True,
) -> tuple[Tensor, Tensor]:
    x = x.contiguous()
    batch, tokens, width = x.shape
    total = x if update is None else torch.empty_like(x)
    out = x.new_empty(1 if scale is None else x.shape, dtype=dtype)
    # An absent tensor is never touched, but needs a pointer of the right type to share the compiled kernel.
    absent = x.new_empty((1, 1, 1), dtype=torch.float32)
    tables = [absent if table is None else table for table in (gate, scale, shift)]
    strides = [table.stride(dim) if table.shape[dim] > 1 else 0 for table in tables for dim in (0, 1)]
    block = triton.next_power_of_2(width)
    _add_norm[tokens, batch](
        x, out if update is None else update.contiguous(), *tables, absent.view(torch.int32) if rows is None else rows,
        total, out, *strides, tokens, eps,
        *(int(given is not None) for given in (update, gate, scale, rows)), width, block, centred,
        num_warps=_warps(block), enable_fp_fusion=True,
    )  # fmt: skip
    return total, total if scale is None else out


@triton.jit(do_not_specialize=["tokens", "has_rope"])
def _head_norm(
    x_ptr, weight_ptr, rope_ptr, out_ptr, x_token, tokens, eps, has_rope,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * tokens + token
    head, channel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_DIM)[None, :]
    column, inside = head * DIM + channel, (head < HEADS) & (channel < DIM)
    x = tl.load(x_ptr + row * x_token + column, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / (HEADS * DIM) + eps) * weight
    if has_rope:
        rope = tl.load(rope_ptr + token * DIM + channel + 0 * head, inside, 0.0)
        cos, sin = tl.split(tl.reshape(rope, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
        even, odd = tl.split(tl.reshape(x, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
        x = tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (BLOCK_HEADS, BLOCK_DIM))
    tl.store(out_ptr + row * (HEADS * DIM) + column, x, inside)


def head_norm(x: Tensor, weight: Tensor, rope: Tensor | None, heads: int, eps: float) -> Tensor:
    batch, tokens, width = x.shape
    rows, dim = x.flatten(0, 1), width // heads
    out = x.new_empty(batch, tokens, heads, dim)
    blocks = triton.next_power_of_2(heads), triton.next_power_of_2(dim)
    _head_norm[tokens, batch](
        rows, weight, x.new_empty(1, dtype=torch.float32) if rope is None else rope.contiguous(), out,
        rows.stride(0), tokens, eps, int(rope is not None), heads, dim, *blocks, num_warps=_warps(math.prod(blocks)),
        enable_fp_fusion=True,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["queries", "keys"])
def _cross_attention(
    q_ptr, k_ptr, v_ptr, out_ptr, queries, keys, scale, last_bias,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_DIM: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    head, batch = tl.program_id(0) % HEADS, tl.program_id(1).to(tl.int64)
    query = tl.program_id(0) // HEADS * BLOCK_Q + tl.arange(0, BLOCK_Q)[:, None]
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    q_at = ((batch * queries + query) * HEADS + head) * DIM + channel
    q_inside = (query < queries) & (channel < DIM)
    q = tl.load(q_ptr + q_at, q_inside, 0.0)
    peak = tl.full((BLOCK_Q,), -float("inf"), tl.float32)
    total = tl.zeros((BLOCK_Q,), tl.float32)
    out = tl.zeros((BLOCK_Q, BLOCK_DIM), tl.float32)
    for start in range(0, keys, BLOCK_K):
        key = start + tl.arange(0, BLOCK_K)
        k_at = ((batch * keys + key[:, None]) * HEADS + head) * DIM + channel
        k_inside = (key[:, None] < keys) & (channel < DIM)
        bias = tl.where(key < keys - 1, 0.0, tl.where(key < keys, last_bias, -float("inf")))
        logits = tl.dot(q, tl.load(k_ptr + k_at, k_inside, 0.0).T, input_precision="ieee") * scale + bias[None, :]
        new_peak = tl.maximum(peak, tl.max(logits, 1))
        weights, decay = tl.exp2(logits - new_peak[:, None]), tl.exp2(peak - new_peak)
        total, peak = total * decay + tl.sum(weights, 1), new_peak
        v = tl.load(v_ptr + k_at, k_inside, 0.0)
        out = tl.dot(weights.to(v.dtype), v, out * decay[:, None], input_precision="ieee")
    tl.store(out_ptr + q_at, out / total[:, None], q_inside)


def cross_attention(q: Tensor, k: Tensor, v: Tensor, repeats: int) -> Tensor:
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    batch, queries, heads, dim = q.shape
    out = torch.empty_like(q)
    block_q, block_k = 64, 32
    _cross_attention[triton.cdiv(queries, block_q) * heads, batch](
        q, k, v, out, queries, k.shape[1], math.log2(math.e) / math.sqrt(dim), math.log2(repeats),
        heads, dim, max(triton.next_power_of_2(dim), 16), block_q, block_k, num_warps=4, num_stages=2,
        enable_fp_fusion=True,
    )  # fmt: skip
    return out


@triton.jit
def _gate(x_ptr, logits_ptr, out_ptr, count, SIGMOID: tl.constexpr, RUN: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    logits = tl.load(logits_ptr + (at if RUN == 1 else at // RUN), at < count, 0.0).to(tl.float32)
    x = tl.load(x_ptr + at, at < count, 0.0).to(tl.float32)
    tl.store(out_ptr + at, x * tl.sigmoid(logits) * (2.0 if SIGMOID else logits), at < count)


def gate(x: Tensor, logits: Tensor, sigmoid: bool) -> Tensor:
    out, run, block = x.new_empty(x.shape), x.shape[-1] // logits.shape[-1], 2048
    _gate[(triton.cdiv(x.numel(), block),)](
        x.contiguous(), logits.contiguous(), out, x.numel(), sigmoid, run, block, num_warps=8, enable_fp_fusion=True
    )
    return out
