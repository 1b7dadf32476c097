"""A checkpoint, its model, an attention backend and a list of stages, composed into something that makes video."""

import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from vcore import _fp8, _loading
from vcore._defaults import Defaults, read_stored
from vcore._execution import Execution, report
from vcore._selection import check_keywords, choose_backend, choose_model, choose_validators, make
from vcore.attention import AttentionBackend, Case, Shortcut
from vcore.checkpoint import Checkpoint
from vcore.errors import Problem, VcoreError, suggest
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime, triton_obstacle
from vcore.stage import FRAMES, LATENTS, Progress, Stage, check_wiring
from vcore.teacache import TeaCache, choose_options
from vcore.video import Stream, Video

__all__ = ["Pipeline", "load"]

log = logging.getLogger("vcore")


class Pipeline:
    """Making one reads only configuration files. The weights load on first use, or with `load_weights`.

    model: a hub id, a folder or a registered name.
    device, dtype: by default the GPU in bfloat16, or the CPU in float32.
    attention, attention_options: a backend's name and its options, or a backend.
    preset: which of the model's presets supplies defaults.
    model_options: options of the model plugin.
    kernels: "triton" for fused kernels, "torch" for none, or "auto".
    quantize: "fp8" for FP8 linear layers in the DiT's blocks. Lossy.
    teacache: True, or a mapping of options, to skip steps. Lossy.
    stages: stages to add, as registered names, as objects, or as a mapping from names to options.
    validators: False for none, or a mapping from names to options or False.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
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
    ) -> None:
        check_keywords(locals())
        self.runtime = Runtime.choose(device, dtype)
        if quantize not in (None, "fp8"):
            raise VcoreError(f"quantize must be fp8, not {quantize!r}")
        if quantize and (obstacle := _fp8.obstacle(self.runtime)):
            raise VcoreError(f"FP8 cannot run: {obstacle}")
        if kernels not in _loading.KERNELS:
            raise VcoreError(f"unknown kernels {kernels!r}. {suggest(str(kernels), _loading.KERNELS)}")
        if kernels == "triton" and (obstacle := triton_obstacle(self.runtime.device)):
            raise VcoreError(f"the Triton kernels cannot run: {obstacle}")
        self._kernels, self._quantize = kernels, quantize
        self._validators = choose_validators(validators)

        self.checkpoint = Checkpoint.open(model)
        stored = read_stored(self.checkpoint)
        self._family, self.model = choose_model(self.checkpoint, {**stored.model_options, **(model_options or {})})
        self._defaults = Defaults(self.model, stored, preset)

        attention = attention or stored.attention or self.model.checkpoint_attention() or "dense"
        if attention == "dense" and kernels == "torch":
            attention_options = {"kernel": "torch", **(attention_options or {})}
        self._attention, self._backend = choose_backend(attention, attention_options, self._defaults.preset, stored)
        self._plan = functools.lru_cache(maxsize=8)(self._backend.plan)

        self._teacache = None
        self._shortcut: Callable[[int], Shortcut] | None = None
        if teacache not in (False, None):
            known = [stored.teacache] if stored.teacache else self._defaults.preset.teacache
            given = teacache if isinstance(teacache, Mapping) else {}
            self._teacache = choose_options(given, known, self.model.teacache_signals)
            self._shortcut = functools.partial(TeaCache, self._teacache)

        self._stages = self.model.stages()
        for stage in stages:
            if isinstance(stage, str):
                stage = make("stage", stage, stages[stage] if isinstance(stages, Mapping) else None)
            self._stages = stage.place(self._stages)
        check_wiring(self._stages)

        self._unloaded: Mapping[str, Part] | None = None
        self._loaded: dict[str, Any] | None = None
        self._fused = self._fetched = False

    def request(self, prompt: str, **settings: Any) -> Request:
        """Apply the defaults and every check that needs no weights. Takes the keywords of `generate`."""
        request = self._defaults.resolve({"prompt": prompt, **settings})
        report(self._problems(request), "request")
        if settings.get("negative_prompt") and not request.guided:
            log.warning("the negative prompt has no effect unless guidance_scale is above 1")
        if request.image and abs(request.image.width / request.image.height * request.height / request.width - 1) > 0.1:
            log.warning(
                f"the image ({request.image.height} x {request.image.width}) will be stretched to {request.height} x "
                f"{request.width}; leave out height or width to keep its shape"
            )
        return request

    def _case(self, request: Request) -> Case:
        return Case(self.model.geometry(request), self.runtime.device, self.runtime.dtype, request.num_inference_steps)

    def _problems(self, request: Request) -> Iterator[Problem]:
        sizes = list(self.model.size_rule.check(request))
        yield from sizes
        if request.image and self.model.takes_image == "never":
            yield Problem("image", "none, since this model makes video from text alone", "an image")
        if not request.image and self.model.takes_image == "always":
            yield Problem("image", "a first frame, since this is an image-to-video model", "none")
        yield from self.model.check(request)
        for validator in self._validators:
            yield from validator.check_request(request, self.model)
        if not sizes:
            shape = self.model.latent_shape(request)
            if request.latents is not None and request.latents.shape != shape:
                yield Problem("latents", f"the shape {list(shape)}", str(list(request.latents.shape)))
            if why := self._backend.unsupported(self._case(request)):
                yield Problem("attention", f"a case that {self._attention} supports", f"that {why}")

    def _parts(self) -> Mapping[str, Part]:
        if self._unloaded is None:
            parts = _loading.build_parts(self.model, self._backend, self.runtime)
            check_wiring(self._stages, parts)
            self._unloaded = {name: part for name, part in parts.items() if any(name in s.uses for s in self._stages)}
            self._fused = _loading.wants_fusing(self._kernels, self._unloaded, self.runtime)
        return self._unloaded

    def check_files(self) -> None:
        """Fetch the files if they are on a hub, and check every tensor's name and shape, without loading any."""
        if self._loaded is None:
            self._check_parts(Part)

    def _check_parts(self, kind: type) -> None:
        parts = self._parts()
        if not self._fetched:
            self.checkpoint.fetch([pattern for part in parts.values() for pattern in part.files(self.checkpoint)])
            self._fetched = True
        _loading.drop_absent_weights(parts, self._backend, self.checkpoint)
        try:
            for part in parts.values():
                if isinstance(part, kind):
                    part.check(self.checkpoint)
        except VcoreError as error:
            trained_for = self.model.checkpoint_attention()
            if trained_for in (None, self._attention):
                raise
            raise VcoreError(
                f"this checkpoint is for the attention {trained_for}, not {self._attention}: {error}"
            ) from None

    def load_weights(self) -> Self:
        if self._loaded is None:
            try:
                self._check_parts(Weights)
                self._loaded, self._fused = _loading.load_parts(
                    self._parts(), self._backend, self.checkpoint, self.runtime, self._kernels, bool(self._quantize)
                )
            except BaseException:
                self._unloaded = None  # Frees what did load, so that another attempt starts clean.
                raise
        return self

    def part(self, name: str) -> Any:
        """A loaded part of the model, such as its DiT."""
        loaded = self.load_weights()._loaded or {}
        if name not in loaded:
            raise VcoreError(f"this model has no part named {name!r}. {suggest(name, loaded)}")
        return loaded[name]

    def describe(self, request: Request) -> dict[str, Any]:
        """Everything that decides the video, as JSON values. Saved videos carry this in their metadata."""
        self._parts()
        return {
            "model": self.checkpoint.name,
            "family": self._family,
            "preset": self._defaults.preset.name,
            "model_options": self.model.options.model_dump(mode="json", exclude_none=True),
            **request.model_dump(mode="json", exclude_none=True),
            "device": str(self.runtime.device),
            "dtype": str(self.runtime.dtype).removeprefix("torch."),
            "kernels": "triton" if self._fused else "torch",
            "attention": self._attention,
            "attention_options": self._backend.options.model_dump(mode="json", exclude_none=True),
            "attention_kernel": self._backend.kernel(self._case(request)),
            **({"quantize": self._quantize} if self._quantize else {}),
            **({"teacache": self._teacache.model_dump(mode="json")} if self._teacache else {}),
            "stages": {stage.name: stage.options.model_dump(mode="json") for stage in self._stages},
        }

    def _start(
        self,
        prompt: str | Request,
        settings: Mapping[str, Any],
        callback: Callable[[Progress], object] | None,
        latents: list[Tensor] | None = None,
    ) -> Execution:
        if not isinstance(prompt, Request):
            request = self.request(prompt, **settings)
        elif settings:
            raise VcoreError(f"a Request already holds every setting, so leave out {', '.join(settings)}")
        else:
            report(self._problems(request := prompt), "request")
        parts = self.load_weights()._loaded or {}
        log.info(f"attention: {self._attention} on {self._backend.kernel(self._case(request))}")
        return Execution(
            request,
            self.model,
            self.runtime,
            parts,
            self._plan,
            self._backend,
            self._shortcut,
            self._validators,
            callback,
            latents,
        )

    def _stream(self, execution: Execution) -> Stream:
        return Stream(execution.chunks(self._stages, FRAMES), self.describe(execution.request), execution.timings)

    def denoise(
        self, prompt: str | Request, *, callback: Callable[[Progress], object] | None = None, **settings: Any
    ) -> Tensor:
        """The latents of `generate`, without decoding them."""
        stages = list(itertools.takewhile(lambda stage: FRAMES not in stage.provides, self._stages))
        return torch.cat(list(self._start(prompt, settings, callback).chunks(stages, LATENTS)), 2)

    def stream(
        self, prompt: str | Request, *, callback: Callable[[Progress], object] | None = None, **settings: Any
    ) -> Stream:
        """The frames of `generate`, in chunks as they are decoded."""
        return self._stream(self._start(prompt, settings, callback))

    def generate(
        self, prompt: str | Request, *, callback: Callable[[Progress], object] | None = None, **settings: Any
    ) -> Video:
        """Make one video.

        The settings are diffusers': negative_prompt, height, width, num_frames, num_inference_steps, guidance_scale,
        flow_shift, fps, seed, image and latents, and any that the model adds. Without a seed, a random one is used
        and recorded. `callback` receives each `Progress`, and cancels by returning False.
        """
        latents: list[Tensor] = []
        stream = self._stream(self._start(prompt, settings, callback, latents))
        frames = np.concatenate(list(stream))
        return Video(frames, torch.cat(latents, 2), stream.settings, stream.timings)


def load(model: str | os.PathLike[str] | None = None, **options: Any) -> Pipeline:
    """A `Pipeline` with its weights loaded. It takes the same keywords."""
    known = Pipeline.__init__.__kwdefaults__ or {}
    for name in options.keys() - known:
        raise VcoreError(f"unknown option {name!r}. {suggest(name, known)}")
    return Pipeline(model, **options).load_weights()
