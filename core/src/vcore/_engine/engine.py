"""Plans requests for one set of components, and starts them on one store."""

import dataclasses
import functools
import logging
import random
import secrets
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from vcore._engine import requests
from vcore._engine.execute import Callback, Execution, report
from vcore._engine.fast import fast_options
from vcore._engine.latents import Given, Undecoded
from vcore._engine.metadata import describe_file, describe_options
from vcore._engine.opening import VAES, found_files, found_loras, open_checkpoint
from vcore._engine.options import LoadOptions
from vcore._engine.placement import MemoryEstimate, Placement
from vcore._engine.plan import (
    RequestPlan,
    describe,
    describe_decoder,
    describe_output,
    digest,
    stages_for,
    weights_digest,
)
from vcore._engine.planner import Planner
from vcore._engine.replicas import check_agreement
from vcore._engine.resolve import Components, defaults_under, resolve
from vcore._engine.store import Store
from vcore._engine.stored import read_stored
from vcore.checkpoint import Checkpoint
from vcore.errors import Cancelled, VcoreError, suggest
from vcore.latents import VIDEO
from vcore.lora import Lora, parse_loras
from vcore.parallel.dims import ParallelDims
from vcore.parallel.groups import ALONE, join
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.stage import FRAMES, LATENTS, Progress, Stage, check_wiring, unwrapped

log = logging.getLogger("vcore")


