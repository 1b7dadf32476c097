"""A pipeline's parts over their life: built on the meta device, checked, loaded when wanted, and dropped for room.

The checkpoint's files are the only copy of the base weights. A part that takes turns on the device, or whose LoRAs
change, is read from them again, so nothing is ever computed backwards.
"""

import gc
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch
from torch import nn

from vcore import _loading, _memory
from vcore._placement import Footprint, Placement
from vcore._streaming import BlockStream
from vcore.attention import AttentionBackend
from vcore.errors import VcoreError
from vcore.layers import fuse
from vcore.lora import Lora
from vcore.lora._changes import Change, Target
from vcore.lora._matching import match
from vcore.model import Model
from vcore.parallel import sharding
from vcore.parts import DiT, Part, Weights
from vcore.runtime import Runtime
from vcore.stage import Stage, check_wiring

log = logging.getLogger("vcore")


@dataclass
class Loaded:
    """A part is not dropped for room while stages hold it, or once it has been `lent` to the user, who may alter it."""

    value: Any
    parked: _loading.Parked | None = None
    holders: int = 0
    lent: bool = False

    @property
    def streamed(self) -> int:
        """How many of its blocks lie on the host."""
        return self.parked.count if self.parked else 0


def _stamp(path: Path) -> tuple[int, int] | None:
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


