"""What all few-step students share: their timesteps, and their prediction of the clean latents."""

from collections.abc import Callable, Sequence
from typing import Any

import pydantic
from torch import Tensor

from vcore.errors import VcoreError
from vcore.few_steps import StepsOptions
from vcore.latents import shift_sigma
from vcore.training import Task, noise_level

# The schedule of the published causal students (Self-Forcing, arXiv 2506.08009).
CAUSAL_TIMESTEPS = (1000, 750, 500, 250)


class StudentOptions(StepsOptions):
    """With `warp`, the timesteps are moved by `shift`, which is the teacher's flow shift by default."""

    warp: bool = False
    shift: pydantic.PositiveFloat | None = None

    def shift_for(self, task: Task) -> float:
        return self.shift or task.defaults.flow_shift or 1

    def steps_for(self, task: Task) -> list[float]:
        if task.timesteps != (0, 1000):
            raise VcoreError("distillation needs a model with one DiT, and this one has several experts")
        return [
            round(1000 * shift_sigma(t / 1000, self.shift_for(task) if self.warp else 1), 3) for t in self.timesteps
        ]


def blocks_of(task: Task) -> Callable[[int], Sequence[range]]:
    if not task.blocks:
        raise VcoreError(
            "a causal student needs a text-to-video model or a game that has a causal sampler, and its attention"
        )
    return task.blocks


def predict_clean(network: Callable[..., Tensor], noisy: Tensor, timesteps: Tensor, argument: Any) -> Tensor:
    """`argument` is a network's condition, or a rollout's first frame."""
    return noisy - noise_level(timesteps) * network(noisy, timesteps, argument)
