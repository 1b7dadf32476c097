"""The stages that sample: from noise, and again at twice the size. Noise is drawn in diffusers' order and layouts."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore.decoding import exact_convolutions
from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling import TEXT, Denoise, Denoiser, EncodeVideo, Guidance, Sampler, draw_noise, latents_field
from vcore.stage import LATENTS, NOISE, Run, State
from vcore_ltx2.conditioning import KEYFRAMES
from vcore_ltx2.denoiser import LTX2Denoiser, RefiningDenoiser
from vcore_ltx2.presets import REFINING_SIGMAS
from vcore_ltx2.spec import AUDIO, LTX2Request, spec_of
from vcore_ltx2.vae.video import denormalised, normalised


class _Pass:
    """The run as one stage of two sees it: with a request of its own."""

    def __init__(self, run: Run, request: LTX2Request, guided: bool = True) -> None:
        self._run, self.request, self._guided = run, request, guided

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    def component(self, kind: str) -> Any:
        component = self._run.component(kind) if self._guided or kind != "guidance" else Guidance()
        component.request, component.model = self.request, self._run.model
        return component


def _video_noise(request: LTX2Request, run: Run, by_token: bool) -> Tensor:
    spec = spec_of(run.model)
    if not by_token:
        return draw_noise(spec.video_shape(request), run)
    _, channels, frames, _, _ = spec.video_shape(request)
    return draw_noise((1, *spec.grid(request), channels), run).movedim(-1, 1)[:, :, :frames]


def _audio_noise(run: Run, by_token: bool) -> Tensor:
    _, channels, length, bins = shape = spec_of(run.model).audio_shape(run.request)
    return draw_noise((1, length, channels, bins), run).transpose(1, 2) if by_token else draw_noise(shape, run)


def first_noise(shape: Sequence[int], run: Run) -> Tensor:
    request = cast(LTX2Request, run.request)
    return _video_noise(request.first_stage(), run, by_token=request.last_image is not None)


def _with_room(video: Tensor, request: LTX2Request) -> Tensor:
    """With the frame that a last image takes."""
    return F.pad(video, (0, 0, 0, 0, 0, 1)) if request.last_image else video


class FirstStage(Denoise):
    def __init__(self) -> None:
        super().__init__(LTX2Denoiser, (NOISE, TEXT, KEYFRAMES), streams=[AUDIO])

    def start(self, state: State, denoiser: Denoiser) -> Latents:
        request = cast(LTX2Request, denoiser.run.request)
        audio = _audio_noise(denoiser.run, by_token=request.last_image is not None)
        return ByStream({VIDEO: _with_room(state[NOISE], request), AUDIO: audio})

    def sigmas(self, sampler: Sampler) -> Sequence[Sigmas]:
        """Stretched so that the last step starts at the scheduler's level. A large shift would leave it near 1."""
        *levels, end = super().sigmas(sampler)
        last = spec_of(sampler.model).scheduler.last_sigma
        if sampler.request.sigmas or not last or len(levels) == 1 or math.isclose(levels[-1][VIDEO], 1, rel_tol=1e-15):
            return [*levels, end]
        return [*(1 - (1 - level) * (1 - last) / (1 - levels[-1]) for level in levels), end]

    def run(self, state: State, run: Run) -> None:
        super().run(state, cast(Run, _Pass(run, cast(LTX2Request, run.request).first_stage())))


class EncodeForFirstStage(EncodeVideo):
    def run(self, state: State, run: Run) -> None:
        super().run(state, cast(Run, _Pass(run, cast(LTX2Request, run.request).first_stage())))


class SecondStage(Denoise):
    """Unguided, on the last of the distilled sigmas. Without `refine` it hands the latents on as they are."""

    name = "refine"

    def __init__(self, dit: str) -> None:
        needs = (LATENTS, latents_field(AUDIO), TEXT, KEYFRAMES)
        super().__init__(RefiningDenoiser, needs, ("statistics", "upsampler", dit), [AUDIO])

    def start(self, state: State, denoiser: Denoiser) -> Latents:
        run, request = denoiser.run, cast(LTX2Request, denoiser.run.request)
        statistics, upsampler = run.part("statistics"), run.part("upsampler")
        small = denormalised(torch.cat(list(state[LATENTS]), 2), statistics)
        with exact_convolutions():
            video = normalised(upsampler(small.to(next(upsampler.parameters()).dtype)), statistics)
        noise = _video_noise(request, run, by_token=request.last_image is not None or request.image is None)
        audio = state[latents_field(AUDIO)].lerp(_audio_noise(run, by_token=True), REFINING_SIGMAS[0])
        return ByStream({VIDEO: _with_room(video.lerp(noise, REFINING_SIGMAS[0]), request), AUDIO: audio})

    def run(self, state: State, run: Run) -> None:
        request = cast(LTX2Request, run.request)
        if not request.refine:
            state[LATENTS] = iter(list(state[LATENTS]))
            return
        steps = {"sigmas": REFINING_SIGMAS, "num_inference_steps": len(REFINING_SIGMAS), "guidance_scale": 1.0}
        own = request.model_copy(update={**steps, "strength": None})
        super().run(state, cast(Run, _Pass(run, own, guided=False)))
