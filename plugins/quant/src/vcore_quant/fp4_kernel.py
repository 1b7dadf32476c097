"""Quantises activations to NVFP4, and writes their scales straight into cuBLAS's tiles."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from vcore_quant import fp4


@triton.jit(do_not_specialize=["rows"])
def _quantise(x_ptr, scale_ptr, codes_ptr, scales_ptr, rows, WIDTH: tl.constexpr):
    """A program makes one tile of scales: 128 rows by 4 blocks of 16 values."""
    tile, line = tl.program_id(0).to(tl.int64), tl.arange(0, 128)[:, None]
    row, across = tile // tl.cdiv(WIDTH, 64) * 128 + line, tile % tl.cdiv(WIDTH, 64)
    column, byte = across * 64 + tl.arange(0, 64)[None, :], across * 32 + tl.arange(0, 32)[None, :]
    x = tl.load(x_ptr + row * WIDTH + column, (row < rows) & (column < WIDTH), 0.0).to(tl.float32)
    x, scale = tl.reshape(x, (128, 4, 16)), tl.load(scale_ptr)
    scales = tl.minimum(tl.max(tl.abs(x), 2) / 6 / scale, 448.0).to(tl.float8e4nv)
    tl.store(scales_ptr + tile * 512 + line % 32 * 16 + line // 32 * 4 + tl.arange(0, 4)[None, :], scales)
    size = tl.abs(x) * (1 / tl.maximum(scales.to(tl.float32) * scale, 1e-30))[:, :, None]
    code = tl.minimum(tl.where(size < 2, 2 * size, tl.where(size < 4, size + 2, size / 2 + 4)), 7.0)
    # Adding 2^23 rounds to the nearest integer, and leaves it in the low bits.
    code = (code + 8388608.0).to(tl.int32, bitcast=True) & 7 | tl.where(x < 0, 8, 0)
    high, low = tl.split(tl.reshape(code, (128, 32, 2)))
    tl.store(codes_ptr + row * (WIDTH // 2) + byte, (high << 4 | low).to(tl.uint8), (row < rows) & (byte < WIDTH // 2))


def quantise(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """[rows, width] to its codes, their tiled scales and the global scale."""
    (rows, width), scale = x.shape, fp4.global_scale(x)
    codes = x.new_empty(rows, width // 2, dtype=torch.uint8)
    scales = x.new_empty(fp4.tiled_shape(rows, width // fp4.BLOCK), dtype=torch.float8_e4m3fn)
    _quantise[(scales.numel() // 512,)](
        x.contiguous(), scale, codes, scales, rows, width, num_warps=8, enable_fp_fusion=True
    )
    return codes, scales, scale
