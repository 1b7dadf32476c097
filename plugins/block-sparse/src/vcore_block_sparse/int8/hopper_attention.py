"""Launches `int8_attention.cu`, and merges its parts."""

import ctypes
import functools
import struct
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from vcore import hopper
from vcore_block_sparse.int8.granules import STEP, granule_starts, run_table
from vcore_block_sparse.int8.quantise import Packed

SOURCE = Path(__file__).with_name("int8_attention.cu")
# For the queries in a job: the teams in a block, a team's warpgroups and the steps in its ring.
SHAPES = {192: (1, 3, 4), 64: (3, 1, 2)}
# The relative time that a query takes in each, since larger jobs share their keys.
_COSTS = {192: 1.0, 64: 1.12}
# What starting and finishing a job costs, in steps.
_JOB_STEPS = 3


def recipe(rows: int) -> tuple[Path, int, int, dict[str, int]]:
    """The kernel's source, threads, bytes of shared memory and constants."""
    teams, groups, stages = SHAPES[rows]
    shared_bytes = teams * (stages * (32768 + 288) + groups * 8192)
    return SOURCE, 512, shared_bytes, {"TEAMS": teams, "GROUPS": groups, "STAGES": stages}


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype, rows: int) -> hopper.Kernel:
    source, threads, shared_bytes, constants = recipe(rows)
    return hopper.Kernel(source, device, dtype, threads, shared_bytes, **constants)


@functools.lru_cache(maxsize=64)
def _rows(counts: tuple[int, ...]) -> int:
    """The size of job that wastes the least on tiles of these sizes. Dense attention is one tile."""
    if len(counts) == 1:
        return max(SHAPES)
    return min(SHAPES, key=lambda rows: _COSTS[rows] * rows * sum(-(-count // rows) for count in counts))


@functools.lru_cache(maxsize=64)
def _parts(jobs: int, steps: int, blocks: int) -> int:
    """Into how many parts to cut the keys, so that few multiprocessors idle in the last round of jobs."""
    return min(range(1, min(steps, 4) + 1), key=lambda n: -(-jobs * n // blocks) * (steps / n + _JOB_STEPS * min(n, 2)))


def attend(
    packed: Packed,
    counts: tuple[tuple[int, ...], tuple[int, ...]],
    mask: Tensor | None,
    coarse: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    (batch, queries, heads, dim), device, tiles, rows = out.shape, out.device, len(counts[1]), _rows(counts[0])
    (runs, count), counter = run_table(counts[0], rows, device), torch.zeros(1, dtype=torch.int32, device=device)
    blocks, granules = torch.cuda.get_device_properties(device).multi_processor_count, packed.k.shape[2]
    parts = _parts(batch * heads * count, -(-granules // STEP), blocks) if mask is None and coarse is None else 1
    partial = out if parts == 1 else out.new_empty(batch, parts, queries, heads, dim)
    logs = None if parts == 1 else partial.new_empty(partial.shape[:-1], dtype=torch.float32)

    tensors = [packed.q, packed.q_scales, packed.k, packed.v, packed.notes, packed.v_ranges, mask]
    tensors += [None if tiles == 1 else granule_starts(counts[1], device), runs, gate, coarse, partial, logs, counter]
    masks, head_masks = (1, 1) if mask is None else mask.shape[:2]
    sizes = batch * heads * parts * count, count, heads, queries, granules, tiles
    strides = head_masks * tiles * (masks > 1), tiles * (head_masks > 1)
    lead = -(-counts[0][-1] // rows) if len(counts[0]) > 1 else 0
    numbers = *sizes, *strides, parts, lead, batch * heads * parts * lead
    inputs = struct.pack("14Q11i4x", *(0 if x is None else x.data_ptr() for x in tensors), *numbers)
    _kernel(device, out.dtype, rows)((blocks, 1, 1), ctypes.create_string_buffer(inputs))
    if logs is not None:
        _merge[triton.cdiv(queries * heads, 16), batch](
            partial, logs, out, queries * heads, parts, dim, enable_fp_fusion=True
        )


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
