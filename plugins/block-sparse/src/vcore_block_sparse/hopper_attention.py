"""Launches `sparse_attention.cu`."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore import hopper
from vcore_block_sparse.key_lists import key_lists
from vcore_block_sparse.triton_attention import LOG2E

SOURCE = Path(__file__).with_name("sparse_attention.cu")
TUNE = {"STAGES": 2, "QREG": 1, "LAZY": 1, "TURNS": 1}


def constants(block: int, dim: int) -> tuple[int, int, dict[str, int]]:
    """Threads, bytes of shared memory and compile-time constants."""
    return 2 * block + 128, (1 - TUNE["QREG"] + 2 * TUNE["STAGES"]) * block * dim * 2 + 128, {"BLOCK": block, "DIM": dim, **TUNE}


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype, block: int, dim: int) -> hopper.Kernel:
    threads, shared_bytes, defined = constants(block, dim)
    return hopper.Kernel(SOURCE, device, dtype, threads, shared_bytes, **defined)


def _source(x: Tensor, block: int) -> Any:
    """The kernel's `Source` structure."""
    (batch, tokens, heads, dim), stride = x.shape, x.stride(1)
    rows = x.as_strided((1, batch, tokens, heads * dim), (batch * tokens * stride, tokens * stride, stride, 1))
    packed = bytes(hopper.tensor_map(rows, (1, 1, block, 64))) + struct.pack("Qq", x.data_ptr(), stride // 8)
    return ctypes.create_string_buffer(packed, 192)


def forward(
    inputs: Sequence[Any],
    out: Tensor,
    lse: Tensor,
    scale: float,
    mask: Tensor,
    starts: Tensor,
    blocks: Tensor,
    sizes: Sequence[int],
) -> None:
    (batch, tokens, heads, dim), block = out.shape, sizes[0]
    lists, layout = key_lists(mask, starts, sizes)
    sources = (_source(x, block) for x in inputs[:3])
    arguments = *sources, *inputs[3:], out, lse, tokens, mask.shape[-1], scale * LOG2E, blocks, lists, *layout
    _kernel(out.device, out.dtype, block, dim)((len(blocks), heads, batch), *arguments)
