"""Quantises activations to FP8, with a scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def scale_for(largest):
    return tl.maximum(largest, 1e-12) / 448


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
    scale = scale_for(tl.maximum(tl.max(tl.abs(first)), tl.max(tl.abs(last))))
    tl.store(scale_ptr + row, scale)
    tl.store(out_ptr + row * WIDTH + head, (first * (1 / scale)).to(tl.float8e4nv))
    tl.store(out_ptr + row * WIDTH + tail, (last * (1 / scale)).to(tl.float8e4nv), tail < WIDTH)


def outputs_for(x: Tensor) -> tuple[Tensor, Tensor]:
    rows = x.numel() // x.shape[-1]
    return x.new_empty(rows, x.shape[-1], dtype=torch.float8_e4m3fn), x.new_empty(rows, 1, dtype=torch.float32)


def quantise(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    (out, scale), width = outputs_for(x), x.shape[-1]
    head = 1 << width.bit_length() - 1
    tail = triton.next_power_of_2(max(width - head, 16))
    _quantise[(len(out),)](
        x.contiguous(), out, scale, gelu, width, head, tail, num_warps=min(max(head // 1024, 2), 16),
        enable_fp_fusion=True,
    )  # fmt: skip
    return out, scale


def attach(x: Tensor, quantised: tuple[Tensor, Tensor]) -> None:
    """Let `x` carry its quantised form to the linear layers that read it, so that the model need not know of it."""
    if not x.is_inference():
        vars(x)["fp8"] = x._version, quantised


def attached(x: Tensor) -> tuple[Tensor, Tensor] | None:
    version, quantised = vars(x).get("fp8", (None, None))
    return quantised if quantised and version == x._version else None
