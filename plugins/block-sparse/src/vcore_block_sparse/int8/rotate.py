"""One pass over queries or keys that applies their norm and RoPE, rotates them and rounds them to 8 bits."""

import ctypes
import functools
import math
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from vcore import hopper
from vcore.attention import QKNorm
from vcore.embeddings import pair_order
from vcore.layers import HeadNorm, PerHeadNorm
from vcore_block_sparse.int8.granules import TINY, Runs, hadamard
from vcore_block_sparse.int8.triton_granules import run_at, to_byte

SOURCE = Path(__file__).with_name("rotate_and_round.cu")
_TINY = tl.constexpr(TINY)


@triton.jit
def _read(ptr, order_ptr, DIM: tl.constexpr):
    """A head from each row of `ptr`, with its pairs side by side."""
    if order_ptr is None:
        x = tl.load(ptr + tl.arange(0, DIM)[None, :])
    else:
        pair = tl.arange(0, DIM // 2)
        first = tl.load(order_ptr + pair // 4 * 8) + pair % 4
        second = tl.load(order_ptr + pair // 4 * 8 + 1) + pair % 4
        first, second = tl.max_contiguous(tl.multiple_of(first, 4), 4), tl.max_contiguous(tl.multiple_of(second, 4), 4)
        x = tl.reshape(tl.join(tl.load(ptr + first[None, :]), tl.load(ptr + second[None, :])), (ptr.shape[0], DIM))
    return x.to(tl.float32)


@triton.jit(do_not_specialize=["tokens", "turned"])
def _rotate_and_round(
    x_ptr, gain_ptr, rope_ptr, mean_ptr, hadamard_ptr, runs_ptr, out_ptr, scales_ptr, sums_ptr, batch_stride, stride,
    tokens, eps, factor, heads, order_ptr, text_gain_ptr, text_eps, turned,
    DIM: tl.constexpr, HEAD: tl.constexpr, PER_HEAD: tl.constexpr, ANGLES: tl.constexpr,
):  # fmt: skip
    """One granule of all heads: of keys if there is a mean, or else of queries. With a gain, the norm comes first."""
    granule, granules, batch = tl.program_id(0), tl.num_programs(0), tl.program_id(1).to(tl.int64)
    slot, channel = tl.arange(0, 16), tl.arange(0, DIM)[None, :]
    _, start, count = run_at(runs_ptr, granule, tokens, 16)
    filled = tl.minimum(tl.minimum(slot, (count - 1) // 4 * 4 + slot % 4), count - 1)
    token = (start + filled).to(tl.int64)
    x_ptr += batch * batch_stride + token[:, None] * stride
    hadamard = tl.load(hadamard_ptr + tl.arange(0, DIM)[:, None] * DIM + channel)
    one = tl.zeros((1, 1), tl.int32)
    if PER_HEAD:
        turns = (token < turned)[:, None]
        gain = tl.where(turns, _read(gain_ptr + one, order_ptr, DIM), _read(text_gain_ptr + one, order_ptr, DIM))
        rope = tl.where(turns, tl.load(rope_ptr + token[:, None] * DIM + channel, turns, 0.0), 1.0 - channel % 2)
        cos, sin = tl.split(tl.reshape(rope, (16, DIM // 2, 2)))
    elif gain_ptr is not None:
        squares = tl.zeros((16, DIM), tl.float32)
        for head in tl.range(heads, loop_unroll_factor=4):
            raw = _read(x_ptr + head * HEAD, None, DIM)
            squares += raw * raw
        across = tl.rsqrt(tl.sum(squares, 1) / (heads * DIM) + eps)[:, None]
        if not ANGLES:
            rope = tl.load(rope_ptr + token[:, None] * DIM + channel) * across
            cos, sin = tl.split(tl.reshape(rope, (16, DIM // 2, 2)))

    for head in tl.range(heads, num_stages=3):
        both, x = batch * heads + head, _read(x_ptr + head * HEAD, order_ptr, DIM)
        if PER_HEAD:
            x *= gain * tl.rsqrt(tl.sum(x * x, 1)[:, None] / DIM + tl.where(turns, eps, text_eps))
        elif gain_ptr is not None:
            x *= _read(gain_ptr + head * DIM + one, order_ptr, DIM)
        if ANGLES:
            angle = tl.load(rope_ptr + (token[:, None] * heads + head) * (DIM // 2) + tl.arange(0, DIM // 2)[None, :])
            cos, sin = tl.cos(angle) * across, tl.sin(angle) * across
        if gain_ptr is not None:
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


def takes(norm: QKNorm) -> bool:
    """The kernels read the channels that pair four at a time."""
    return all(size % 8 == 0 for layer in (norm.q, norm.k) for size in layer.halves)


def variant(layer: HeadNorm | PerHeadNorm | None) -> dict[str, bool]:
    return {
        "PER_HEAD": isinstance(layer, PerHeadNorm),
        "ORDERED": layer is not None and bool(layer.halves),
        "ANGLES": isinstance(layer, HeadNorm) and layer.takes_angles,
    }


@functools.cache
def rotation(dim: int, device: torch.device, on_hopper: bool) -> Tensor:
    """The matrix that a kernel applies, in float32, with its rows in the order of the bytes that it writes."""
    matrix = hadamard(dim, device, torch.float32)
    return matrix.unflatten(0, (4, 4, 8)).transpose(0, 1).flatten(0, 2) if on_hopper else matrix


@functools.cache
def _on_hopper(device: torch.device, dtype: torch.dtype, **constants: int) -> hopper.Kernel:
    return hopper.Kernel(SOURCE, device, dtype, 256, 0, **constants)


def rotate_and_round(
    x: Tensor, norm: QKNorm | None, mean: Tensor | None, runs: Runs, outputs: tuple[Tensor | None, ...], on_hopper: bool
) -> None:
    """Keys if there is a `mean`, or else queries. `outputs` are their bytes, their scales, and any granules' sums."""
    (batch, tokens, heads, dim), (table, granules) = x.shape, runs
    layer, gain, rope, eps = None, None, None, 0.0
    rest: tuple[Tensor | None, Tensor | None, float, int] = None, None, 0.0, 0
    if norm:
        layer, for_text = (norm.q, norm.text_q or norm.q) if mean is None else (norm.k, norm.text_k or norm.k)
        gain, rope, eps = layer.weight.to(x.dtype), norm.rope.float().contiguous(), layer.eps
        order = pair_order(layer.halves, x.device) if layer.halves else None
        rest = order, gain if for_text is layer else for_text.weight.to(x.dtype), for_text.eps, len(rope)
    numbers, kind = (tokens, eps, math.log2(math.e) / dim**1.5, heads), variant(layer)
    if on_hopper:
        strides = ctypes.c_int64(x.stride(0) // 8), x.stride(1) // 8
        kernel = _on_hopper(x.device, x.dtype, HEAD=x.stride(2) // 8, **kind)
        kernel((granules, batch, 1), x, gain, rope, mean, table, *outputs, *strides, *numbers, *rest)
    else:
        _rotate_and_round[granules, batch](
            x, gain, rope, mean, hadamard(dim, x.device, x.dtype), table, *outputs, *x.stride()[:2], *numbers, *rest,
            dim, x.stride(2), kind["PER_HEAD"], kind["ANGLES"], enable_fp_fusion=True,
        )  # fmt: skip
