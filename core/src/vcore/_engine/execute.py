"""Runs one request through the stages, checking and timing them."""

import dataclasses
import itertools
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vcore._engine.plan import RequestPlan, output_names
from vcore._engine.resolve import Components
from vcore._engine.store import Loaded, Store
from vcore.attention import Attention, Case, Geometry, Plan
from vcore.errors import Cancelled, CheckFailed, Problem, VcoreError
from vcore.latents import VIDEO
from vcore.live import Live
from vcore.media.sound import Sound
from vcore.model import Model
from vcore.sampling import Noise, latents_field
from vcore.stage import FRAMES, LATENTS, SOUND, Field, Frames, Progress, Stage, State, T

Callback = Callable[[Progress], object]


def report(problems: Iterable[Problem], stage: str) -> None:
    if found := [dataclasses.replace(problem, stage=problem.stage or stage) for problem in problems]:
        raise CheckFailed(found)


def live_of(model: Model) -> Live:
    if (live := model.live()) is None:
        raise VcoreError(f"{model.checkpoint.name} makes a clip in one piece. Only a causal model's streams are live")
    return live


class StepChecks:
    """Verdicts that the device has yet to reach, read in order and only once they have arrived."""

    def __init__(self) -> None:
        self._waiting: deque[tuple[Tensor, torch.cuda.Event | None, Problem]] = deque()

    def add(self, passed: Tensor, problem: Problem) -> None:
        arrived = None
        if passed.is_cuda:
            passed, arrived = passed.to("cpu", non_blocking=True), torch.cuda.Event()
            arrived.record()
        self._waiting.append((passed, arrived, problem))

    def read(self, wait: bool) -> None:
        while self._waiting:
            passed, arrived, problem = self._waiting[0]
            if arrived and not arrived.query():
                if not wait:
                    return
                arrived.synchronize()
            self._waiting.popleft()
            if not passed:
                raise CheckFailed([problem])


