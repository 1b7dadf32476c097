"""The Triton kernel behind `RotaryNorm`. Each program takes one token."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def _warps(block: int) -> int:
    return min(max(block // 512, 1), 16)


@triton.jit(do_not_specialize=["tokens", "has_rope"])
def _rotary_norm(
    x_ptr, weight_ptr, rope_ptr, out_ptr, x_token, tokens, eps, has_rope,
    HEADS: tl.constexpr, HALF: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_HALF: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    row = tl.program_id(1).to(tl.int64) * tokens + token
    head, pair = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK_HALF)[None, :]
    column, inside = head * 2 * HALF + pair, (head < HEADS) & (pair < HALF)
    a = tl.load(x_ptr + row * x_token + column, inside, 0.0).to(tl.float32)
    b = tl.load(x_ptr + row * x_token + column + HALF, inside, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(a * a + b * b) / (2 * HEADS * HALF) + eps)
    a *= inverse * tl.load(weight_ptr + column, inside, 0.0).to(tl.float32)
    b *= inverse * tl.load(weight_ptr + column + HALF, inside, 0.0).to(tl.float32)
    if has_rope:
        angle = tl.load(rope_ptr + (token * HEADS + head) * HALF + pair, inside, 0.0)
        cos, sin = tl.cos(angle), tl.sin(angle)
        a, b = a * cos - b * sin, b * cos + a * sin
    channel = tl.arange(0, 2 * BLOCK_HALF)[None, :]
    out = tl.reshape(tl.join(a, b), (BLOCK_HEADS, 2 * BLOCK_HALF))
    tl.store(out_ptr + (row * HEADS + head) * 2 * HALF + channel, out, (head < HEADS) & (channel < 2 * HALF))


def rotary_norm(x: Tensor, weight: Tensor, rope: Tensor | None, heads: int, eps: float) -> Tensor:
    batch, tokens, width = x.shape
    rows, half = x.flatten(0, 1), width // heads // 2
    out, blocks = x.new_empty(batch, tokens, heads, 2 * half), [*map(triton.next_power_of_2, (heads, half))]
    _rotary_norm[tokens, batch](
        rows, weight, x.new_empty(1, dtype=torch.float32) if rope is None else rope.contiguous(), out, rows.stride(0),
        tokens, eps, int(rope is not None), heads, half, *blocks, num_warps=_warps(2 * blocks[0] * blocks[1]),
        enable_fp_fusion=True,
    )  # fmt: skip
    return out
