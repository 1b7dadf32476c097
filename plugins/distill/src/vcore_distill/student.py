"""What all few-step students share: their steps, and their prediction of the clean latents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pydantic
import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.few_steps import StepsOptions
from vcore.latents import VIDEO, ByStream, Latents, Sigmas, shift_sigma
from vcore.training import Task, noise_level

# The schedule of the published causal students (Self-Forcing, arXiv 2506.08009).
CAUSAL_TIMESTEPS = (1000, 750, 500, 250)


@dataclass(frozen=True)
class Step:
    """`network` names the student's expert that takes it."""

    network: str
    timesteps: ByStream[float]

    @property
    def sigmas(self) -> Sigmas:
        return self.timesteps / 1000

    def predict(self, network: Callable[..., Latents], noisy: Latents, argument: Any) -> Latents:
        timesteps = noisy.map(lambda x, timestep: x.new_full((len(x),), timestep), self.timesteps)
        return predict_clean(network, noisy, timesteps, argument)


class StudentOptions(StepsOptions):
    """With `warp`, the timesteps are moved by `shift`, which is the teacher's flow shift by default."""

    warp: bool = False
    shift: pydantic.PositiveFloat | None = None

    def shift_for(self, task: Task) -> float:
        return self.shift or task.shifts[VIDEO]

    def steps_for(self, task: Task) -> list[Step]:
        if task.timesteps != (0, 1000):
            raise VcoreError("distillation trains all of a model's experts in one run, so leave out `expert`")
        steps, experts = [], task.networks_of("student")
        for listed in self.timesteps:
            timestep = round(1000 * shift_sigma(listed / 1000, self.shift_for(task) if self.warp else 1), 3)
            network = next(name for name, (least, _) in experts.items() if timestep >= least)
            steps.append(Step(network, task.by_stream(torch.tensor(timestep, dtype=torch.float64)).map(float)))
        for name, (least, most) in experts.items():
            if all(step.network != name for step in steps):
                each = ", ".join(f"{timestep:g}" for timestep in timesteps_of(steps))
                raise VcoreError(f"none of the timesteps ({each}) is for the expert from {most:g} down to {least:g}")
        return steps


def timesteps_of(steps: Sequence[Step]) -> list[float]:
    return [step.timesteps[VIDEO] for step in steps]


def blocks_of(task: Task) -> Callable[[int], Sequence[range]]:
    if not task.blocks:
        raise VcoreError(
            "a causal student needs a text-to-video model or a game that has a causal sampler, and its attention"
        )
    return task.blocks


def predict_clean(
    network: Callable[..., Latents], noisy: Latents, timesteps: ByStream[Tensor], argument: Any
) -> Latents:
    """`argument` is a network's condition, or a rollout's first frame."""
    return noisy - timesteps.map(noise_level, noisy) * network(noisy, timesteps, argument)
