"""Quantises activations to FP8 or INT8 with a scale for each token: as they are, or after a GELU, a gate or a norm.

A program takes one row, in two parts whose lengths are powers of two. One part would leave up to half the lanes idle.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vcore_quant.scaled import E4M3, Quantised


@triton.jit
def _columns(START: tl.constexpr, SIZE: tl.constexpr, RUN: tl.constexpr):
    """A thread takes `RUN` neighbours of any type. Else each type gets its own layout, at a cost in shared memory."""
    return tl.max_contiguous(tl.arange(START, START + SIZE), RUN)


@triton.jit
def _folded(first, last):
    """The long part as rows of the short one's length, so that one reduction across threads serves both."""
    return tl.reshape(first, (first.shape[0] // last.shape[0], last.shape[0]))


@triton.jit
def _sum(first, last):
    return tl.sum(tl.sum(_folded(first, last), 0) + last)


@triton.jit
def _rotated(x, LEVELS: tl.constexpr, SIZE: tl.constexpr):
    """The 4 x 4 Hadamard matrix gives half the sum less the opposite value.

    Taking a value's own place instead spares the exchange, and leaves each group in reverse order.
    """
    for level in tl.static_range(LEVELS):
        fours = tl.reshape(x, (SIZE // 4 ** (level + 1), 4, 4**level))
        x = tl.reshape(0.5 * tl.sum(fours, 1, keep_dims=True) - fours, (SIZE,))
    return x


@triton.jit
def _store_row(first, last, head, tail, out_ptr, scale_ptr, LEVELS: tl.constexpr, WIDTH: tl.constexpr):
    first, last = _rotated(first, LEVELS, first.shape[0]), _rotated(last, LEVELS, last.shape[0])
    largest = tl.maximum(tl.max(tl.maximum(tl.max(_folded(tl.abs(first), last), 0), tl.abs(last))), 1e-12)
    if out_ptr.dtype.element_ty == tl.int8:
        # Integers cannot carry a NaN, and the maximum skips it, so the scale must.
        tl.store(scale_ptr, largest / 127 + 0 * _sum(first, last))
        # Adding 1.5 * 2^23 rounds to the nearest integer, and leaves it in the low bits.
        head_codes = (first * (127 / largest) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tail_codes = (last * (127 / largest) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        tl.store(scale_ptr, largest / 448)
        head_codes = (first * (448 / largest)).to(tl.float8e4nv)
        tail_codes = (last * (448 / largest)).to(tl.float8e4nv)
    tl.store(out_ptr + head, head_codes)
    tl.store(out_ptr + tail, tail_codes, tail < WIDTH)


@triton.jit
def _activated(x_ptr, logits_ptr, row, column, ACTIVATION: tl.constexpr, WIDTH: tl.constexpr, SPAN: tl.constexpr):
    x = tl.load(x_ptr + row * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    if ACTIVATION == "gelu":
        x /= 1 + tl.exp2(x * (-2.3022082 - 0.10294324 * x * x))  # The tanh form, since 1 + tanh(u) = 2 sigmoid(2u).
    if logits_ptr is not None:
        at = row * (WIDTH // SPAN) + (column if SPAN == 1 else column // SPAN)
        logits = tl.load(logits_ptr + at, column < WIDTH, 0.0).to(tl.float32)
        x *= tl.sigmoid(logits) * (2.0 if ACTIVATION == "sigmoid" else logits)
    return x


@triton.jit
def _quantise(
    x_ptr, logits_ptr, out_ptr, scale_ptr, ACTIVATION: tl.constexpr, SPAN: tl.constexpr, LEVELS: tl.constexpr,
    WIDTH: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    RUN: tl.constexpr = 8 if LEVELS else 4  # With 8, a rotated group stays within one warp.
    head, tail = _columns(0, HEAD, RUN), _columns(HEAD, TAIL, RUN)
    first = _activated(x_ptr, logits_ptr, row, head, ACTIVATION, WIDTH, SPAN)
    last = _activated(x_ptr, logits_ptr, row, tail, ACTIVATION, WIDTH, SPAN)
    _store_row(first, last, head, tail, out_ptr + row * WIDTH, scale_ptr + row, LEVELS, WIDTH)


@triton.jit
def _summed(x_ptr, update_ptr, gate_ptr, at, gate_at, inside):
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    if update_ptr is not None:
        update = tl.load(update_ptr + at, inside, 0.0).to(tl.float32)
        if gate_ptr is not None:
            update *= tl.load(gate_ptr + gate_at, inside, 0.0)
        x += update
    return x


@triton.jit(do_not_specialize=["tokens"])
def _add_norm(
    x_ptr, update_ptr, gate_ptr, scale_ptr, shift_ptr, rows_ptr, sum_ptr, out_ptr, out_scale_ptr,
    gate_batch, gate_row, scale_batch, scale_row, shift_batch, shift_row, tokens, eps, CENTRED: tl.constexpr,
    LEVELS: tl.constexpr, WIDTH: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr,
):  # fmt: skip
    token, batch, row = tl.program_id(0), tl.program_id(1), 0
    if rows_ptr is not None:
        row = tl.load(rows_ptr + token)
    head, tail = _columns(0, HEAD, 4), _columns(HEAD, TAIL, 4)
    line, gate_at, inside = batch.to(tl.int64) * tokens + token, batch * gate_batch + row * gate_row, tail < WIDTH
    first = _summed(x_ptr, update_ptr, gate_ptr, line * WIDTH + head, gate_at + head, head < WIDTH)
    last = _summed(x_ptr, update_ptr, gate_ptr, line * WIDTH + tail, gate_at + tail, inside)
    if update_ptr is not None:
        tl.store(sum_ptr + line * WIDTH + head, first)
        tl.store(sum_ptr + line * WIDTH + tail, last, inside)
    if CENTRED:
        mean = _sum(first, last) / WIDTH
        first, last = first - mean, tl.where(inside, last - mean, 0.0)
    factor = tl.rsqrt(_sum(first * first, last * last) / WIDTH + eps)
    scale_ptr += batch * scale_batch + row * scale_row
    shift_ptr += batch * shift_batch + row * shift_row
    first = first * factor * tl.load(scale_ptr + head) + tl.load(shift_ptr + head)
    last = last * factor * tl.load(scale_ptr + tail, inside, 0.0) + tl.load(shift_ptr + tail, inside, 0.0)
    _store_row(first, last, head, tail, out_ptr + line * WIDTH, out_scale_ptr + line, LEVELS, WIDTH)


def _warps(head: int) -> int:
    return min(max(head // 1024, 2), 16)


def _layout(width: int, group: int) -> tuple[int, int, int, int]:
    """The kernels' LEVELS, WIDTH, HEAD and TAIL."""
    head = 1 << width.bit_length() - 1
    return group.bit_length() // 2, width, head, triton.next_power_of_2(width - head or max(head // 4, group))


def _empty(x: Tensor, dtype: torch.dtype) -> Quantised:
    rows = x.numel() // x.shape[-1]
    return x.new_empty(rows, x.shape[-1], dtype=dtype), x.new_empty(rows, 1, dtype=torch.float32)


def _activate(x: Tensor, logits: Tensor | None, activation: str, dtype: torch.dtype, group: int) -> Quantised:
    out, layout = _empty(x, dtype), _layout(x.shape[-1], group)
    span = 1 if logits is None else x.shape[-1] // logits.shape[-1]
    _quantise[(len(out[0]),)](
        x.contiguous(), logits, *out, activation, span, *layout, num_warps=_warps(layout[2]), enable_fp_fusion=True
    )
    return out


def quantise(x: Tensor, gelu: bool, dtype: torch.dtype = E4M3, group: int = 1) -> Quantised:
    """As `scaled.quantise`, but each rotated group comes out in reverse order."""
    return _activate(x, None, "gelu" if gelu else "none", dtype, group)


def gate(x: Tensor, logits: Tensor, sigmoid: bool, dtype: torch.dtype, group: int) -> Quantised:
    """As `Gate`, with the result as `quantise` gives it."""
    return _activate(x, logits.contiguous(), "sigmoid" if sigmoid else "silu", dtype, group)


def add_norm(
    x: Tensor,
    update: Tensor | None,
    gate: Tensor | None,
    scale: Tensor,
    shift: Tensor,
    rows: Tensor | None,
    eps: float,
    dtype: torch.dtype,
    group: int,
    centred: bool = True,
) -> tuple[Tensor, Quantised]:
    """As `AddNorm`, with the norm as `quantise` gives it."""
    x, update = x.contiguous(), None if update is None else update.contiguous()
    (batch, tokens, width), total = x.shape, x if update is None else torch.empty_like(x)
    tables, out, layout = (gate, scale, shift), _empty(x, dtype), _layout(width, group)
    strides = [t.stride(dim) if t is not None and t.shape[dim] > 1 else 0 for t in tables for dim in (0, 1)]
    _add_norm[tokens, batch](
        x, update, *tables, rows, total, *out, *strides, tokens, eps, centred, *layout,
        num_warps=_warps(layout[2]), enable_fp_fusion=True,
    )  # fmt: skip
    return total, out
