"""Distribution matching distillation (DMD2, arXiv 2405.14867), without its GAN term.

A critic learns the score of the student's samples. The student moves them along the teacher's score minus the critic's.
"""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Literal, Self

import pydantic
import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.few_steps import Timesteps
from vcore.latents import shift_sigma
from vcore.sampling import guide
from vcore.training import Batch, Loss, Network, Role, Task, TrainingMethod, noise_level
from vcore_distill.student import StudentOptions, predict_clean

Ratio = Annotated[float, pydantic.Field(ge=0, le=1)]


class MatchingOptions(StudentOptions):
    """`guidance_scale` and `negative_prompt` default to the teacher's. `shift` also moves the scores' timesteps."""

    timesteps: Timesteps = (1000, 757, 522)
    guidance_scale: float | None = pydantic.Field(None, ge=1)
    negative_prompt: str | None = None
    min_ratio: Ratio = 0.02
    max_ratio: Ratio = 0.98
    critic_loss: Literal["velocity", "x0"] = "velocity"
    student_interval: pydantic.PositiveInt = 5

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min_ratio >= self.max_ratio:
            raise ValueError("min_ratio must be below max_ratio")
        return self


class Matching(TrainingMethod):
    options: MatchingOptions
    needs_clips = False
    few_steps: list[float]

    def prepare(self, task: Task) -> None:
        options, defaults = self.options, task.defaults
        self.few_steps, self._shift = options.steps_for(task), options.shift_for(task)
        self._guidance = options.guidance_scale or max(getattr(defaults, defaults.cfg_setting), 1)
        if self._guidance > 1:
            self.negative_prompt = (
                defaults.negative_prompt if options.negative_prompt is None else options.negative_prompt
            )
        elif options.negative_prompt:
            raise VcoreError("negative_prompt has no effect unless guidance_scale is above 1")

    def roles(self) -> Mapping[str, Role]:
        return {
            "student": Role(exported=True),
            "teacher": Role(False, attention="dense"),
            "critic": Role(attention="dense"),
        }

    @abstractmethod
    def sample(self, student: Network, batch: Batch) -> Tensor:
        """The student's clean latents from one of its steps. Only that step can have a gradient."""

    def _noised(self, clean: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """A timestep for each sample, its noise, and the noisy sample."""
        level = shift_sigma((1000 * batch.uniform()).floor() / 1000, self._shift)
        timesteps = 1000 * level.clamp(self.options.min_ratio, self.options.max_ratio)
        timesteps, noise = timesteps.float().to(batch.device, non_blocking=True), batch.noise()
        return timesteps, noise, clean.lerp(noise, noise_level(timesteps))

    def _student_loss(self, networks: Mapping[str, Network], batch: Batch) -> Loss:
        sample = self.sample(networks["student"], batch)
        with torch.no_grad():
            timesteps, _, noisy = self._noised(sample, batch)
            fake, real = (
                predict_clean(networks[role], noisy, timesteps, batch.condition) for role in ("critic", "teacher")
            )
            if self._guidance > 1:
                real = guide(real, predict_clean(networks["teacher"], noisy, timesteps, batch.negative), self._guidance)
            # A sample that the teacher leaves as it is has no gradient. Any other NaN must stop the run.
            scale = (sample - real).abs().mean((1, 2, 3, 4), keepdim=True)
            gradient = torch.where(scale == 0, 0, (fake - real) / scale)
        loss = (sample - sample.detach() + gradient).square().mean() / 2
        return Loss("student", loss, previews={"sample": sample, "teacher": real, "critic": fake})

    def _critic_loss(self, networks: Mapping[str, Network], batch: Batch) -> Loss:
        with torch.no_grad():
            sample = self.sample(networks["student"], batch)
        timesteps, noise, noisy = self._noised(sample, batch)
        error = networks["critic"](noisy, timesteps, batch.condition) - (noise - sample)
        error = error * noise_level(timesteps) if self.options.critic_loss == "x0" else error
        return Loss("critic", error.square().mean(), previews={"sample": sample})

    def losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        if batch.step % self.options.student_interval == 0:
            yield self._student_loss(networks, batch)
        yield self._critic_loss(networks, batch)
