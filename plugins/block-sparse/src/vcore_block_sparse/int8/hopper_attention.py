"""Launches `int8_attention.cu`."""

import ctypes
import functools
import struct
from pathlib import Path

import torch
from torch import Tensor

from vcore import hopper
from vcore_block_sparse.int8.granules import granule_starts, run_table
from vcore_block_sparse.int8.quantise import Packed

SOURCE = Path(__file__).with_name("int8_attention.cu")
# For the queries in a job: the teams in a block, a team's warpgroups and the steps in its ring.
SHAPES = {192: (1, 3, 4), 128: (1, 2, 4), 64: (3, 1, 2)}
# The relative time that a query takes in each, since larger jobs share their keys.
_COSTS = {192: 1.0, 128: 1.15, 64: 1.25}


def recipe(rows: int) -> tuple[Path, int, int, dict[str, int]]:
    """The kernel's source, threads, bytes of shared memory and constants."""
    teams, groups, stages = SHAPES[rows]
    shared_bytes = teams * (stages * (32768 + 288) + groups * 8192)
    return SOURCE, 128 * (teams * groups + 1), shared_bytes, {"TEAMS": teams, "GROUPS": groups, "STAGES": stages}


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


def attend(
    packed: Packed,
    counts: tuple[tuple[int, ...], tuple[int, ...]],
    mask: Tensor | None,
    coarse: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    (batch, queries, heads, _), device, tiles, rows = out.shape, out.device, len(counts[1]), _rows(counts[0])
    (jobs, count), counter = run_table(counts[0], rows, device), torch.zeros(1, dtype=torch.int32, device=device)
    tensors = [packed.q, packed.q_scales, packed.k, packed.v, packed.notes, packed.v_ranges, mask]
    tensors += [None if tiles == 1 else granule_starts(counts[1], device), jobs, gate, coarse, out, counter]
    masks, head_masks = (1, 1) if mask is None else mask.shape[:2]
    sizes = batch * heads * count, count, heads, queries, packed.k.shape[2], tiles
    strides = head_masks * tiles * (masks > 1), tiles * (head_masks > 1)
    inputs = struct.pack("13Q8i", *(0 if x is None else x.data_ptr() for x in tensors), *sizes, *strides)
    blocks = torch.cuda.get_device_properties(device).multi_processor_count
    _kernel(device, out.dtype, rows)((blocks, 1, 1), ctypes.create_string_buffer(inputs))
