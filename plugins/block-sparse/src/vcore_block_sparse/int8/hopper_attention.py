"""Launches `int8_attention.cu`."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore import hopper
from vcore_block_sparse.int8.granules import STEP, granule_starts, run_table
from vcore_block_sparse.int8.parts import alike, in_parts
from vcore_block_sparse.int8.quantise import Packed

SOURCE = Path(__file__).with_name("int8_attention.cu")
# For the queries in a job: the teams in a block, a team's warpgroups and the steps in its ring.
SHAPES = {192: (1, 3, 4), 64: (3, 1, 2)}
# The relative time that a query takes in each, since larger jobs share their keys.
_COSTS = {192: 1.0, 64: 1.12}
# What starting and finishing a job costs, in steps.
_JOB_STEPS = 3


def recipe(rows: int, cached: bool = False) -> tuple[Path, int, int, dict[str, int]]:
    """The kernel's source, threads, bytes of shared memory and constants."""
    teams, groups, stages = SHAPES[rows]
    shared_bytes = teams * (stages * (32768 + 288) + groups * 8192)
    return SOURCE, 512, shared_bytes, {"TEAMS": teams, "GROUPS": groups, "STAGES": stages, "CACHED": cached}


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype, rows: int, cached: bool) -> hopper.Kernel:
    source, threads, shared_bytes, constants = recipe(rows, cached)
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


def _blocks(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def _launch(rows: int, tensors: Sequence[Tensor | None], out: Tensor, logs: Tensor | None, *rest: Any) -> None:
    """The fields of `Inputs`, but for its counter. Those of a cache may be left out."""
    counter, cached = torch.zeros(1, dtype=torch.int32, device=out.device), len(rest) > 11
    fields = [x.data_ptr() if isinstance(x, Tensor) else x or 0 for x in (*tensors, out, logs, counter, *rest)]
    inputs = struct.pack("14Q11iQ4i" if cached else "14Q11i28x", *fields)
    _kernel(out.device, out.dtype, rows, cached)((_blocks(out.device), 1, 1), ctypes.create_string_buffer(inputs))


def attend(
    packed: Packed,
    counts: tuple[tuple[int, ...], tuple[int, ...]],
    mask: Tensor | None,
    coarse: Tensor | None,
    gate: Tensor | None,
    out: Tensor,
) -> None:
    (batch, queries, heads, _), device, tiles, rows = out.shape, out.device, len(counts[1]), _rows(counts[0])
    (runs, count), granules, plain = run_table(counts[0], rows, device), packed.k.shape[2], mask is coarse is None
    parts = _parts(batch * heads * count, -(-granules // STEP), _blocks(device)) if plain else 1
    tensors = [packed.q, packed.q_scales, packed.k, packed.v, packed.notes, packed.v_ranges, mask]
    tensors += [None if tiles == 1 else granule_starts(counts[1], device), runs, gate, coarse]
    masks, head_masks = (1, 1) if mask is None else mask.shape[:2]
    sizes = batch * heads * parts * count, count, heads, queries, granules, tiles
    strides = head_masks * tiles * (masks > 1), tiles * (head_masks > 1)
    lead = -(-counts[0][-1] // rows) if len(counts[0]) > 1 else 0
    with in_parts(out, parts) as results:
        _launch(rows, tensors, *results, *sizes, *strides, parts, lead, batch * heads * parts * lead)


def attend_to_cache(packed: Packed, cache: Sequence[Tensor], seen: Sequence[range], out: Tensor) -> None:
    """`cache` holds what `Packed.by_frame` gives."""
    (batch, queries, heads, _), (slots, granules), rows = out.shape, cache[0].shape[2:4], max(SHAPES)
    count = -(-queries // rows)
    with in_parts(out, len(seen)) as (partial, logs):
        for group in alike(seen):
            number, first = group[0]
            *stored, means = (x[:, :, first.start] for x in cache)
            tensors = packed.q, packed.q_scales, *stored, *[None] * 5
            results = partial[:, number], None if logs is None else logs[:, number]
            sizes = batch * heads * len(group) * count, count, heads, queries, slots * granules, 1, 0, 0, len(group)
            _launch(rows, tensors, *results, *sizes, 0, 0, means, slots, len(first), len(first) * granules, len(seen))
