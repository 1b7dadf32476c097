"""Block-sparse attention in Triton, forward and backward, for any GPU that Triton supports.

Each program owns a run of one tile's tokens and walks that tile's list: whole blocks first, then the left-overs.
Tensors are [batch * tokens, heads * DIM] with a stride between tokens. Logits are in base 2.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from vcore_block_sparse.key_lists import key_lists

LOG2E = 1.4426950408889634
_SIZES = ["tokens", "batch_rows", "head_rows", "width", "rest_at", "shift"]


@triton.jit
def _own(blocks_ptr, lists_ptr, batch_rows, head_rows, width, BLOCK: tl.constexpr, OWN: tl.constexpr):
    """This program's tile, its tokens, which of them exist, and its list."""
    entry = blocks_ptr + 3 * (tl.program_id(0) // (BLOCK // OWN))
    offset = tl.program_id(0) % (BLOCK // OWN) * OWN + tl.arange(0, OWN)
    tile, real = tl.load(entry), offset < tl.load(entry + 2)
    row = tl.program_id(2).to(tl.int64) * batch_rows + tl.program_id(1) * head_rows + tile
    return tile, tl.load(entry + 1) + tl.where(real, offset, 0), real, lists_ptr + row * width


@triton.jit
def _steps(list_ptr, REST: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr):
    return tl.cdiv(tl.load(list_ptr + 1), STEP) if REST else tl.load(list_ptr) * (BLOCK // STEP)


@triton.jit
def _listed(list_ptr, step, rest_at, shift, REST: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """The tokens of one step, and which of them exist. Those that do not point at token 0."""
    if REST:
        place = step * STEP + tl.arange(0, STEP)
        real = place < tl.load(list_ptr + 1)
        token = tl.load(list_ptr + rest_at + (place >> shift), real, 0) + tl.where(real, place & ((1 << shift) - 1), 0)
    else:
        token = tl.load(list_ptr + 2 + step // (BLOCK // STEP)) + step % (BLOCK // STEP) * STEP + tl.arange(0, STEP)
        real = token >= 0
    return token, real


@triton.jit
def _at(ptr, token, stride, tokens, DIM: tl.constexpr):
    head_ptr = ptr + tl.program_id(2).to(tl.int64) * tokens * stride + tl.program_id(1) * DIM
    return head_ptr + token[:, None].to(tl.int64) * stride + tl.arange(0, DIM)[None, :]


@triton.jit
def _statistics(tokens):
    """Where this head's values begin in a [batch, heads, tokens] tensor."""
    return (tl.program_id(2).to(tl.int64) * tl.num_programs(1) + tl.program_id(1)) * tokens


@triton.jit
def _dot(a, b, total=None):
    return tl.dot(a.to(b.dtype), b, total, input_precision="ieee")


@triton.jit(do_not_specialize=[*_SIZES, "tiles"])
def _forward(
    q_ptr, k_ptr, v_ptr, gate_ptr, coarse_ptr, out_ptr, lse_ptr, q_stride, k_stride, v_stride, stride, tokens, tiles,
    scale, blocks_ptr, lists_ptr, batch_rows, head_rows, width, rest_at, shift,
    DIM: tl.constexpr, BLOCK: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    tile, query, mine, list_ptr = _own(blocks_ptr, lists_ptr, batch_rows, head_rows, width, BLOCK, OWN)
    q = tl.load(_at(q_ptr, query, q_stride, tokens, DIM))
    peak, total = tl.full((OWN,), -float("inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    out = tl.zeros((OWN, DIM), tl.float32)
    for REST in tl.static_range(2):
        for step in range(_steps(list_ptr, REST, BLOCK, STEP)):
            key, real = _listed(list_ptr, step, rest_at, shift, REST, BLOCK, STEP)
            logits = _dot(q, tl.load(_at(k_ptr, key, k_stride, tokens, DIM)).T)
            if REST:
                logits = tl.where(real[None, :], logits, -float("inf"))
            new_peak = tl.maximum(peak, tl.max(logits, 1) * scale)
            weights, decay = tl.exp2(logits * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
            total, peak = total * decay + tl.sum(weights, 1), new_peak
            out = _dot(weights, tl.load(_at(v_ptr, key, v_stride, tokens, DIM)), out * decay[:, None])
    total = tl.where(total == 0, 1.0, total)
    out /= total[:, None]
    if coarse_ptr is not None:
        coarse = tl.load(_at(coarse_ptr, tile + tl.zeros_like(query), stride, tiles, DIM)).to(tl.float32)
        if gate_ptr is not None:
            coarse *= tl.load(_at(gate_ptr, query, stride, tokens, DIM)).to(tl.float32)
        out += coarse
    tl.store(_at(out_ptr, query, stride, tokens, DIM), out, mine[:, None])
    tl.store(lse_ptr + _statistics(tokens) + query, peak + tl.log2(total), mine)


@triton.jit(do_not_specialize=_SIZES)
def _query_gradient(
    q_ptr, k_ptr, v_ptr, out_ptr, grad_ptr, lse_ptr, delta_ptr, dq_ptr, q_stride, k_stride, v_stride, stride, tokens,
    scale, blocks_ptr, lists_ptr, batch_rows, head_rows, width, rest_at, shift,
    DIM: tl.constexpr, BLOCK: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    _, query, mine, list_ptr = _own(blocks_ptr, lists_ptr, batch_rows, head_rows, width, BLOCK, OWN)
    q, grad = tl.load(_at(q_ptr, query, q_stride, tokens, DIM)), tl.load(_at(grad_ptr, query, stride, tokens, DIM))
    delta = tl.sum(grad.to(tl.float32) * tl.load(_at(out_ptr, query, stride, tokens, DIM)).to(tl.float32), 1)
    tl.store(delta_ptr + _statistics(tokens) + query, delta, mine)
    lse = tl.load(lse_ptr + _statistics(tokens) + query)
    dq = tl.zeros((OWN, DIM), tl.float32)
    for REST in tl.static_range(2):
        for step in range(_steps(list_ptr, REST, BLOCK, STEP)):
            key, real = _listed(list_ptr, step, rest_at, shift, REST, BLOCK, STEP)
            k, v = tl.load(_at(k_ptr, key, k_stride, tokens, DIM)), tl.load(_at(v_ptr, key, v_stride, tokens, DIM))
            weights = tl.exp2(_dot(q, k.T) * scale - lse[:, None])
            if REST:
                weights = tl.where(real[None, :], weights, 0.0)
            dq = _dot(weights * (_dot(grad, v.T) - delta[:, None]), k, dq)
    tl.store(_at(dq_ptr, query, stride, tokens, DIM), dq * (scale * 0.6931471805599453), mine[:, None])


@triton.jit(do_not_specialize=_SIZES)
def _key_gradients(
    q_ptr, k_ptr, v_ptr, grad_ptr, lse_ptr, delta_ptr, dk_ptr, dv_ptr, q_stride, k_stride, v_stride, stride, tokens,
    scale, blocks_ptr, lists_ptr, batch_rows, head_rows, width, rest_at, shift,
    DIM: tl.constexpr, BLOCK: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Walks the transposed mask, so that no two programs add to one gradient and the result is repeatable."""
    _, key, mine, list_ptr = _own(blocks_ptr, lists_ptr, batch_rows, head_rows, width, BLOCK, OWN)
    k, v = tl.load(_at(k_ptr, key, k_stride, tokens, DIM)), tl.load(_at(v_ptr, key, v_stride, tokens, DIM))
    dk, dv = tl.zeros((OWN, DIM), tl.float32), tl.zeros((OWN, DIM), tl.float32)
    for REST in tl.static_range(2):
        for step in range(_steps(list_ptr, REST, BLOCK, STEP)):
            query, real = _listed(list_ptr, step, rest_at, shift, REST, BLOCK, STEP)
            q = tl.load(_at(q_ptr, query, q_stride, tokens, DIM))
            grad = tl.load(_at(grad_ptr, query, stride, tokens, DIM))
            lse, delta = (
                tl.load(lse_ptr + _statistics(tokens) + query),
                tl.load(delta_ptr + _statistics(tokens) + query),
            )
            weights = tl.exp2(_dot(k, q.T) * scale - lse[None, :])
            if REST:
                weights = tl.where(real[None, :], weights, 0.0)
            dv = _dot(weights, grad, dv)
            dk = _dot(weights * (_dot(v, grad.T) - delta[None, :]), q, dk)
    tl.store(_at(dk_ptr, key, stride, tokens, DIM), dk * (scale * 0.6931471805599453), mine[:, None])
    tl.store(_at(dv_ptr, key, stride, tokens, DIM), dv, mine[:, None])


# Tokens owned, tokens a step, warps and stages, by kernel and block. The small set fits 99 KiB of shared memory.
_LARGE = {
    ("forward", 64): (64, 64, 4, 3),
    ("forward", 128): (128, 64, 8, 3),
    ("query", 64): (64, 64, 4, 2),
    ("query", 128): (128, 64, 8, 3),
    ("key", 64): (64, 64, 4, 2),
    ("key", 128): (128, 64, 8, 3),
}
_SMALL = {"forward": (64, 64, 4, 2), "query": (64, 32, 4, 2), "key": (64, 32, 4, 2)}


def _has_large_shared_memory(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] in (9, 10)


def _launch(kernel, name, tensors, numbers, mask, starts, blocks, sizes) -> None:
    q, k, v = tensors[:3]
    batch, tokens, heads, dim = q.shape
    own, step, warps, stages = _LARGE[name, sizes[0]] if _has_large_shared_memory(q.device) else _SMALL[name]
    if q.dtype == torch.float32 and q.is_cuda:
        own, step, warps, stages = 32, 32, 4, 1
    lists, layout = key_lists(mask, starts, sizes)
    kernel[len(blocks) * sizes[0] // own, heads, batch](
        *tensors, q.stride(1), k.stride(1), v.stride(1), heads * dim, tokens, *numbers, blocks, lists, *layout,
        dim, sizes[0], own, step, num_warps=warps, num_stages=stages, enable_fp_fusion=True,
    )  # fmt: skip


def forward(
    inputs: Sequence[Tensor | None], out: Tensor, lse: Tensor, scale: float, mask: Tensor, *tiling: object
) -> None:
    """`inputs` are q, k, v, the gate and the coarse values; `tiling` is the starts, blocks and sizes."""
    _launch(_forward, "forward", (*inputs, out, lse), (mask.shape[-1], scale * LOG2E), mask, *tiling)


def backward(
    inputs: Sequence[Tensor], out: Tensor, lse: Tensor, grad: Tensor, scale: float, mask: Tensor, *tiling: object
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv, delta = torch.empty_like(out), torch.empty_like(out), torch.empty_like(out), torch.empty_like(lse)
    _launch(_query_gradient, "query", (*inputs, out, grad, lse, delta, dq), (scale * LOG2E,), mask, *tiling)
    _launch(_key_gradients, "key", (*inputs, grad, lse, delta, dk, dv), (scale * LOG2E,), mask.mT, *tiling)
    return dq, dk, dv
