"""Quantises activations to FP8, with a scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _activated(ptr, inside, GELU: tl.constexpr):
    x = tl.load(ptr, inside, 0.0).to(tl.float32)
    if GELU:
        x /= 1 + tl.exp2(x * (-2.3022082 - 0.10294324 * x * x))  # The tanh form, since 1 + tanh(u) = 2 sigmoid(2u).
    return x


@triton.jit
def _quantise(
    x_ptr, out_ptr, scale_ptr, GELU: tl.constexpr, WIDTH: tl.constexpr, HEAD: tl.constexpr, TAIL: tl.constexpr
):
    """A row is two powers of two long, because one would leave up to half of the lanes idle."""
    row = tl.program_id(0).to(tl.int64)
    head, tail = tl.arange(0, HEAD), HEAD + tl.arange(0, TAIL)
    first = _activated(x_ptr + row * WIDTH + head, head < WIDTH, GELU)
    last = _activated(x_ptr + row * WIDTH + tail, tail < WIDTH, GELU)
    scale = tl.maximum(tl.maximum(tl.max(tl.abs(first)), tl.max(tl.abs(last))), 1e-12) / 448
    tl.store(scale_ptr + row, scale)
    tl.store(out_ptr + row * WIDTH + head, (first * (1 / scale)).to(tl.float8e4nv))
    tl.store(out_ptr + row * WIDTH + tail, (last * (1 / scale)).to(tl.float8e4nv), tail < WIDTH)


def quantise(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    width, rows = x.shape[-1], x.numel() // x.shape[-1]
    out, scale = x.new_empty(rows, width, dtype=torch.float8_e4m3fn), x.new_empty(rows, 1, dtype=torch.float32)
    head = 1 << width.bit_length() - 1
    tail = triton.next_power_of_2(max(width - head, 16))
    _quantise[(len(out),)](
        x.contiguous(), out, scale, gelu, width, head, tail, num_warps=min(max(head // 1024, 2), 16),
        enable_fp_fusion=True,
    )  # fmt: skip
    return out, scale
