"""Launches `sparse_attention.cu` and `sparse_gradients.cu`. The arguments are those of `triton_attention`."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import Tensor

from vcore import hopper
from vcore_block_sparse.key_lists import key_lists
from vcore_block_sparse.triton_attention import LOG2E

Pass = Literal["forward", "queries", "keys"]


def recipe(name: Pass, block: int, dim: int, stagger: int = 1) -> tuple[Path, int, int, dict[str, int]]:
    """A kernel's source, threads, bytes of shared memory and constants."""
    tile, constants = 2 * block * dim, {"BLOCK": block, "DIM": dim, "STAGGER": stagger}
    if name == "forward":
        return Path(__file__).with_name("sparse_attention.cu"), *hopper.attend_resources(block, dim), constants
    constants["KEYS"] = name == "keys"
    return Path(__file__).with_name("sparse_gradients.cu"), 2 * block, 6 * tile + 16 * block + 128, constants


@functools.cache
def _stagger(device: torch.device, tokens: int, block: int, dim: int) -> int:
    """The blocks that run at once, two on each multiprocessor, if their walks should be staggered; otherwise 1.

    Blocks of 64 are bound by the L2 cache, and a multiprocessor reads through one half of it. Staggering pays once a
    head's keys and values outgrow that half.
    """
    card = torch.cuda.get_device_properties(device)
    return 2 * card.multi_processor_count if block == 64 and 4 * tokens * dim > card.L2_cache_size // 2 else 1


@functools.cache
def _kernel(name: Pass, device: torch.device, dtype: torch.dtype, block: int, dim: int, stagger: int) -> hopper.Kernel:
    source, threads, shared_bytes, constants = recipe(name, block, dim, stagger)
    return hopper.Kernel(source, device, dtype, threads, shared_bytes, **constants)


def _launch(name: Pass, tiled: Sequence[Tensor], others: Sequence[Any], mask: Tensor, *tiling: Any) -> None:
    (batch, tokens, heads, dim), (starts, blocks, sizes) = tiled[0].shape, tiling
    lists, numbers = key_lists(mask, starts, sizes)
    layout = ctypes.create_string_buffer(struct.pack("QQ6i", blocks.data_ptr(), lists.data_ptr(), tokens, *numbers))
    kernel = _kernel(name, lists.device, tiled[0].dtype, sizes[0], dim, _stagger(lists.device, tokens, sizes[0], dim))
    kernel((len(blocks), heads, batch), *(hopper.token_source(x, sizes[0]) for x in tiled), *others, layout)


def forward(inputs: Sequence[Any], out: Tensor, lse: Tensor, scale: float, mask: Tensor, *tiling: Any) -> None:
    _launch("forward", inputs[:3], (*inputs[3:], out, lse, mask.shape[-1], scale * LOG2E), mask, *tiling)


def backward(
    inputs: Sequence[Tensor], out: Tensor, lse: Tensor, grad: Tensor, scale: float, mask: Tensor, *tiling: Any
) -> tuple[Tensor, Tensor, Tensor]:
    (q, k, v), statistics = inputs, lse.new_empty(*lse.shape, 2)
    dq, dk, dv = (torch.empty_like(out) for _ in range(3))
    _launch("queries", (q, grad, k, v), (out, lse, statistics, dq, None, scale * LOG2E), mask, *tiling)
    _launch("keys", (k, v, q, grad), (None, None, statistics, dk, dv, scale * LOG2E), mask.mT, *tiling)
    return dq, dk, dv
