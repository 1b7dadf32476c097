"""Distribution matching distillation (DMD2, arXiv 2405.14867), without its GAN term.

A critic learns the score of the student's samples. The student moves them along the teacher's score minus the critic's.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, Self

import pydantic
import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.options import Options
from vcore.sampling import guide
from vcore.training import Batch, Loss, Network, Role, Task, TrainingMethod, noise_level, shifted

Ratio = Annotated[float, pydantic.Field(ge=0, le=1)]


class DMD2Options(Options):
    """`guidance_scale`, `negative_prompt` and `shift` are the teacher's own by default.

    `shift` moves the timesteps at which samples are scored, and with `warp` also the student's.
    """

    timesteps: tuple[Annotated[float, pydantic.Field(gt=0, le=1000)], ...] = pydantic.Field(
        (1000, 757, 522), min_length=1
    )
    warp: bool = False
    rollout: Literal["simulate", "data_latent"] = "simulate"
    guidance_scale: float | None = pydantic.Field(None, ge=1)
    negative_prompt: str | None = None
    shift: pydantic.PositiveFloat | None = None
    min_ratio: Ratio = 0.02
    max_ratio: Ratio = 0.98
    critic_loss: Literal["velocity", "x0"] = "velocity"
    student_interval: pydantic.PositiveInt = 5

    @pydantic.field_validator("timesteps", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        """One number, or FastVideo's `1000,757,522`."""
        return str(value).split(",") if isinstance(value, str | int | float) else value

    @pydantic.model_validator(mode="after")
    def _ordered(self) -> Self:
        if any(a <= b for a, b in itertools.pairwise(self.timesteps)):
            raise ValueError("timesteps must fall")
        if self.min_ratio >= self.max_ratio:
            raise ValueError("min_ratio must be below max_ratio")
        return self


def _clean(network: Network, noisy: Tensor, timesteps: Tensor, condition: Any) -> Tensor:
    return noisy - noise_level(timesteps) * network(noisy, timesteps, condition)


class DMD2(TrainingMethod):
    options_type = DMD2Options
    options: DMD2Options
    few_steps: list[float]

    def prepare(self, task: Task) -> None:
        options, defaults = self.options, task.defaults
        if task.timesteps != (0, 1000):
            raise VcoreError("dmd2 distils a model with one DiT, and this one has several experts")
        self._shift = options.shift or defaults.flow_shift or 1
        self._guidance = options.guidance_scale or max(getattr(defaults, defaults.cfg_setting), 1)
        if self._guidance > 1:
            self.negative_prompt = (
                defaults.negative_prompt if options.negative_prompt is None else options.negative_prompt
            )
        elif options.negative_prompt:
            raise VcoreError("dmd2's negative_prompt has no effect unless its guidance_scale is above 1")
        self.needs_clips = options.rollout == "data_latent"
        levels = torch.tensor(options.timesteps, dtype=torch.float64) / 1000
        self.few_steps = (1000 * shifted(levels, self._shift if options.warp else 1)).round(decimals=3).tolist()

    def roles(self) -> Mapping[str, Role]:
        return {
            "student": Role(exported=True),
            "teacher": Role(False, attention="dense"),
            "critic": Role(attention="dense"),
        }

    def sample(self, student: Network, batch: Batch) -> Tensor:
        """The student's clean latents from one of its steps. Only that step can have a gradient."""

        def predict(clean: Tensor | None, timestep: float) -> Tensor:
            noisy = batch.noise() if clean is None else clean.lerp(batch.noise(), timestep / 1000)
            return _clean(student, noisy, noisy.new_full((len(noisy),), timestep), batch.condition)

        last = int(torch.randint(len(self.few_steps), (), generator=batch.shared))
        clean = batch.latents if self.needs_clips else None
        with torch.no_grad():
            for timestep in () if self.needs_clips else self.few_steps[:last]:
                clean = predict(clean, timestep)
        return predict(clean, self.few_steps[last])

    def _noised(self, clean: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """A timestep for each sample, its noise, and the noisy sample."""
        level = shifted((1000 * batch.uniform()).floor() / 1000, self._shift)
        timesteps = 1000 * level.clamp(self.options.min_ratio, self.options.max_ratio)
        timesteps, noise = timesteps.float().to(batch.device, non_blocking=True), batch.noise()
        return timesteps, noise, clean.lerp(noise, noise_level(timesteps))

    def _student_loss(self, networks: Mapping[str, Network], batch: Batch) -> Loss:
        sample = self.sample(networks["student"], batch)
        with torch.no_grad():
            timesteps, _, noisy = self._noised(sample, batch)
            fake, real = (_clean(networks[role], noisy, timesteps, batch.condition) for role in ("critic", "teacher"))
            if self._guidance > 1:
                real = guide(real, _clean(networks["teacher"], noisy, timesteps, batch.negative), self._guidance)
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
