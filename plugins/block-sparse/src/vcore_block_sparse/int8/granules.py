"""How the 8-bit kernels find their inputs.

Each tile's keys are cut into granules of 16 slots, and a step of attention takes any few granules. A short granule
has zeros for values, and repeats its last key and then its last group of four. Repeats are rounded as their originals
are, so they cannot change the highest logit. For one head, a granule has:

- keys, int8 [16, head_dim]. Slot 4 g + e is row 8 (e // 2) + 2 g + e % 2, so that a thread's four logits are adjacent
  slots, as the next product wants them. A row's runs of 16 bytes are swizzled: run i lies at i ^ row, modulo their
  number.
- values, bytes of [head_dim, 16].
- notes, [4, 2] words: for each four slots, their float32 scale, and a byte each that is 1 for a real key.
"""

import functools
import itertools
import math

import torch
from torch import Tensor

GRANULE = 16
GROUP = 4
"""The keys that share a scale."""
STEP = 8
"""The granules whose softmax weights share a scale."""
SAMPLE = 256
"""The most keys that the mean is taken of. Softmax ignores any offset, so a rough one will do."""
TINY = 1e-30
"""The least scale."""

Runs = tuple[Tensor | None, int]


def sample_stride(tokens: int) -> int:
    """Odd, so that the sample does not keep to one place in each tile."""
    return -(-tokens // SAMPLE) | 1


@functools.lru_cache(maxsize=64)
def runs(counts: tuple[int, ...], size: int, device: torch.device) -> Tensor:
    """int32 [runs, 3]: the tile, first token and length of each run of up to `size` tokens, for tiles of `counts`."""
    starts = itertools.accumulate(counts, initial=0)
    found = [
        (tile, start + offset, min(size, count - offset))
        for tile, (start, count) in enumerate(zip(starts, counts, strict=False))
        for offset in range(0, count, size)
    ]
    return torch.tensor(found, dtype=torch.int32, device=device)


def run_table(counts: tuple[int, ...], size: int, device: torch.device) -> Runs:
    """`runs` for a kernel, and their number. One tile needs no table, so a CUDA graph can meet a new length."""
    if len(counts) == 1:
        return None, -(-counts[0] // size)
    return (table := runs(counts, size, device)), len(table)


@functools.lru_cache(maxsize=64)
def granule_starts(counts: tuple[int, ...], device: torch.device) -> Tensor:
    """int32 [tiles + 1]: each tile's first granule."""
    starts = itertools.accumulate((-(-count // GRANULE) for count in counts), initial=0)
    return torch.tensor(list(starts), dtype=torch.int32, device=device)


@functools.cache
def hadamard(dim: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """[dim, dim] of 1, -1 and 0: Sylvester's matrix, on each run of the largest power of two that divides `dim`."""
    size, pair = dim & -dim, torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    return functools.reduce(torch.kron, [pair] * int(math.log2(size)), torch.eye(dim // size)).to(device, dtype)
