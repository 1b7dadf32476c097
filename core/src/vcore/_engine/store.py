"""A pipeline's parts over their life: built on the meta device, checked, loaded when wanted, and dropped for room.

The checkpoint's files are the only copy of the base weights. A part that takes turns on the device, or whose merged
LoRAs change, is read from them again, so nothing is ever computed backwards.
"""

import functools
import gc
import itertools
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vcore._engine import loading, memory
from vcore._engine.adapters import Adapters, Changes, changes_of
from vcore._engine.cut_changes import cut_changes
from vcore._engine.offloading import Offloaded
from vcore._engine.on_demand import OnDemand
from vcore._engine.overlay import Overlay
from vcore._engine.placement import Footprint, Placement
from vcore._engine.resolve import Components
from vcore.errors import VcoreError
from vcore.layers import fuse
from vcore.lora import Lora
from vcore.lora._changes import Merge, Target
from vcore.lora._matching import Match, match
from vcore.parallel import world_size
from vcore.parallel.cuts import Cut, cut_of
from vcore.parallel.dims import ParallelDims
from vcore.parallel.groups import ALONE, Group
from vcore.parallel.sharding import Shard
from vcore.parallel.tensor import TensorParallel
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.stage import check_wiring
from vcore.transform import Change, Transform, load_transformed, make_transform
from vcore.weights import read_parameter

log = logging.getLogger("vcore")


@dataclass
class Loaded:
    """A part is not dropped for room while stages hold it, or once it has been `lent` to the user, who may alter it."""

    value: Any
    offloaded: Offloaded | None = None
    holders: int = 0
    lent: bool = False
    overlay: Overlay | None = None
    applied: ExitStack | None = None

    @property
    def streamed(self) -> int:
        """How many of its blocks lie on the host."""
        return self.offloaded.count if self.offloaded else 0


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


def _verify(stamps: Mapping[Path, tuple[int, int] | None]) -> None:
    for path, stamp in stamps.items():
        if _stamp(path) != stamp:
            raise VcoreError(f"{path} has changed or gone since the model was loaded. Load the model again")


