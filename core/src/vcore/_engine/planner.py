"""Estimates a request's memory, and finds it a placement in what is free."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from vcore._engine import memory
from vcore._engine.memory import GIB, gib
from vcore._engine.placement import MemoryEstimate, Placement
from vcore._engine.resolve import Components
from vcore._engine.store import Store
from vcore.errors import VcoreError
from vcore.parallel.dims import ParallelDims
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.stage import FRAMES, Stage, unwrapped

log = logging.getLogger("vcore")

# For cuBLAS's workspaces, an encoder's activations and the allocator's rounding.
_LEAST_WORKING = GIB // 3
# Without fused kernels, each norm makes float32 copies.
_UNFUSED = 1.5
_EXCHANGING = 1.5
# The share of a DiT's working memory that tensor parallelism leaves on every rank: the residual streams and norms.
_UNSPLIT = 0.55


class Planner:
    def __init__(self, runtime: Runtime, mode: str, cap: int | None) -> None:
        self._runtime, self._mode, self._cap = runtime, mode, cap
        self._last: tuple[MemoryEstimate, Placement] | None = None

    def estimate(
        self, request: Request, components: Components, store: Store, stages: Sequence[Stage], ranks: ParallelDims
    ) -> MemoryEstimate:
        model, cached = components.model, components.cache.copies if components.cache else 0
        geometry, itemsize = model.geometry(request), self._runtime.dtype.itemsize
        width = geometry.heads * geometry.head_dim
        elements = (math.prod(geometry.grid) + geometry.text_length) * width
        # Three residual streams in float32, a block's widest moment, and two branches' keys and values of text.
        usual = elements * (12 + 11 * itemsize) + 2048 * geometry.layers * width * itemsize
        known, working = dict(model.working_memory(request, self._runtime)), {}
        for stage in unwrapped(stages):
            known |= stage.working_memory(request, self._runtime)
        for name, part in store.footprints.items():
            size = known.get(name, usual if part.is_dit else 0) * (1 if store.fused else _UNFUSED)
            size *= _UNSPLIT + (1 - _UNSPLIT) / ranks.tp_size if part.is_dit and ranks.tp_size > 1 else 1
            size += 4 * cached * elements if part.is_dit else 0
            # The exchanges around attention hold about half as much again.
            size *= _EXCHANGING / ranks.sp_size if part.is_dit and ranks.sp_size > 1 else 1
            # Merging and quantising hold a block in float32 for a moment.
            size = max(size, 4 * max(part.blocks, default=0) if store.rewrites(name) else 0)
            working[name] = round(size) + (_LEAST_WORKING if self._runtime.device.type == "cuda" else 0)
        used = [[name for name in stage.uses if name in working] for stage in stages]
        for number in range(1, len(stages)):
            used[number] += used[number - 1] if stages[number - 1].overlaps else []
        footprints = {name: store.footprints[name] for parts in (*used, store.lent) for name in parts}
        return MemoryEstimate(footprints, used, working, store.lent)

    def _lack(
        self, components: Components, store: Store, ranks: ParallelDims, parts: int = 1, shards: int = 0
    ) -> float:
        """The bytes that a card lacks for a DiT in `parts` and `shards`. It goes by its size, so that ranks agree."""
        device = self._runtime.device
        card = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else math.inf
        estimate = self.estimate(components.defaults.typical(), components, store, components.stages, ranks)
        room = min(card, self._cap or math.inf) - 2 * memory.overhead(device)
        dits = {name: x.sharded(shards) if shards else x for name, x in estimate.footprints.items() if x.is_dit}
        return max([0, *(part.total / parts + estimate.working[name] - room for name, part in dits.items())])

    def wants_shards(self, components: Components, store: Store, ranks: ParallelDims, parts: int = 1) -> bool:
        """Whether the ranks that share tokens must share the DiT's weights too."""
        if self._mode != "auto" or ranks.sp_size == 1:
            return store.shardable and self._mode == "sharded"
        return store.shardable and self._lack(components, store, ranks, parts) > 0

    def tensor_ranks(self, components: Components, store: Store, ranks: int) -> int:
        """The `tp_size` for so many ranks: of those with which the DiT fits, the one that sends the fewest bytes.

        If there is none, one that fits once its blocks are streamed, as shards cannot be, or else the nearest.
        """
        if components.options.sp_size or self._mode != "auto" or not store.shardable:
            return 1
        if not self._lack(components, store, ParallelDims(sp_size=ranks)):
            return 1
        geometry = components.model.geometry(components.defaults.typical())
        tokens = math.prod(geometry.grid) + geometry.text_length
        stream = tokens * geometry.layers * geometry.heads * geometry.head_dim * self._runtime.dtype.itemsize
        weights = max(part.total for part in store.footprints.values() if part.is_dit)

        def cost(tp: int) -> tuple[float, ...]:
            dims = ParallelDims(sp_size=(sp := ranks // tp), tp_size=tp)
            sharded = self.wants_shards(components, store, dims, tp)
            # A layer has up to three sums, each of which is sent twice, and Ulysses sends four tensors.
            sent = 6 * stream / sp * (1 - 1 / tp) + (4 * stream / ranks + sharded * weights / tp) * (1 - 1 / sp)
            lack = self._lack(components, store, dims, tp, sharded * sp)
            return lack if sharded else self._lack(components, store, dims, geometry.layers * tp), lack, sent

        return min((size for size in range(1, min(ranks, store.most_tensor_ranks) + 1) if ranks % size == 0), key=cost)

    def place(self, estimate: MemoryEstimate, store: Store) -> tuple[Placement, float]:
        """The placement, and the room that it was chosen for."""
        device, held = self._runtime.device, store.held
        room = memory.room(device, self._cap, held)
        if self._cap is not None and device.type == "cuda":
            store.limit = round(
                max(torch.cuda.memory_allocated(device) - held, 0) + self._cap - memory.overhead(device)
            )
        # Free memory wavers, and following it block by block would mean loading them all again.
        if not (
            self._last and self._last[0] == estimate and self._last[1].streamed and estimate.peak(self._last[1]) <= room
        ):
            self._last = estimate, estimate.choose("auto" if store.shards else self._mode, room, device.type == "cuda")
        return self._last[1], room

    def check(self, estimate: MemoryEstimate, placement: Placement, room: float, stages: Sequence[Stage]) -> None:
        """Refuse what cannot fit under the cap, and warn of what may not fit."""
        device = self._runtime.device
        if (peak := estimate.peak(placement)) <= room:
            return
        # A GPU enforces the cap itself. So there, a generous estimate or a decoder that may yet be tiled gets its try.
        decoders = {name for stage in stages if FRAMES in stage.provides for name in stage.uses}
        hopeful = replace(estimate, working={n: size // 2 for n, size in estimate.working.items() if n not in decoders})
        least = (hopeful if device.type == "cuda" else estimate).peak(placement) + memory.overhead(device)
        kind = estimate.kind(placement)
        needs = f"this video needs about {gib(peak + memory.overhead(device))} with the placement {kind}"
        if self._cap is not None and least > self._cap:
            raise VcoreError(f"{needs}, and max_memory is {gib(self._cap)}. Try a smaller video or model")
        log.warning(f"{needs}, and may not fit in {gib(room + memory.overhead(device))}")

    def describe(self, estimate: MemoryEstimate, placement: Placement, room: float) -> dict[str, Any]:
        def size(value: float) -> float:
            return float(f"{value / GIB:.3g}")

        overhead, parts = memory.overhead(self._runtime.device), {}
        for name, part in estimate.footprints.items():
            parts[name] = {
                "weights_gib": size(part.total),
                "working_gib": size(estimate.working[name]),
                "stays": name in placement.staying,
                **({"streamed_blocks": placement.streamed[name]} if name in placement.streamed else {}),
            }
        return {
            "placement": estimate.kind(placement),
            "estimate_gib": size(estimate.peak(placement) + overhead),
            "available_gib": None if room == math.inf else size(room + overhead),
            "pinned_host_gib": size(estimate.on_host(placement)),
            "parts": parts,
        }