class Engine:
    def __init__(self, options: LoadOptions) -> None:
        world = ALONE if options.num_gpus == 1 else join(options.device)
        runtime = Runtime.choose(options.device, options.dtype)
        options = found_files(options)
        checkpoint = open_checkpoint(options)
        self._planner, self._seeds = Planner(runtime, options.placement, options.max_memory), random.Random()
        self._given, self._reserved = options, (0, 0)
        self._use(*self._resolve(options, checkpoint, runtime))
        layouts = self.components.ranks(False), self.components.ranks(True)
        if world.size > 1:
            # Every rank must make every group, whatever its replica is asked for. A replica's ranks draw alike.
            _ = [(ranks.tokens, ranks.branch) for ranks in layouts]
            self._seeds.seed(layouts[0].everyone.by_first(lambda: secrets.randbits(64)))

    def _resolve(
        self, options: LoadOptions, checkpoint: Checkpoint, runtime: Runtime
    ) -> tuple[Components, dict[str, Any]]:
        """The components, and what `fast` turned on in them."""
        exact = resolve(options, checkpoint, runtime, self._seeds)
        options, fast = fast_options(exact) if options.fast else (options, {})
        return resolve(options, checkpoint, runtime, self._seeds) if fast else exact, fast

    def _use(self, components: Components, fast: dict[str, Any]) -> None:
        store, ranks = None, components.ranks(False)
        if ranks.size > ranks.dp_size:  # The split may depend on the parts' sizes.
            store = Store(components)
            tp_size = components.options.tp_size or self._planner.tensor_ranks(components, store, ranks.sp_size)
            self._given = self._given.model_copy(update={"tp_size": tp_size})
            options = components.options.model_copy(update={"tp_size": tp_size})
            components = dataclasses.replace(components, options=options)
        store = self._new_store(components, store) if store or components.options.lora else None
        self.loras: Sequence[Lora] = store.set_loras(components.options.lora) if store else ()
        self.components, self.fast, self._store = components, fast, store
        self._plan_attention = functools.lru_cache(maxsize=8)(components.backend.plan)
        self._placement: Placement | None = None

    def _new_store(self, components: Components, store: Store | None = None) -> Store:
        store, ranks = store or Store(components), components.ranks(False)
        if ranks.size > ranks.dp_size:
            store.split(ranks)
        if self._planner.wants_shards(components, store, ranks):
            store.shard(ranks)
        return store

    @property
    def store(self) -> Store:
        """Made on first use, since building the parts imports their libraries."""
        self._store = self._store or self._new_store(self.components)
        return self._store

    def needs_shards(self, ranks: int, tp_size: int = 1) -> bool:
        """Whether that many ranks would have to share the DiT's weights, further than `tp_size` of them do."""
        dims = ParallelDims(sp_size=max(ranks // tp_size, 1), tp_size=tp_size)
        return self._planner.wants_shards(self.components, self.store, dims, tp_size)

    def set_loras(self, loras: tuple[Lora, ...]) -> None:
        """A LoRA that was trained for another backend or kind of sampling loads the whole model anew."""
        old = new = self.components
        fast, loras = self.fast, found_loras(loras, self._given)
        if read_stored(old.model.checkpoint, loras) != old.stored:
            options = self._given.model_copy(update={"lora": loras})
            new, fast = self._resolve(options, old.model.checkpoint, old.runtime)
        same_backend = (new.attention, new.backend.options) == (old.attention, old.backend.options)
        if same_backend and new.model.options == old.model.options:
            self.loras = self.store.set_loras(loras)
            self.components = dataclasses.replace(old, stored=new.stored, defaults=new.defaults)
        else:
            previous = self.store
            self._use(new, fast)
            previous.close()

    def request(self, prompt: str | Sequence[str] | Request | None, settings: Mapping[str, Any]) -> Request:
        if isinstance(prompt, Request) and settings:
            raise VcoreError(f"a Request already holds every setting, so leave out {', '.join(settings)}")
        defaults, given = (
            self.components.defaults,
            prompt.lora if isinstance(prompt, Request) else settings.get("lora"),
        )
        if loras := found_loras(parse_loras(given), self._given):
            stored = read_stored(self.components.model.checkpoint, [*self.loras, *loras])
            defaults, settings = defaults_under(self.components, stored, self._seeds), {**settings, "lora": loras}
            self.store.adapters.match(loras)
        request = prompt if isinstance(prompt, Request) else defaults.resolve({"prompt": prompt, **settings})
        report(requests.problems(request, self.components), "request")
        if request is not prompt:
            requests.warn_of_surprises(request, settings, self.components)
        return request

    def describe(self, request: Request) -> dict[str, Any]:
        own = [found.lora for found in self.store.adapters.match(request.lora)]
        return describe(request, self.components, [*self.loras, *own], self.store.fused)

    def digests(self, ignoring: Collection[str]) -> Callable[[Request], str]:
        weights = functools.cache(lambda own: weights_digest(self.components, [*self.loras, *own]))
        weights(())
        return lambda request: digest(self.describe(request), weights(request.lora), ignoring)

    def _with_loras(self, estimate: MemoryEstimate, request: Request) -> MemoryEstimate:
        """Room for unmerged LoRAs. It never shrinks, or the DiTs might be placed anew for every other request."""
        changes = self.store.requested(request)
        factors = sum(x.nbytes for own in changes.values() for change in own for x in change.tensors)
        # Copies of what lies outside the blocks, and of the first block and the one that runs.
        dits = [self.store.targets[name] for name, own in changes.items() if own]
        copies = max((dit.working_elements for dit in dits), default=0) * self.components.runtime.dtype.itemsize
        factors, copies = self._reserved = max(self._reserved[0], factors), max(self._reserved[1], copies)
        copies //= self.components.options.tp_size or 1
        working = {name: size + factors + (copies if name in changes else 0) for name, size in estimate.working.items()}
        return dataclasses.replace(estimate, working=working)

    def _decoding_starts(self) -> int:
        """The place of the first stage after the last that makes latents."""
        return 1 + max(at for at, stage in enumerate(self.components.stages) if LATENTS in stage.provides)

    def _plan(self, request: Request, stages: Sequence[Stage], settings: Mapping[str, Any]) -> RequestPlan:
        store, planner = self.store, self._planner
        ranks = self.components.ranks(request.guided and not store.shards)
        estimate = self._with_loras(planner.estimate(request, self.components, store, stages, ranks), request)
        placement, room = planner.place(estimate, store)
        if settings:
            planner.check(estimate, placement, room, stages)
        memory = planner.describe(estimate, placement, room) | ({"shards": store.shards} if store.shards else {})
        memory |= {
            name: getattr(ranks, name) for name in ("dp_size", "cfg_size", "sp_size", "tp_size") if ranks.size > 1
        }
        return RequestPlan(request, stages, placement, ranks, settings, memory)

    def plan(self, request: Request, decodes: bool = True) -> RequestPlan:
        if not isinstance(request, Request):
            raise VcoreError(f"expected a request, as from pipe.request(prompt), not {request!r:.40}")
        report(requests.schedule_problems(request, self.components), "request")
        stages = stages_for(request, self.components, decodes)
        return self._plan(request, stages, self.describe(request))

    def _usual_request(self) -> Request:
        """The default one, once its sampler has shown that it can read the checkpoint's scheduler."""
        usual = self.components.defaults.typical()
        report(requests.schedule_problems(usual, self.components), "defaults")
        return usual

    def usual_plan(self) -> RequestPlan:
        """For loading before there is a request. No size is refused, since the real one may be smaller."""
        return self._plan(usual := self._usual_request(), stages_for(usual, self.components), {})

    def partial_plan(self, request: Request, stages: Sequence[Stage]) -> RequestPlan:
        """For some stages alone, as encoding a clip takes."""
        return self._plan(request, stages, {})

    def later_stages(self) -> list[str]:
        """The added stages that run after the latents are finished."""
        later = [type(stage) for stage in unwrapped(self.components.stages[self._decoding_starts() :])]
        return [name for name, stage in self.components.added.items() if type(stage) in later]

    def decoding_plan(self, saved: Undecoded, fps: float | None) -> RequestPlan:
        components, later = self.components, self.later_stages()
        asked = {**saved.settings, **saved.settings.get("generated", {})}
        # Of the saved request, only the frame rate and the stages' own settings can still matter.
        own = components.defaults.request_type.model_fields.keys() - components.model.request_type.model_fields.keys()
        given = {name: asked[name] for name in {"fps", "bit_depth", *own} & asked.keys()} | (
            {} if fps is None else {"fps": fps}
        )
        request = components.model.request_for(saved.latents[VIDEO].shape, components.defaults.typical(**given))
        start, latents = self._decoding_starts(), Given(saved.latents)
        # The video's latents alone, as a preview has them, give a video without the model's other streams.
        lacking = set(components.stages[start - 1].provides).difference(latents.provides)
        stages = [latents, *(stage for stage in components.stages[start:] if lacking.isdisjoint(stage.needs))]
        check_wiring(stages)
        if absent := [name for name in saved.later if name not in later]:
            log.warning(
                f"the run that saved {saved.file} had further stages, which this one lacks: {', '.join(absent)}"
            )
        earlier, options = (x if isinstance(x := asked.get(n), dict) else {} for n in ("stages", "model_options"))
        settings = {
            **components.model.checkpoint.describe(),
            **{name: value for name, value in asked.items() if name not in ("generated", "decoder", *VAES)},
            **{name: describe_file(x) for name, x in components.model.checkpoint.single_files.items() if name in VAES},
            **describe_decoder(components),
            "model_options": options | components.model.options.model_dump(mode="json", exclude_unset=True),
            "stages": {name: own for name, own in earlier.items() if name not in saved.later}
            | {name: describe_options(components.added[name].options) for name in later},
            **describe_output(request, stages),
        }
        return self._plan(request, stages, settings)

    def check_files(self, names: Sequence[str] | None = None, kind: type = Part) -> None:
        store, attention = self.store, self.components.attention
        if names is None:
            stages = stages_for(self._usual_request(), self.components)
            names = [name for name in store.names if any(name in stage.uses for stage in stages)]
        try:
            store.check(names, kind)
        except VcoreError as error:
            if (trained_for := self.components.model.checkpoint_attention()) in (None, attention):
                raise
            raise VcoreError(f"this checkpoint is for the attention {trained_for}, not {attention}: {error}") from None

    def load(self, plan: RequestPlan, callback: Callback | None) -> None:
        """Load the parts that stay on the device."""
        names = [name for name in self.store.names if any(name in stage.uses for stage in plan.stages)]
        self.check_files(names, Weights)
        log.info(f"placement: {plan.memory['placement']}")

        def report_loading(done: int, total: int) -> None:
            cancelled = callback is not None and callback(Progress("load", done, total)) is False
            if cancelled and plan.ranks.size == 1:  # Ranks load at their own pace, so one of several cannot stop here.
                raise Cancelled(f"cancelled in load, after {done} of {total} parts")

        self.store.start(names, plan.placement, report_loading)
        if any(FRAMES in stage.provides for stage in plan.stages) and not isinstance(plan.stages[0], Given):
            self._placement = plan.placement

    def part(self, name: str) -> Any:
        if name not in self.store.names:
            raise VcoreError(f"this model has no part named {name!r}. {suggest(name, self.store.names)}")
        if not self._placement:
            self.load(self.usual_plan(), None)
        assert self._placement
        loaded = self.store.take(name, self._placement)
        loaded.lent = True
        return loaded.value

    def start(self, plan: RequestPlan, callback: Callback | None, keeps_latents: bool = False) -> Execution:
        if plan.ranks.everyone.size > 1:
            check_agreement(plan.ranks.everyone, {**plan.settings, "shards": self.store.shards, "ranks": plan.ranks})
            # Ranks that load a part anew work out its caches anew, together, so all go by the one with least room.
            placements = plan.ranks.everyone.collect((plan.memory["available_gib"] or 0, plan.placement))
            plan = dataclasses.replace(plan, placement=min(placements, key=lambda own: own[0])[1])
        self.load(plan, callback)
        if "kernels" in plan.settings and not isinstance(plan.stages[0], Given):  # Compiling may have failed.
            kernels = "triton" if self.store.fused else "torch"
            plan = dataclasses.replace(plan, settings={**plan.settings, "kernels": kernels})
            log.info(f"attention: {plan.settings['attention']} on {plan.settings['attention_kernel']}")
        return Execution(plan, self.components, self.store, self._plan_attention, callback, keeps_latents)

    def close(self) -> None:
        self._plan_attention.cache_clear()
        self._placement = None
        if self._store:
            self._store.close()
