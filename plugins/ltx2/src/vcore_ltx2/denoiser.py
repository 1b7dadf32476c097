"""LTX-2's prediction, with any given images held in their places."""

import dataclasses
import functools
import math
from collections import defaultdict
from typing import cast

import torch

from vcore.errors import VcoreError
from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling import Branch, Denoiser
from vcore.stage import Run, State
from vcore_ltx2.conditioning import KEYFRAMES
from vcore_ltx2.guidance import Weakened
from vcore_ltx2.passes import LEAST_STEPS, MOST_TOKENS, Passes
from vcore_ltx2.rope import audio_ropes, video_ropes
from vcore_ltx2.spec import AUDIO, LTX2Request, spec_of


class LTX2Denoiser(Denoiser):
    """While it samples, the video has the frames of `Spec.grid`."""

    mixes_prompts = True
    stage = 0

    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        request, spec, device = cast(LTX2Request, run.request), spec_of(run.model), run.runtime.device
        keyframes, grid = state[KEYFRAMES][self.stage], spec.grid(request)
        self.frames, self.part = (
            spec.video_shape(request)[2],
            "refiner" if self.stage and spec.refiner_folder else "dit",
        )
        self.given = {frame: x for frame, x in ((0, keyframes.first), (self.frames, keyframes.last)) if x is not None}
        clean = torch.tensor([frame in self.given for frame in range(grid[0])], dtype=torch.int32)
        self.clean = clean.repeat_interleave(grid[1] * grid[2]).to(device) if self.given else None
        self.ropes = {
            VIDEO: video_ropes(spec.dit, grid, request.fps, keyframes.last is not None, device),
            AUDIO: audio_ropes(spec.dit, spec.audio_shape(request)[2], device),
        }
        # The request was checked at its final size, and a first stage is smaller.
        handle = run.attention(run.model.geometry(request))
        if why := handle.backend.unsupported(handle.plan.case):
            raise VcoreError(f"the attention backend cannot run at {request.height} x {request.width}: {why}")
        self.replays = not self.stage and math.prod(grid) <= MOST_TOKENS and request.num_inference_steps >= LEAST_STEPS
        self.passes = defaultdict[Branch, Passes](Passes)

    def _pinned(self, x: Latents) -> Latents:
        video = x[VIDEO].clone() if self.given else x[VIDEO]
        for frame, latents in self.given.items():
            video[:, :, frame : frame + 1] = latents
        return ByStream({**x, VIDEO: video})

    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        pinned, attention = self._pinned(x), self.attention(branch, step, sigmas[VIDEO])
        if self.stage:  # A step cache has planned for the first stage's steps, and these few are all needed.
            attention = dataclasses.replace(attention, cache=None)
        timesteps = sigmas.map(lambda sigma: x[VIDEO].new_full((1,), sigma) * 1000)
        prompts = [self.text(branch.negative), *([self.text(True)] if branch.mix else [])]
        dit, given = self.run.part(self.part), {"prompts": prompts, "ropes": self.ropes, "attention": attention}
        weakened = {"perturbed": branch.perturbed, "isolated": branch.isolated} if isinstance(branch, Weakened) else {}
        forward = functools.partial(dit, **given, clean=self.clean, **weakened)
        replays = self.replays and attention.steady and self.run.can_replay(self.part)
        velocity = self.passes[branch](dit, forward, pinned, timesteps) if replays else forward(pinned, timesteps)
        if self.given and sigmas[VIDEO]:
            # The sampler moves the given frames too. Guidance must find the clean estimate that the DiT meant.
            velocity[VIDEO] = velocity[VIDEO] + (x[VIDEO] - pinned[VIDEO]) / sigmas[VIDEO]
        return velocity

    def conditioned(self, x: Latents) -> Latents:
        return ByStream({**x, VIDEO: self._pinned(x)[VIDEO][:, :, : self.frames]})


class RefiningDenoiser(LTX2Denoiser):
    stage = 1
