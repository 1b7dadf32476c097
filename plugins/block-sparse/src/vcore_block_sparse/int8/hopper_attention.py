"""Launches `int8_attention.cu` and `int8_cache.cu`."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from vcore import hopper
from vcore_block_sparse.int8.granules import STEP, granule_starts, run_table
from vcore_block_sparse.int8.parts import in_parts
from vcore_block_sparse.int8.quantise import Packed

SOURCE, CACHE_SOURCE = (Path(__file__).with_name(name) for name in ("int8_attention.cu", "int8_cache.cu"))
# For the queries in a job: the teams in a block, a team's warpgroups and the steps in its ring.
SHAPES = {192: (1, 3, 4), 64: (3, 1, 2)}
# The relative time that a query takes in each, since larger jobs share their keys.
_COSTS = {192: 1.0, 64: 1.12}
# What starting and finishing a job costs, in steps.
_JOB_STEPS = 3
# Caches of up to so many frames share one compiled kernel.
_MOST_PARTS = 64


def recipe(rows: int) -> tuple[Path, int, int, dict[str, int]]:
    """The kernel's source, threads, bytes of shared memory and constants."""
    teams, groups, stages = SHAPES[rows]
    shared_bytes = teams * (stages * (32768 + 288) + groups * 8192)
    return SOURCE, 512, shared_bytes, {"TEAMS": teams, "GROUPS": groups, "STAGES": stages}


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype, rows: int) -> hopper.Kernel:
    source, threads, shared_bytes, constants = recipe(rows)
    return hopper.Kernel(source, device, dtype, threads, shared_bytes, **constants)


@functools.cache
def _cache_kernel(device: torch.device, dtype: torch.dtype, most_parts: int) -> hopper.Kernel:
    _, threads, shared_bytes, constants = recipe(max(SHAPES))
    return hopper.Kernel(CACHE_SOURCE, device, dtype, threads, shared_bytes, MOST_PARTS=most_parts, **constants)


def _blocks(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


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


def _whole_heads(heads: int, jobs_each: int, blocks: int) -> int:
    """Those whose jobs fit in full rounds of the multiprocessors."""
    return heads * jobs_each // blocks * blocks // jobs_each


def _launch(kernel: hopper.Kernel, tensors: Sequence[Tensor | None], numbers: bytes) -> None:
    """`Inputs` has these tensors, a counter of jobs, and the numbers."""
    tensors = [*tensors, torch.zeros(1, dtype=torch.int32, device=kernel.device)]
    pointers = struct.pack(f"{len(tensors)}Q", *(0 if x is None else x.data_ptr() for x in tensors))
    kernel((_blocks(kernel.device), 1, 1), ctypes.create_string_buffer(pointers + numbers + bytes(-len(numbers) % 8)))


def attend(
    packed: Packed,
    counts: tuple[tuple[int, ...], tuple[int, ...]],
    mask: Tensor | None,
    coarse: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    (batch, queries, heads, _), device, tiles, rows = out.shape, out.device, len(counts[1]), _rows(counts[0])
    (runs, count), granules, blocks = run_table(counts[0], rows, device), packed.k.shape[2], _blocks(device)
    parts = _parts(batch * heads * count, -(-granules // STEP), blocks) if mask is None and coarse is None else 1
    tensors = [packed.q, packed.q_scales, packed.k, packed.v, packed.notes, packed.v_ranges, mask]
    tensors += [None if tiles == 1 else granule_starts(counts[1], device), runs, gate, coarse]
    masks, head_masks = (1, 1) if mask is None else mask.shape[:2]
    sizes = batch * heads * parts * count, count, heads, queries, granules, tiles
    strides = head_masks * tiles * (masks > 1), tiles * (head_masks > 1)
    lead = -(-counts[0][-1] // rows) if len(counts[0]) > 1 else 0
    numbers = struct.pack("11i", *sizes, *strides, parts, lead, batch * heads * parts * lead)
    with in_parts(out, parts) as results:
        _launch(_kernel(device, out.dtype, rows), [*tensors, *results], numbers)


def attend_to_cache(packed: Packed, cache: Sequence[Tensor], seen: Sequence[range], out: Tensor) -> None:
    """`cache` holds what `Packed.by_frame` gives."""
    (batch, queries, heads, _), (slots, granules), blocks = out.shape, cache[0].shape[2:4], _blocks(out.device)
    count, most = -(-queries // max(SHAPES)), max(_MOST_PARTS, 1 << (slots - 1).bit_length())
    whole = heads if len(seen) == 1 else _whole_heads(heads, batch * count, blocks)
    jobs = batch * count * (whole + (heads - whole) * len(seen)), batch * count * whole
    bounds = [bound for part in seen for bound in (part.start, part.stop)] + [0, 0] * (most - len(seen))
    numbers = struct.pack(f"9i{2 * most}h", *jobs, count, heads, whole, queries, slots, granules, len(seen), *bounds)
    rest = out.new_empty(batch, queries, heads - whole, out.shape[3])
    with in_parts(rest, len(seen) if whole < heads else 1) as results:
        _launch(_cache_kernel(out.device, out.dtype, most), [packed.q, packed.q_scales, *cache, out, *results], numbers)
    out[:, :, whole:] = rest
