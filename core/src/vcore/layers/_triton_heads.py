"""The kernel behind `vcore.layers.PerHeadNorm`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vcore.embeddings import pair_order


@triton.jit(do_not_specialize=["tokens", "turned"])
def _per_head_norm(
    x_ptr, weight_ptr, rope_ptr, order_ptr, out_ptr, x_batch, x_token, x_head, tokens, turned, eps,
    HEADS: tl.constexpr, DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_DIM: tl.constexpr,
):  # fmt: skip
    token, batch = tl.program_id(0).to(tl.int64), tl.program_id(2).to(tl.int64)
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    channel = tl.arange(0, BLOCK_DIM)[None, :]
    inside, source = (head < HEADS) & (channel < DIM), channel
    if order_ptr is not None:
        source = tl.load(order_ptr + channel, channel < DIM, 0)
    x = tl.load(x_ptr + batch * x_batch + token * x_token + head * x_head + source, inside, 0.0).to(tl.float32)
    weight = tl.load(weight_ptr + source + 0 * head, inside, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * weight
    if token < turned:
        rope = tl.load(rope_ptr + token * DIM + channel + 0 * head, inside, 0.0)
        cos, sin = tl.split(tl.reshape(rope, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
        even, odd = tl.split(tl.reshape(x, (BLOCK_HEADS, BLOCK_DIM // 2, 2)))
        x = tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (BLOCK_HEADS, BLOCK_DIM))
    tl.store(out_ptr + ((batch * tokens + token) * HEADS + head) * DIM + channel, x, inside)


def per_head_norm(x: Tensor, weight: Tensor, rope: Tensor | None, halves: tuple[int, ...], eps: float) -> Tensor:
    order = pair_order(halves, x.device) if halves else None
    x = x if x.stride(3) == 1 else x.contiguous()
    (batch, tokens, heads, dim), out = x.shape, x.new_empty(x.shape)
    block_heads = min(triton.next_power_of_2(heads), 8)
    table = x.new_empty(1, dtype=torch.float32) if rope is None else rope.contiguous()
    _per_head_norm[tokens, triton.cdiv(heads, block_heads), batch](
        x, weight, table, order, out, x.stride(0) * (batch > 1), *x.stride()[1:3], tokens,
        0 if rope is None else len(rope), eps, heads, dim, block_heads, triton.next_power_of_2(dim), num_warps=2,
        enable_fp_fusion=True,
    )  # fmt: skip
    return out