def _output(key: Field[Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        value = (value.float() if value.dtype == torch.bfloat16 else value).numpy(force=True)
    if not isinstance(value, kind := Sound if key == SOUND else np.ndarray):
        raise VcoreError(f"the output {key.name!r} must be a {kind.__name__}, not {type(value).__name__}")
    return value


class Execution:
    """Implements `vcore.stage.Run`. If `keeps_latents`, the chunks that decoding consumes are collected."""

    def __init__(
        self,
        plan: RequestPlan,
        components: Components,
        store: Store,
        plan_attention: Callable[[Case], Plan],
        callback: Callback | None,
        keeps_latents: bool,
    ) -> None:
        self.plan, self.request, self.ranks, self.placement = plan, plan.request, plan.ranks, plan.placement
        self.model, self.runtime, self.store = components.model, components.runtime, store
        self._components, self._plan_attention, self._callback = components, plan_attention, callback
        self._everyone, self._keeps_latents = plan.ranks.everyone, keeps_latents
        self.generator = torch.Generator().manual_seed(self.request.seed)
        self.timings: dict[str, float] = {}
        self.chunks_decoded: list[Tensor] = []
        self.streams: dict[str, Tensor] = {}
        """The latents beside the video's."""
        self.outputs: dict[str, Any] = dict.fromkeys(output_names(plan.stages))
        self._checks = StepChecks()
        self._active: list[Stage] = []
        self._since = 0.0
        self._changes, self._loras = store.changes, store.requested(plan.request)
        self._held: dict[tuple[int, str], Loaded] = {}
        self.endless = False
        self._sent: dict[str, Any] = {}
        self._sending = threading.Lock()

    def send(self, inputs: Mapping[str, Any]) -> None:
        parsed = live_of(self.model).parse(inputs)
        with self._sending:
            self._sent |= parsed

    def received(self) -> Mapping[str, Any]:
        with self._sending:
            sent, self._sent = self._sent, {}
        return self._everyone.by_first(lambda: sent)

    def component(self, kind: str) -> Any:
        return self._components.per_request(kind, self.request)

    def part(self, name: str) -> Any:
        if name not in self._active[-1].uses:
            raise VcoreError(f"the stage {self._active[-1].name!r} takes the part {name!r}, which is not in its `uses`")
        stage, store = self._active[-1], self.store
        if (id(stage), name) not in self._held:
            if name in store.targets:
                if store.changes is not self._changes:
                    raise VcoreError("the LoRAs were changed after this video was asked for")
                self._release(stage, store.targets)
            # Ranks may differ in what they have loaded, so these reports cannot cancel.
            reporting = None if store.is_loaded(name) else self._callback
            if reporting:
                reporting(Progress("load", 0, 1))
            loaded = self._held[id(stage), name] = store.take(name, self.placement)
            if reporting:
                reporting(Progress("load", 1, 1))
            loaded.holders += 1
        return self._held[id(stage), name].value

    def _release(self, stage: Stage, names: Iterable[str]) -> None:
        for name in names:
            if loaded := self._held.pop((id(stage), name), None):
                loaded.holders -= 1

    def make_room(self) -> bool:
        return self.store.make_room()

    def can_replay(self, name: str) -> bool:
        store, placement = self.store, self.placement
        untouched = name in placement.staying and name not in store.lent and not placement.streamed.get(name)
        plain = self._everyone.size == 1 and not store.shards and self._components.cache is None
        plain = plain and not self._loras.get(name)
        return untouched and plain and store.fused and self.runtime.device.type == "cuda"

    def attention(self, geometry: Geometry, negative: bool = False) -> Attention:
        case, tokens = dataclasses.replace(self._components.case(self.request), geometry=geometry), self.ranks.tokens
        cache = self._components.cache.start(case.steps, self.ranks.branch) if self._components.cache else None
        return Attention(self._components.backend, self._plan_attention(case), 0, {}, cache, negative, tokens)

    def step(self, done: int, total: int, field: str, value: Tensor, clean: Callable[[], Tensor] | None = None) -> None:
        stage = self._active[-1].name
        for validator in self._components.validators:
            if verdict := validator.check_step(field, value):
                self._checks.add(verdict[0], dataclasses.replace(verdict[1], stage=f"{stage}, step {done} of {total}"))
        self._checks.read(wait=False)
        progress = Progress(stage, done, total, clean() if clean and self._callback else None)
        cancelled = self._callback is not None and self._callback(progress) is False
        if any(self._everyone.collect(cancelled)):
            raise Cancelled(f"cancelled in {stage}, at step {done} of {total}")

    def _charge(self) -> None:
        now = time.perf_counter()
        if self._active:
            name = self._active[-1].name
            self.timings[name] = self.timings.get(name, 0.0) + now - self._since
        self._since = now

    @contextmanager
    def _inside(self, stage: Stage) -> Iterator[None]:
        """Stages nest when one pulls chunks from another; time goes to the innermost."""
        self._charge()
        self._active.append(stage)
        try:
            working, adapted = (
                self.store.working(f"the stage {stage.name}"),
                self.store.adapted(self._loras, stage.uses),
            )
            with torch.no_grad(), working, adapted:
                yield
        finally:
            self._charge()
            self._active.pop()

    def _check(self, check: str, stage: Stage, values: Mapping[Field[Any], Any]) -> None:
        calls = [(getattr(v, check), key, value) for v in self._components.validators for key, value in values.items()]
        report((p for call, key, value in calls for p in call(stage, key, value, self.request)), stage.name)

    def _wait_for(self, stage: Stage) -> None:
        """A DiT leaves the device a long queue, behind which the later stages' parts can be built."""
        if not self.store.targets.keys().isdisjoint(stage.uses):
            _, *later = itertools.dropwhile(lambda other: other is not stage, self.plan.stages)
            self.store.build_ahead(name for other in later for name in other.uses)
        self.runtime.synchronize()

    def _produced(self, stage: Stage, key: Field[Any], chunks: Iterator[Any]) -> Iterator[Any]:
        while True:
            with self._inside(stage):
                chunk = next(chunks, None)
                if chunk is None or isinstance(chunk, Tensor):
                    self._wait_for(stage)
                self._checks.read(wait=chunk is None)
                if chunk is None:
                    return self._release(stage, stage.uses)
                self._check("check_output", stage, {key: chunk})
            yield chunk

    def _consumed(self, stage: Stage, key: Field[Any], chunks: Iterator[Any]) -> Iterator[Any]:
        for chunk in chunks:
            self._check("check_input", stage, {key: chunk})
            if key == LATENTS and FRAMES in stage.provides and self._keeps_latents:
                self.chunks_decoded.append(chunk)
            yield chunk

    def chunks(self, result: Field[Iterator[T]]) -> Iterator[T]:
        try:
            values = self._wire(self.plan.stages)
            others = {name: latents_field(name) for name in self.model.latent_shapes(self.request) if name != VIDEO}
            self.streams |= {name: values[key] for name, key in others.items() if key in values}
            self.outputs |= {key.name: _output(key, value) for key, value in values.items() if key.output}
            yield from values[result]
        finally:
            for stage in self.plan.stages:
                self._release(stage, stage.uses)

    def frames(self) -> Iterator[Frames]:
        """The frames, which must be as many as the stages declared, or the video would play at the wrong speed."""
        count, declared = 0, self.plan.settings["num_frames"]
        for chunk in self.chunks(FRAMES):
            count += len(chunk)
            yield chunk
        if count != declared:
            advice = f"{count}. A stage that changes their number must say so, and the new fps, in `Stage.output`"
            raise CheckFailed([Problem("frames", str(declared), advice, "pipeline")])

    def _wire(self, stages: Sequence[Stage]) -> dict[Field[Any], Any]:
        values: dict[Field[Any], Any] = {}
        for stage in [stage.started(self) if isinstance(stage, Noise) else stage for stage in stages]:
            with self._inside(stage):
                self._check("check_input", stage, {key: values[key] for key in stage.needs if not key.streamed})
                values |= {key: self._consumed(stage, key, values[key]) for key in stage.needs if key.streamed}
                stage.run(State(stage, values), self)
                unset = [key.name for key in stage.provides if key not in values]
                report((Problem(name, "the stage to set it", "nothing") for name in unset), stage.name)
                self._wait_for(stage)
                self._checks.read(wait=True)
                self._check("check_output", stage, {key: values[key] for key in stage.provides if not key.streamed})
            streams = {key: iter(values[key]) for key in stage.provides if key.streamed}
            # Chunks that lie ready in a list need their stage's parts no longer.
            if all(isinstance(chunks, type(iter([]))) for chunks in streams.values()):
                self._release(stage, stage.uses)
            values |= {key: self._produced(stage, key, chunks) for key, chunks in streams.items()}
        return values