class Store:
    def __init__(self, components: Components) -> None:
        self._components, self._runtime = components, components.runtime
        self._checkpoint, self._stages = components.model.checkpoint, components.stages
        self._transforms = components.transforms.values()
        self._ranks, self._cuts = ParallelDims(), dict[str, dict[str, Cut]]()
        self._fresh = self._build()
        loading.check_single_files(self._fresh, self._checkpoint, components.options)
        self.names = tuple(self._fresh)
        self.fused = loading.wants_fusing(components.options.kernels, self._fresh, self._runtime)
        self.shards = 0
        self.targets = {name: Target.of(part) for name, part in loading.dits(self._fresh).items()}
        self.changes: Changes = {}
        fixed = {name for part in loading.dits(self._fresh).values() for name in part.left_in_files()}
        self.adapters = Adapters(self.targets, fixed)
        self._unmerged: Sequence[Match] = ()
        self._adapting: Changes = {}
        # Quantised files are widened once if all weights then take half of the device, and else for each product.
        self._has_room, self._rewritten = True, set[str]()
        self._measure_all()
        self.limit: int | None = None
        self._mesh: Callable[[], Any] | None = None
        self._loaded: dict[str, Loaded] = {}
        self._offloaded: dict[str, Offloaded] = {}
        self._stamps: dict[str, dict[Path, tuple[int, int] | None]] = {}
        self._fetched: set[str] = set()
        self._started: set[str] = set()

    def _build(self) -> dict[str, Part]:
        parts = loading.build_parts(self._components)
        check_wiring(self._stages, parts)
        parts = {name: part for name, part in parts.items() if any(name in stage.uses for stage in self._stages)}
        self._cut(parts)
        return parts

    def _measure_all(self) -> None:
        options, self._has_room = self._components.options, True
        wide = sum(part.total for part in self._measure(self._fresh).values())
        room = memory.capacity(self._runtime.device, options.max_memory)
        self._has_room = options.placement not in ("turns", "streamed") and 2 * wide <= room
        self.footprints = self._measure(self._fresh)

    @property
    def shardable(self) -> bool:
        return all(transform.shardable for transform in self._transforms)

    @property
    def most_tensor_ranks(self) -> int:
        """How many ranks the DiTs' layers could be split over."""
        dits = loading.dits(self._fresh).values()
        return min((TensorParallel(x.module, ALONE, x.tensor_plan).most_ranks for x in dits), default=1)

    def split(self, ranks: ParallelDims) -> None:
        """From now on the DiTs load in slices for `tp_size` ranks, and other parts with a plan for all of a video's."""
        if ranks.tp_size > 1 and not self.targets:
            raise VcoreError("this model has no DiT to split, so leave out tp_size")
        self._ranks = ranks
        self._cut(self._fresh)
        self._measure_all()

    def _cut(self, parts: Mapping[str, Part]) -> None:
        if (ranks := self._ranks).size == 1 or not self.shardable:
            return
        tensor, everyone = Group(0, ranks.tp_size), Group(0, ranks.size // ranks.dp_size)
        if ranks.size == world_size():  # And not a plan for ranks that have yet to start.
            tensor, everyone = ranks.tensor, ranks.everyone
        for name, part in parts.items():
            if isinstance(part, Weights) and (group := tensor if name in self.targets else everyone).size > 1:
                if type(part).load is not Weights.load:
                    if name in self.targets:
                        raise VcoreError("this model loads its DiT by itself, so leave out tp_size")
                    continue
                part.split(group)
                self._cuts[name] = {n: cut for n, x in part.module.named_parameters() if (cut := cut_of(x))}

    def _on_rank(self, name: str, changes: Sequence[Change]) -> Sequence[Change]:
        """What changes do to this rank's slices of a DiT."""

        @functools.cache
        def files() -> Any:
            return loading.dits(loading.build_parts(self._components))[name]

        def read(ours: str) -> torch.Tensor:
            whole, stored = files(), files().stored(self._checkpoint)
            pieces = whole.naming(stored).pieces(own := dict(whole.module.named_parameters()))
            return read_parameter(ours, own[ours], pieces, stored, self._runtime.device, torch.float32)

        return cut_changes(changes, self._cuts[name], read) if name in self._cuts else changes

    def _unloaded(self, names: Collection[str]) -> dict[str, Part]:
        """Loading uses a part up, so a second time needs a new one."""
        if any(name not in self._fresh for name in names):
            self._fresh = self._build() | self._fresh
        parts = {name: self._fresh[name] for name in names}
        fetched = {name: part for name, part in parts.items() if name in self._fetched}
        dropped = loading.drop_absent_weights(fetched, self._components, self.changes)
        if dropped and self._started.isdisjoint(fetched):
            log.warning(self._components.backend.without_weights)
            self.footprints |= self._measure(fetched)
        return parts

    def build_ahead(self, names: Iterable[str]) -> None:
        """Build those that must load again. That may take a second, but needs no device, which can work meanwhile."""
        self._unloaded([name for name in names if name in self._started and name not in self._loaded])

    def _measure(self, parts: Mapping[str, Part]) -> dict[str, Footprint]:
        sizes = {
            name: loading.footprint(part, self._runtime, [*self._keeping(name, part), *self._users(name, part)])
            for name, part in parts.items()
            if isinstance(part, Weights)
        }
        return {
            name: size.sharded(self.shards) if self.shards and size.is_dit else size for name, size in sizes.items()
        }

    def shard(self, ranks: ParallelDims) -> None:
        """From now on the DiTs load in shards."""
        self.shards, self._mesh = ranks.sp_size, ranks.shard_mesh
        self.footprints |= self._measure(self._fresh)

    def _users(self, name: str, part: Weights) -> list[Transform]:
        """The user's transforms, as they apply to a part."""
        if name in self.targets:
            return list(self._transforms)
        if part.transform:
            return [make_transform(part.transform)]
        return [own for x in self._transforms if part.encodes_text and (own := x.for_text_encoder())]

    def _merged(self, name: str) -> Sequence[Change]:
        return self._on_rank(name, self.changes.get(name, ()))

    def _keeping(self, name: str, part: Weights) -> list[Transform]:
        """What loads a quantised file's blocks as they are. A quantiser gets them so, to spare a second rounding."""
        users, stored = self._users(name, part), {}
        wanted = all(x.takes_packed for x in users) if users else not self._has_room
        if wanted and part.named_blocks() and type(part).load is Weights.load:
            with suppress(VcoreError):  # The files may not have been fetched yet, and their check comes later.
                stored = dict(part.stored(self._checkpoint))
        packings = (x.packing for x in stored.values() if x.packing and not (part.finish and name in self.targets))
        found = (packing.keep(part, stored, self._merged(name), self._runtime) for packing in packings)
        if (keeping := list(itertools.islice(filter(None, found), 1))) or users:
            self._rewritten.add(name)
        return keeping

    def _transforms_of(self, name: str, part: Weights) -> list[Transform]:
        keeping, merged, sharding = self._keeping(name, part), self._merged(name), []
        if part.on_demand:
            verify = functools.partial(_verify, self._stamps.get(name, {}))
            keeping.append(OnDemand(part, self._checkpoint, self._runtime, merged, verify))
        changes = [x for x in merged if not any(x.name in keeper.reads for keeper in keeping)]
        merging = [Merge(changes, part, self._runtime)] if changes else []
        if part._split:
            _ = self._ranks.everyone  # It refuses ranks that do not run.
        if self._mesh and name in self.targets:
            sharding = [Shard(self._mesh(), self._runtime.dtype, next(iter(part.named_blocks().values())))]
        return [*merging, *keeping, *self._users(name, part), *sharding]

    def rewrites(self, name: str) -> bool:
        """Whether a part's weights are merged, transformed or widened."""
        return bool(self.changes.get(name)) or name in self._rewritten

    @property
    def lent(self) -> frozenset[str]:
        return frozenset(name for name in self.footprints if name in self._loaded and self._loaded[name].lent)

    @property
    def held(self) -> int:
        """The bytes of weights that are on the device now."""
        parts = {name: loaded for name, loaded in self._loaded.items() if name in self.footprints}
        return sum(
            self.footprints[n].on_device(x.streamed) + (x.overlay.nbytes if x.overlay else 0) for n, x in parts.items()
        )

    def check(self, names: Collection[str], kind: type = Part) -> None:
        """Fetch the files of parts that have not started, and refuse any that are damaged or do not fit."""
        names = [name for name in names if name not in self._started]
        unfetched = self._unloaded([name for name in names if name not in self._fetched])
        patterns = {name: part.files(self._checkpoint) for name, part in unfetched.items()}
        for name, part in unfetched.items():  # A wrong file of the user's should not cost a long download.
            if self._checkpoint.hub_id and isinstance(part, Weights) and not patterns[name]:
                self._fetched.add(name)
                self._unloaded([name])[name].check(self._checkpoint)
        self._checkpoint.fetch([pattern for own in patterns.values() for pattern in own])
        self._fetched |= unfetched.keys()
        self.footprints |= self._measure(unfetched) if self._checkpoint.hub_id else {}  # They may prove to be packed.
        for name, part in self._unloaded(names).items():
            if isinstance(part, kind):
                part.check(self._checkpoint)
            if isinstance(part, Weights):
                self._stamps[name] = {path: _stamp(path) for path in self._files(part)}

    def _files(self, part: Weights) -> set[Path]:
        if type(part).load is Weights.load:
            return {tensor.path for tensor in part.stored(self._checkpoint).values()}
        # A part that loads itself may have files of any format.
        return {path for pattern in part.files(self._checkpoint) for path in self._checkpoint.folder.glob(pattern)}

    @contextmanager
    def working(self, doing: str) -> Iterator[None]:
        with self._runtime.current(), memory.limited(self._runtime.device, self.limit), memory.explain_memory(doing):
            yield

    def requested(self, request: Request) -> Changes:
        """What a request's LoRAs do to each DiT, after those of the pipeline's that are not merged."""
        return changes_of([*self._unmerged, *self.adapters.match(request.lora)], self.targets)

    def _adapt(self, changes: Changes) -> None:
        self._adapting = changes
        for name, loaded in self._loaded.items():
            if loaded.applied:
                loaded.applied.close()
            loaded.applied = None
            if name not in changes:
                continue
            if loaded.overlay and list(map(id, loaded.overlay.source)) != list(map(id, changes[name])):
                loaded.overlay = None
            if changes[name] and not loaded.overlay:
                whole, own = self.targets[name].parameters, self._on_rank(name, changes[name])
                shapes = {**whole, **{n: cut.take(whole[n]) for n, cut in self._cuts.get(name, {}).items()}}
                loaded.overlay = Overlay(loaded.value, own, shapes, self._runtime)
                loaded.overlay.source = changes[name]
            if loaded.overlay:
                loaded.applied = loaded.overlay.apply()

    @contextmanager
    def adapted(self, changes: Changes, names: Collection[str]) -> Iterator[None]:
        """Meanwhile the DiTs among `names` have these changes, also if they have yet to load."""
        before = self._adapting
        try:
            self._adapt({name: own for name, own in changes.items() if name in names})
            yield
        finally:
            self._adapt(before)

    def start(self, names: Collection[str], placement: Placement, report: Callable[[int, int], None]) -> None:
        """Compile the kernels of checked parts, and meanwhile load those that stay on the device."""
        if not (parts := self._unloaded([name for name in names if name not in self._started])):
            return
        without_weights = [name for name, part in parts.items() if not isinstance(part, Weights)]
        wanted = [name for name in parts if name in without_weights or name in placement.staying]

        def load() -> None:
            for name in without_weights:  # Their slow imports, too, leave the compiler time.
                parts[name].check(self._checkpoint)
            for done, name in enumerate(wanted):
                report(done, len(wanted))
                self._load(name, placement)
            if wanted:
                report(len(wanted), len(wanted))

        try:
            self.fused = loading.load_parts(parts, self._components, self.fused, load)
        except BaseException:
            for name in parts.keys() & self._loaded.keys():
                self._drop(name)
            raise
        self._started |= parts.keys()
        for loaded in self._loaded.values():
            if isinstance(loaded.value, nn.Module):
                fuse(loaded.value, self.fused)

    def _load(self, name: str, placement: Placement) -> None:
        _verify(self._stamps.get(name, {}))
        count = placement.streamed.get(name, 0)
        # Taken out until the part is whole, so that a failure leaves nothing half loaded.
        offloaded, part = self._offloaded.pop(name, None), self._unloaded([name])[name]
        del self._fresh[name]
        if name in self._started:  # It may have been built anew, and a part may count on its check coming first.
            part.check(self._checkpoint)
        if isinstance(part, Weights) and not (offloaded and offloaded.count == count):
            offloaded = Offloaded(list(part.named_blocks()), count, self._runtime.device) if count else None
            if count and (size := sum(self.footprints[name].streamed(count))) > (free := memory.host_room()):
                raise VcoreError(
                    f"streaming {name} takes {memory.gib(size)} of host memory; {memory.gib(free)} is free"
                )
        with self.working("loading the weights"), torch.inference_mode(False), torch.no_grad():
            transforms = self._transforms_of(name, part) if isinstance(part, Weights) else []
            transforms += [offloaded] if offloaded else []
            if isinstance(part, Weights) and transforms:
                ready = dict(offloaded.blocks) if offloaded else {}
                value = load_transformed(part, self._checkpoint, self._runtime, transforms, ready)
            else:
                value = part.load(self._checkpoint, self._runtime)
        if isinstance(part, Weights):
            fuse(part.module, self.fused)
        self._loaded[name] = Loaded(value, offloaded)
        self._offloaded |= {name: offloaded} if offloaded else {}
        if self._adapting.get(name):
            self._adapt(self._adapting)

    def _drop(self, name: str) -> None:
        loaded = self._loaded.pop(name)
        if loaded.applied:
            loaded.applied.close()
        loaded.overlay = loaded.applied = None
        if loaded.offloaded:
            loaded.offloaded.stream.rest()
        if self.shards and name in self.targets:
            del loaded
            gc.collect()  # FSDP's hooks refer to their modules.
        elif isinstance(loaded.value, nn.Module) and not loaded.lent and not loaded.holders:
            # A stray reference to one layer must not keep the weights on the device.
            on_host = loaded.offloaded.blocks.values() if loaded.offloaded else ()
            kept = {id(parameter) for block in on_host for parameter in block.parameters()}
            for parameter in loaded.value.parameters():
                parameter.data = (
                    parameter.data if id(parameter) in kept or parameter.is_meta else parameter.new_empty(0)
                )

    def make_room(self, keep: Collection[str] = ()) -> bool:
        """Drop the weights that no stage holds, and say whether there were any."""
        idle = [name for name in self.footprints if name in self._loaded and not self._loaded[name].holders]
        for name in (idle := [name for name in idle if name not in keep and name not in self.lent]):
            self._drop(name)
        if idle and self._runtime.device.type == "cuda":
            torch.cuda.empty_cache()  # The next part's tensors have other sizes, and would be scattered over these.
        return bool(idle)

    def close(self) -> None:
        """Drop every part. They load again if they are wanted."""
        for name in list(self._loaded):
            self._drop(name)
        self._offloaded.clear()
        self._started.clear()
        gc.collect()
        if self._runtime.device.type == "cuda":
            torch.cuda.empty_cache()

    def is_loaded(self, name: str) -> bool:
        return name in self._loaded

    def take(self, name: str, placement: Placement) -> Loaded:
        """A started part, after dropping what the placement has no room for beside it."""
        if name in self.footprints:
            counts = {other: loaded.streamed for other, loaded in self._loaded.items()}
            self.make_room([n for n in (name, *placement.staying) if counts.get(n) == placement.streamed.get(n, 0)])
        if name not in self._loaded:
            self._load(name, placement)
        return self._loaded[name]

    def set_loras(self, loras: Sequence[Lora]) -> tuple[Lora, ...]:
        """Nothing changes unless all of them fit. They come back with the expert that each turned out to be for."""
        matches = [match(x, list(self.targets.values())) if x.merge else self.adapters.match([x])[0] for x in loras]
        changes = changes_of([found for found in matches if found.lora.merge], self.targets)
        affected = [name for name in changes if changes[name] or self.changes.get(name)]
        for name in affected:
            _verify(self._stamps.get(name, {}))
        for name in affected:
            self._offloaded.pop(name, None)
            if name in self._loaded:
                self._drop(name)
        # Whole tensors may give a DiT the backend's weights or take them away, so it is built and checked anew.
        rebuilt = [n for n in affected if any(change.replaces for change in (*changes[n], *self.changes.get(n, ())))]
        self.changes = changes if affected else self.changes
        self._unmerged = [found for found in matches if not found.lora.merge]
        self._fresh = {name: part for name, part in self._fresh.items() if name not in rebuilt}
        self._started.difference_update(rebuilt)
        self.footprints |= self._measure(self._unloaded([n for n in affected if n in (*rebuilt, *self._rewritten)]))
        return tuple(matched.lora for matched in matches)
