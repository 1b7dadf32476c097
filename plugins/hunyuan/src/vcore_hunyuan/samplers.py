"""The stage that turns noise into latents."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.few_steps import take_few_steps
from vcore.flow import Velocity, with_guidance
from vcore.parts import Files, Part
from vcore.sampling import Noise, make_scheduler, scheduler_steps
from vcore.stage import LATENTS, NOISE, Run, Stage, State
from vcore_hunyuan.conditioning import TEXT, Prompt
from vcore_hunyuan.request import HunyuanRequest


def _schedule(checkpoint: Checkpoint, steps: int, shift: float | None) -> Any:
    """The checkpoint's scheduler on this model's noise levels, which fall evenly from 1 to 0 before the shift."""
    scheduler = make_scheduler(checkpoint, steps, shift)
    try:
        scheduler.set_timesteps(sigmas=np.linspace(1, 0, steps + 1)[:-1])
        scheduler.set_begin_index(0)
    except (TypeError, ValueError) as error:
        name = type(scheduler).__name__
        raise VcoreError(f"{checkpoint.name}: {name} cannot take HunyuanVideo's noise levels: {error}") from error
    return scheduler


def scheduler(checkpoint: Checkpoint) -> Part:
    def read(folder: str) -> Any:
        _schedule(checkpoint, 2, 1)
        return functools.partial(_schedule, checkpoint)

    return Files("scheduler", read, ("*.json",))


def embedded_guidance(scale: float, dtype: torch.dtype) -> float:
    """The DiT's `guidance`, rounded as diffusers and FastVideo round it: in bfloat16, a scale of 6 gives 6016.

    The network takes sines of this number, so 6000 is quite another input, and would make another video from a seed.
    """
    return float(torch.tensor(scale, dtype=dtype) * 1000)


def _predictor(run: Run, prompt: Prompt, negative: bool) -> Velocity:
    """One CFG branch. Each has its own text length, and so its own plan."""
    geometry = dataclasses.replace(run.model.geometry(run.request), text_length=prompt.text.shape[1])
    dit, attention = run.part("dit"), run.attention(geometry, negative)
    guidance = embedded_guidance(run.request.guidance_scale, run.runtime.dtype)

    def predict(latents: Tensor, timestep: float, step: int) -> Tensor:
        attention.step = step
        timesteps, strength = latents.new_full((1,), timestep), latents.new_full((1,), guidance)
        return dit(latents, timesteps, prompt.text, prompt.pooled, strength, attention).float()

    return predict


class Denoise(Stage):
    name = "denoise"
    needs = (NOISE, TEXT)
    provides = (LATENTS,)
    uses = ("scheduler", "dit")

    def __init__(self, few_steps: bool) -> None:
        super().__init__()
        self.few_steps = few_steps

    def run(self, state: State, run: Run) -> None:
        request, prompts, noise = cast(HunyuanRequest, run.request), state[TEXT], state[NOISE]
        positive = _predictor(run, prompts.positive, False)
        negative = _predictor(run, prompts.negative, True) if prompts.negative else None
        velocity = with_guidance(run, positive, negative, request.true_cfg_scale)

        def scheduled(latents: Tensor) -> Iterator[Tensor]:
            schedule = run.part("scheduler")(request.num_inference_steps, request.flow_shift)
            return scheduler_steps(schedule, latents, velocity, run)

        steps = (
            take_few_steps(noise, request, velocity, lambda: Noise().draw(run)) if self.few_steps else scheduled(noise)
        )
        for done, latents in enumerate(steps, 1):
            run.step(done, request.num_inference_steps, "latents", latents)
        state[LATENTS] = iter([latents])
