"""A checkpoint, its model, an attention backend and a list of stages, composed into something that makes video."""

import functools
import itertools
import logging
import math
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from vcore._defaults import Defaults, read_stored
from vcore._describing import describe_file, describe_image, describe_lora, describe_options
from vcore._execution import Callback, Execution, report
from vcore._latents import Given, Undecoded, finished_settings, open_latents
from vcore._placement import Demand, Placement
from vcore._planner import Planner
from vcore._requests import problems, warn_of_surprises
from vcore._selection import (
    check_keywords,
    check_speed_ups,
    choose_backend,
    choose_model,
    choose_stages,
    choose_validators,
)
from vcore._store import Store
from vcore.attention import AttentionBackend, Case, Shortcut
from vcore.checkpoint import Checkpoint
from vcore.errors import Problem, VcoreError, suggest
from vcore.lora import parse_loras
from vcore.parallel._replicas import check_agreement, in_turns
from vcore.parallel._split import Split
from vcore.parallel.groups import ALONE, join
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.stage import FRAMES, LATENTS, Frames, Stage, check_wiring
from vcore.teacache import TeaCache, choose_options
from vcore.video import Stream, Video

__all__ = ["Pipeline", "load"]

log = logging.getLogger("vcore")


def _stage_options(stages: Sequence[Stage]) -> dict[str, Any]:
    return {stage.name: describe_options(stage.options) for stage in stages}


