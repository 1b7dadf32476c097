"""Attention to several parts of the keys, one at a time, and the merging of their results."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["rows", "parts"])
def _merge(partial_ptr, logs_ptr, out_ptr, rows, parts, DIM: tl.constexpr):
    """The mean of the parts' results, weighted by their sums."""
    batch, channel = tl.program_id(1).to(tl.int64), tl.arange(0, DIM)[None, :]
    row = tl.minimum(tl.program_id(0) * 16 + tl.arange(0, 16), rows - 1)[:, None]
    peak, total = tl.full((16, 1), -float("inf"), tl.float32), tl.zeros((16, 1), tl.float32)
    out = tl.zeros((16, DIM), tl.float32)
    for part in range(parts):
        at = (batch * parts + part) * rows + row
        log = tl.load(logs_ptr + at)
        higher = tl.maximum(peak, log)
        decay, weight, peak = tl.exp2(peak - higher), tl.exp2(log - higher), higher
        out = out * decay + weight * tl.load(partial_ptr + at * DIM + channel).to(tl.float32)
        total = total * decay + weight
    tl.store(out_ptr + (batch * rows + row) * DIM + channel, out * (1 / total))


@contextmanager
def in_parts(out: Tensor, parts: int) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Room for results of [batch, parts, queries, heads, head_dim] and the base-2 logs of their sums, to fill `out`."""
    if parts == 1:
        yield out[:, None], None
        return
    batch, queries, heads, dim = out.shape
    partial = out.new_empty(batch, parts, queries, heads, dim)
    yield partial, (logs := partial.new_empty(partial.shape[:-1], dtype=torch.float32))
    _merge[triton.cdiv(queries * heads, 16), batch](
        partial, logs, out, queries * heads, parts, dim, enable_fp_fusion=True
    )