class Store:
    def __init__(
        self,
        model: Model,
        backend: AttentionBackend,
        runtime: Runtime,
        stages: Sequence[Stage],
        kernels: str,
        fp8: bool,
    ) -> None:
        self._model, self._backend, self._runtime, self._kernels, self._fp8 = model, backend, runtime, kernels, fp8
        self._checkpoint, self._stages = model.checkpoint, stages
        self._fresh = self._build()
        self.names = tuple(self._fresh)
        self.fused = _loading.wants_fusing(kernels, self._fresh, runtime)
        self.shards = 0
        self.footprints = self._measure(self._fresh)
        self.targets = {name: Target.of(part) for name, part in _loading.dits(self._fresh).items()}
        self.changes: Mapping[str, Sequence[Change]] = {}
        self.limit: int | None = None
        self._mesh: Callable[[], Any] | None = None
        self._loaded: dict[str, Loaded] = {}
        self._parked: dict[str, _loading.Parked] = {}
        self._stamps: dict[str, dict[Path, tuple[int, int] | None]] = {}
        self._fetched: set[str] = set()
        self._started: set[str] = set()

    def _build(self) -> dict[str, Part]:
        parts = _loading.build_parts(self._model, self._backend, self._runtime, self._fp8)
        check_wiring(self._stages, parts)
        return {name: part for name, part in parts.items() if any(name in stage.uses for stage in self._stages)}

    def _unloaded(self, names: Collection[str]) -> dict[str, Part]:
        """Loading uses a part up, so a second time needs a new one."""
        if any(name not in self._fresh for name in names):
            self._fresh = self._build() | self._fresh
        parts = {name: self._fresh[name] for name in names}
        fetched = {name: part for name, part in parts.items() if name in self._fetched}
        dropped = _loading.drop_absent_weights(fetched, self._backend, self._checkpoint, self.changes)
        if dropped and self._started.isdisjoint(fetched):
            log.warning(self._backend.without_weights)
            self.footprints |= self._measure(fetched)
        return parts

    def _measure(self, parts: Mapping[str, Part]) -> dict[str, Footprint]:
        sizes = {n: _loading.footprint(p, self._runtime, self._fp8) for n, p in parts.items() if isinstance(p, Weights)}
        return {
            name: size.sharded(self.shards) if self.shards and size.is_dit else size for name, size in sizes.items()
        }

    def shard(self, ranks: int, mesh: Callable[[], Any]) -> None:
        """From now on the DiTs load in shards."""
        self.shards, self._mesh = ranks, mesh
        self.footprints |= self._measure(self._fresh)

    def _load_sharded(self, part: Weights, changes: Sequence[Change], mesh: Any) -> nn.Module:
        # The first block stays whole, as when streaming: TeaCache's signal may come from its layers.
        first, dtype = cast(DiT, part.module).repeated_blocks()[0], self._runtime.dtype

        def shard(block: nn.Module) -> None:
            if block is not first:
                sharding.shard(block, [p for p in block.parameters() if p.dtype == dtype], mesh, dtype)

        module = _loading.load_in_blocks(part, self._checkpoint, self._runtime, changes, False, None, shard)
        sharding.join_shards(module, mesh, dtype)
        return module

    def rewrites(self, name: str) -> bool:
        """Whether a DiT's weights are merged or quantised as they load."""
        return bool(self.changes.get(name)) or (self._fp8 and name in self.targets)

    @property
    def lent(self) -> frozenset[str]:
        return frozenset(name for name in self.footprints if name in self._loaded and self._loaded[name].lent)

    @property
    def held(self) -> int:
        """The bytes of weights that are on the device now."""
        return sum(self.footprints[n].on_device(x.streamed) for n, x in self._loaded.items() if n in self.footprints)

    def check(self, names: Collection[str], kind: type = Part) -> None:
        """Fetch the files of parts that have not started, and refuse any that are damaged or do not fit."""
        names = [name for name in names if name not in self._started]
        unfetched = self._unloaded([name for name in names if name not in self._fetched])
        self._checkpoint.fetch([pattern for part in unfetched.values() for pattern in part.files(self._checkpoint)])
        self._fetched |= unfetched.keys()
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
        with self._runtime.current(), _memory.limited(self._runtime.device, self.limit), _memory.explain_memory(doing):
            yield

    def start(self, names: Collection[str], placement: Placement) -> None:
        """Compile the kernels of checked parts, and meanwhile load those that stay on the device."""
        if not (parts := self._unloaded([name for name in names if name not in self._started])):
            return
        without_weights = [name for name, part in parts.items() if not isinstance(part, Weights)]

        def load() -> None:
            for name in without_weights:  # Their slow imports, too, leave the compiler time.
                parts[name].check(self._checkpoint)
            for name in (name for name in parts if name in without_weights or name in placement.staying):
                self._load(name, placement)

        try:
            self.fused = _loading.load_parts(parts, self._backend, self._runtime, self._kernels, self.fused, load)
        except BaseException:
            for name in parts.keys() & self._loaded.keys():
                self._drop(name)
            raise
        self._started |= parts.keys()
        for loaded in self._loaded.values():
            if isinstance(loaded.value, nn.Module):
                fuse(loaded.value, self.fused)

    def _verify(self, name: str) -> None:
        for path, stamp in self._stamps.get(name, {}).items():
            if _stamp(path) != stamp:
                raise VcoreError(f"{path} has changed or gone since the model was loaded. Load the model again")

    def _load(self, name: str, placement: Placement) -> None:
        self._verify(name)
        count, changes = placement.streamed.get(name, 0), self.changes.get(name, ())
        # Taken out until the part is whole, so that a failure leaves nothing half loaded.
        parked, part = self._parked.pop(name, None), self._unloaded([name])[name]
        del self._fresh[name]
        if name in self._started:  # It may have been built anew, and a part may count on its check coming first.
            part.check(self._checkpoint)
        if not (parked and parked.count == count):
            parked = _loading.Parked(count, BlockStream(self._runtime.device)) if count else None
            if count and (size := sum(self.footprints[name].streamed(count))) > (free := _memory.host_room()):
                raise VcoreError(
                    f"streaming {name} takes {_memory.gib(size)} of host memory; {_memory.gib(free)} is free"
                )
        fp8 = self._fp8 and name in self.targets
        with self.working("loading the weights"), torch.inference_mode(False), torch.no_grad():
            if isinstance(part, Weights) and self._mesh and name in self.targets:
                value = self._load_sharded(part, changes, self._mesh())
            elif isinstance(part, Weights) and (parked or self.rewrites(name)):
                value = _loading.load_in_blocks(part, self._checkpoint, self._runtime, changes, fp8, parked)
            else:
                value = part.load(self._checkpoint, self._runtime)
        if isinstance(part, Weights):
            fuse(part.module, self.fused)
        self._loaded[name] = Loaded(value, parked)
        self._parked |= {name: parked} if parked else {}

    def _drop(self, name: str) -> None:
        loaded = self._loaded.pop(name)
        if loaded.parked:
            loaded.parked.stream.rest()
        if self.shards and name in self.targets:
            del loaded
            gc.collect()  # FSDP's hooks refer to their modules.
        elif isinstance(loaded.value, nn.Module) and not loaded.lent and not loaded.holders:
            # A stray reference to one layer must not keep the weights on the device.
            kept = {
                id(p) for block in (loaded.parked.blocks.values() if loaded.parked else ()) for p in block.parameters()
            }
            for parameter in loaded.value.parameters():
                parameter.data = parameter.data if id(parameter) in kept else parameter.new_empty(0)

    def make_room(self, keep: Collection[str] = ()) -> bool:
        """Drop the weights that no stage holds, and say whether there were any."""
        idle = [name for name in self.footprints if name in self._loaded and not self._loaded[name].holders]
        for name in (idle := [name for name in idle if name not in keep and name not in self.lent]):
            self._drop(name)
        if idle and self._runtime.device.type == "cuda":
            torch.cuda.empty_cache()  # The next part's tensors have other sizes, and would be scattered over these.
        return bool(idle)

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
        changes: dict[str, list[Change]] = {name: [] for name in self.targets}
        matches = [match(lora, list(self.targets.values())) for lora in loras]
        for matched in matches:
            for name, found in zip(self.targets, matched.changes, strict=True):
                changes[name] += [change for change in found if change.scale]
        affected = [name for name in changes if changes[name] or self.changes.get(name)]
        for name in affected:
            self._verify(name)
        for name in affected:
            self._parked.pop(name, None)
            if name in self._loaded:
                self._drop(name)
        # Whole tensors may give a DiT the backend's weights or take them away, so it is built and checked anew.
        rebuilt = [n for n in affected if any(change.replaces for change in (*changes[n], *self.changes.get(n, ())))]
        self.changes = changes if affected else self.changes
        self._fresh = {name: part for name, part in self._fresh.items() if name not in rebuilt}
        self._started.difference_update(rebuilt)
        self.footprints |= self._measure(self._unloaded(rebuilt))
        return tuple(matched.lora for matched in matches)