class Pipeline:
    """Making one reads only configuration files. The weights load on first use, or with `load_weights`.

    model: a hub id, a folder or a registered name.
    revision: a branch, tag or commit of a hub id, which may also be written `owner/name@revision`.
    device, dtype: by default the GPU in bfloat16, or the CPU in float32.
    attention, attention_options: a backend's name and its options, or a backend.
    preset: which of the model's presets supplies defaults.
    model_options: options of the model plugin.
    kernels: "triton" for fused kernels, "torch" for none, or "auto".
    quantize: "fp8" for FP8 linear layers in the DiT's blocks. Lossy.
    teacache: True, or a mapping of options, to skip steps. Lossy.
    lora: `FILE[:STRENGTH][@EXPERT]`, a (file, strength), a `Lora`, or a list of those.
    transformer, transformer_2: one safetensors file that replaces that DiT's weights.
    max_memory: the most device memory to use, in GiB or as a text such as "16GiB".
    placement: "resident", "turns", "streamed" or "sharded"; "auto" takes the fastest that fits.
    num_gpus: under torchrun, all ranks work together unless this is 1.
    sp_size, dp_size: how many ranks share a video's tokens, and how many replicas make different videos.
    stages: stages to add, as registered names, as objects, or as a mapping from names to options.
    validators: False for none, or a mapping from names to options or False.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        revision: str | None = None,
        device: str | torch.device | None = None,
        dtype: str | torch.dtype | None = None,
        attention: str | AttentionBackend | None = None,
        attention_options: Mapping[str, Any] | None = None,
        preset: str | None = None,
        model_options: Mapping[str, Any] | None = None,
        kernels: str = "auto",
        quantize: str | None = None,
        teacache: bool | Mapping[str, Any] = False,
        stages: Sequence[str | Stage] | Mapping[str, Mapping[str, Any]] = (),
        validators: bool | Mapping[str, bool | Mapping[str, Any]] = True,
        lora: Any = None,
        transformer: str | os.PathLike[str] | None = None,
        transformer_2: str | os.PathLike[str] | None = None,
        max_memory: str | float | None = None,
        placement: str = "auto",
        num_gpus: int | None = None,
        sp_size: int | None = None,
        dp_size: int = 1,
    ) -> None:
        check_keywords(locals())
        world = ALONE if num_gpus == 1 else join(device)
        self.runtime = Runtime.choose(device, dtype)
        self._split = Split.choose(num_gpus, dp_size, sp_size, self.runtime.device.type)
        check_speed_ups(self.runtime, kernels, quantize, placement)
        self._kernels, self._quantize = kernels, quantize
        self._validators = choose_validators(validators)

        self._planner = Planner(self.runtime, placement, max_memory)
        files = {"transformer": transformer, "transformer_2": transformer_2}
        self.checkpoint = Checkpoint.open(model, revision).replacing({n: f for n, f in files.items() if f is not None})
        self._loras = parse_loras(lora)
        self._stored = stored = read_stored(self.checkpoint, self._loras)
        self._family, self.model = choose_model(self.checkpoint, {**stored.model_options, **(model_options or {})})
        secret = (self._split.replicas[1] if world.size > 1 else ALONE).by_first(lambda: secrets.randbits(64))
        self._make_defaults = functools.partial(Defaults, self.model, preset=preset, secret=secret)
        self._defaults = self._make_defaults(stored)

        attention = attention or stored.attention or self.model.checkpoint_attention() or "dense"
        self._attention, self._backend = choose_backend(
            attention, attention_options, self._defaults.preset, stored, kernels
        )
        self.model.use_attention(self._backend)
        self._plan = functools.lru_cache(maxsize=8)(self._backend.plan)

        self._teacache = None
        self._shortcut: Callable[[int], Shortcut] | None = None
        if teacache not in (False, None):
            known = [stored.teacache] if stored.teacache else self._defaults.preset.teacache
            given = teacache if isinstance(teacache, Mapping) else {}
            self._teacache = choose_options(given, known, self.model.teacache_signals)
            self._shortcut = functools.partial(TeaCache, self._teacache)

        self._stages = choose_stages(self.model, stages)
        self._placement: Placement | None = None
        if self._loras:
            self._loras = self._parts.set_loras(self._loras)

    def request(self, prompt: str, **settings: Any) -> Request:
        """Apply the defaults and every check that needs no weights. Takes the keywords of `generate`."""
        request = self._defaults.resolve({"prompt": prompt, **settings})
        report(self._problems(request), "request")
        warn_of_surprises(request, settings)
        return request

    def defaults(self, **settings: Any) -> Request:
        """The model's defaults under those settings that are not None, with no prompt and no further checks."""
        return self._defaults.typical(**{name: value for name, value in settings.items() if value is not None})

    @property
    def attention(self) -> tuple[str, AttentionBackend]:
        """The backend in use, after its name."""
        return self._attention, self._backend

    def _case(self, request: Request) -> Case:
        return Case(self.model.geometry(request), self.runtime.device, self.runtime.dtype, request.num_inference_steps)

    def _problems(self, request: Request) -> Iterator[Problem]:
        def for_attention() -> Iterator[Problem]:
            if (tokens := math.prod(self.model.geometry(request).grid)) < self._split.team_size:
                yield Problem("size", f"a token for each of {self._split.team_size} ranks", f"{tokens} tokens")
            if why := self._backend.unsupported(self._case(request)):
                yield Problem("attention", f"a case that {self._attention} supports", f"that {why}")

        return problems(request, self.model, self._validators, for_attention)

    @functools.cached_property
    def _parts(self) -> Store:
        store = Store(self.model, self._backend, self.runtime, self._stages, self._kernels, bool(self._quantize))
        for folder in self.checkpoint.single_files.keys() - {target.folder for target in store.targets.values()}:
            raise VcoreError(f"this model has no {folder} for a file to replace")
        if self._needs_shards(ranks := self._split.sizes(False, True)["sp_size"], store):
            store.shard(ranks, self._split.shard_mesh)
        return store

    def _needs_shards(self, ranks: int, store: Store | None = None) -> bool:
        def estimate() -> Demand:
            usual = self._defaults.typical()
            return self._planner.demand(usual, self.model, store or self._parts, self._stages, False, ranks)

        return not self._quantize and self._planner.wants_shards(estimate, ranks)

    def set_lora(self, lora: Any) -> None:
        """Replace the LoRAs by those given, in any form that `load` takes; None removes them.

        The base weights are read from their files again, and come back bit for bit. After an error nothing has changed.
        """
        loras = parse_loras(lora)
        stored, old = read_stored(self.checkpoint, loras), self._stored
        if stored.model_options != old.model_options or stored.attention not in (None, old.attention, self._attention):
            raise VcoreError("these LoRAs need another sampler or attention than this pipeline has. Load it with lora=")
        defaults = self._defaults if stored == old else self._make_defaults(stored)
        self._loras, self._stored, self._defaults = self._parts.set_loras(loras), stored, defaults

    def check_files(self) -> None:
        """Fetch the files if they are on a hub, and check every tensor's name and shape, without loading any."""
        self._check_parts(self._parts.names, Part)

    def _check_parts(self, names: Sequence[str], kind: type) -> None:
        store = self._parts
        try:
            store.check(names, kind)
        except VcoreError as error:
            if (trained_for := self.model.checkpoint_attention()) in (None, self._attention):
                raise
            raise VcoreError(
                f"this checkpoint is for the attention {trained_for}, not {self._attention}: {error}"
            ) from None

    def _place(self, request: Request | None, stages: Sequence[Stage]) -> tuple[Demand, Placement, float]:
        """Without a request, the plan is for the model's default one, and nothing is refused."""
        if not isinstance(request, Request | None):
            raise VcoreError(f"expected a request, as from pipe.request(prompt), not {request!r:.40}")
        store, planned = self._parts, request or self._defaults.typical()
        sp_size = self._split.sizes(planned.guided, bool(store.shards))["sp_size"]
        demand = self._planner.demand(planned, self.model, store, stages, self._shortcut is not None, sp_size)
        placement, room = self._planner.plan(demand, store)
        if request:
            self._planner.check(demand, placement, room, stages)
        return demand, placement, room

    def memory(self, request: Request) -> dict[str, Any]:
        """The placement that a request would get now, and the estimates behind it, as JSON values."""
        plan, shards = self._planner.describe(*self._place(request, self._stages)), self._parts.shards
        plan |= {"shards": shards} if shards else {}
        return plan | (self._split.sizes(request.guided, bool(shards)) if self._split.num_gpus > 1 else {})

    def _prepare(self, request: Request | None, stages: Sequence[Stage]) -> Placement:
        names = [name for name in self._parts.names if any(name in stage.uses for stage in stages)]
        demand, placement, _ = self._place(request, stages)  # Before a download, since it may refuse.
        self._check_parts(names, Weights)
        log.info(f"placement: {demand.kind(placement)}")
        self._parts.start(names, placement)
        self._placement = placement if stages is self._stages else self._placement
        return placement

    def load_weights(self, request: Request | None = None) -> Self:
        """Load the parts that stay on the device for a request, by default the model's own. Others load in turn."""
        self._prepare(request, self._stages)
        return self

    def part(self, name: str) -> Any:
        """A loaded part of the model, such as its DiT. From now on it stays on the device, until `set_lora`."""
        if name not in self._parts.names:
            raise VcoreError(f"this model has no part named {name!r}. {suggest(name, self._parts.names)}")
        loaded = self._parts.take(name, self._placement or self._prepare(None, self._stages))
        loaded.lent = True
        return loaded.value

    def describe(self, request: Request) -> dict[str, Any]:
        """Everything that decides the video, as JSON values. Saved videos carry this in their metadata."""
        return {
            **self.checkpoint.describe(),
            **{folder: describe_file(file) for folder, file in self.checkpoint.single_files.items()},
            **({"lora": [describe_lora(lora) for lora in self._loras]} if self._loras else {}),
            "family": self._family,
            "preset": self._defaults.preset.name,
            "model_options": describe_options(self.model.options),
            **request.model_dump(mode="json", exclude_none=True),
            **({"image": describe_image(request.image)} if request.image else {}),
            "device": str(self.runtime.device),
            "dtype": str(self.runtime.dtype).removeprefix("torch."),
            "kernels": "triton" if self._parts.fused else "torch",
            "attention": self._attention,
            "attention_options": describe_options(self._backend.options),
            "attention_kernel": self._backend.kernel(self._case(request)),
            **({"quantize": self._quantize} if self._quantize else {}),
            **({"teacache": self._teacache.model_dump(mode="json")} if self._teacache else {}),
            "stages": _stage_options(self._stages),
        }

    def _start(
        self,
        prompt: str | Request,
        settings: Mapping[str, Any],
        callback: Callback | None,
        latents: list[Tensor] | None = None,
    ) -> Execution:
        if not isinstance(prompt, Request):
            request = self.request(prompt, **settings)
        elif settings:
            raise VcoreError(f"a Request already holds every setting, so leave out {', '.join(settings)}")
        else:
            report(self._problems(request := prompt), "request")
        return self._execution(request, self._stages, callback, latents)

    def _execution(
        self, request: Request, stages: Sequence[Stage], callback: Callback | None, latents: list[Tensor] | None = None
    ) -> Execution:
        team = self._split.team(request.guided, bool(self._parts.shards))
        if team.everyone.size > 1:
            check_agreement(team.everyone, request, {**self.describe(request), "shards": self._parts.shards})
        placement, shortcut = self._prepare(request, stages), self._shortcut
        if self._teacache and team.tokens.size > 1:
            shortcut = functools.partial(TeaCache, self._teacache, ranks=team.tokens)
        log.info(f"attention: {self._attention} on {self._backend.kernel(self._case(request))}")
        return Execution(
            request,
            self.model,
            self.runtime,
            self._parts,
            placement,
            self._plan,
            self._backend,
            shortcut,
            self._validators,
            callback,
            latents,
            team,
        )

    def _stream(
        self,
        execution: Execution,
        stages: Sequence[Stage] = (),
        given: Mapping[str, Any] = {},
        file: Path | None = None,
    ) -> Stream:
        settings = given or self.describe(execution.request)

        def frames() -> Iterator[Frames]:
            try:
                yield from execution.chunks(stages or self._stages, FRAMES)
            except Undecoded as failure:
                failure.record = {"source": self.checkpoint.source, "settings": settings}
                failure.file = file
                raise

        return Stream(frames(), settings, execution.timings, execution.team.everyone.first)

    def denoise(self, prompt: str | Request, *, callback: Callback | None = None, **settings: Any) -> Tensor:
        """The latents of `generate`, without decoding them."""
        stages = list(itertools.takewhile(lambda stage: FRAMES not in stage.provides, self._stages))
        return torch.cat(list(self._start(prompt, settings, callback).chunks(stages, LATENTS)), 2)

    def decode(
        self, latents: Tensor | str | os.PathLike[str], *, callback: Callback | None = None, fps: float | None = None
    ) -> Stream:
        """The frames of latents from `denoise`, or of a file that a failed run saved. Only the decoder loads."""
        latents, settings, file = open_latents(latents, self._family)
        request = self.model.request_for(latents.shape, self.defaults(fps=settings.get("fps") if fps is None else fps))
        stages = [Given(latents), *itertools.dropwhile(lambda stage: FRAMES not in stage.provides, self._stages)]
        check_wiring(stages)
        settings = finished_settings(settings, self.model, request, _stage_options(stages[1:]), file)
        return self._stream(self._execution(request, stages, callback), stages, settings, file)

    def stream(self, prompt: str | Request, *, callback: Callback | None = None, **settings: Any) -> Stream:
        """The frames of `generate`, in chunks as they are decoded."""
        return self._stream(self._start(prompt, settings, callback))

    def streams(self, videos: Sequence[Mapping[str, Any]], *, callback: Callback | None = None) -> Iterator[Stream]:
        """A stream for each mapping of `generate`'s keywords. Replicas share them out, and the first rank gets all."""

        def start(settings: Mapping[str, Any]) -> Stream:
            return self.stream(**settings, callback=callback)

        return map(start, videos) if self._split.dp_size == 1 else in_turns(videos, start, *self._split.replicas)

    def generate(self, prompt: str | Request, *, callback: Callback | None = None, **settings: Any) -> Video:
        """Make one video.

        The settings are diffusers': negative_prompt, height, width, num_frames, num_inference_steps, guidance_scale,
        flow_shift, fps, seed, image and latents, and any that the model adds. Without a seed, a random one is used
        and recorded. `callback` receives each `Progress`, and cancels by returning False.
        """
        latents: list[Tensor] = []
        stream = self._stream(self._start(prompt, settings, callback, latents))
        frames = np.concatenate(list(stream))
        return Video(frames, torch.cat(latents, 2), stream.settings, stream.timings, stream.writes)


def load(model: str | os.PathLike[str] | None = None, **options: Any) -> Pipeline:
    """A `Pipeline` with its weights loaded. It takes the same keywords."""
    known = Pipeline.__init__.__kwdefaults__ or {}
    for name in options.keys() - known:
        raise VcoreError(f"unknown option {name!r}. {suggest(name, known)}")
    return Pipeline(model, **options).load_weights()
