"""Fine-tuning by flow matching."""

import math
from collections.abc import Iterator, Mapping
from typing import Literal, Self

import pydantic
import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.latents import shift_sigma
from vcore.options import Options
from vcore.training import Batch, Loss, Network, Role, Task, TrainingMethod, noise_level

LEVELS = 1000


class FinetuneOptions(Options):
    """By default `shift` is the model's flow shift. With `frames_per_block`, each block has a timestep of its own."""

    density: Literal["uniform", "logit_normal", "mode"] = "uniform"
    logit_mean: float | None = None
    logit_std: pydantic.PositiveFloat | None = None
    mode_scale: float | None = pydantic.Field(None, ge=-1, le=2 / (math.pi - 2))
    weighting: Literal["none", "sigma_sqrt", "cosmap", "diffusion_forcing"] = "none"
    shift: pydantic.PositiveFloat | None = None
    precondition_outputs: bool = False
    frames_per_block: pydantic.PositiveInt | None = None

    @pydantic.model_validator(mode="after")
    def _all_apply(self) -> Self:
        for name, density in (("logit_mean", "logit_normal"), ("logit_std", "logit_normal"), ("mode_scale", "mode")):
            if getattr(self, name) is not None and self.density != density:
                raise ValueError(f"{name} goes with the density {density}, not {self.density}")
        return self

    def position(self, uniform: Tensor) -> Tensor:
        """From uniform draws to places in the table of noise levels, where 0 is pure noise."""
        if self.density == "logit_normal":
            return torch.sigmoid((self.logit_mean or 0) + (self.logit_std or 1) * torch.special.ndtri(uniform))
        if self.density == "mode":
            scale = 1.29 if self.mode_scale is None else self.mode_scale  # diffusers' default
            return 1 - uniform - scale * (torch.cos(math.pi * uniform / 2) ** 2 - 1 + uniform)
        return uniform

    def weights(self, sigmas: Tensor) -> Tensor:
        """The loss's weight at each level of the whole table."""
        weights = torch.ones_like(sigmas)
        if self.weighting == "sigma_sqrt":
            weights = sigmas**-2
        elif self.weighting == "cosmap":
            weights = 2 / (math.pi * (1 - 2 * sigmas + 2 * sigmas**2))
        elif self.weighting == "diffusion_forcing":
            bell = torch.exp(-2 * (torch.arange(LEVELS, dtype=sigmas.dtype) / LEVELS - 0.5) ** 2)
            weights = (bell - bell.min()) / (bell - bell.min()).mean()
        # The error of the predicted clean latents is sigma times that of the velocity.
        return weights * sigmas**2 if self.precondition_outputs else weights


class Finetune(TrainingMethod):
    options_type = FinetuneOptions
    options: FinetuneOptions

    def prepare(self, task: Task) -> None:
        if self.options.frames_per_block and not task.timesteps_by_frame:
            raise VcoreError("frames_per_block needs a model that takes a timestep for each frame")
        levels = torch.arange(LEVELS, 0, -1, dtype=torch.float64) / LEVELS
        sigmas, (least, most) = shift_sigma(levels, self.options.shift or task.defaults.flow_shift or 1), task.timesteps
        own = (1000 * sigmas >= least) & ((1000 * sigmas < most) | (most == 1000))
        if not own.any():
            raise VcoreError(f"at this shift no noise level lies in the expert's timesteps, {least:g} to {most:g}")
        self._table = torch.stack([1000 * sigmas, self.options.weights(sigmas)], 1)[own].float()

    def roles(self) -> Mapping[str, Role]:
        return {"student": Role(exported=True)}

    def losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        assert batch.latents is not None
        clean, block, frames = batch.latents, self.options.frames_per_block, batch.latents.shape[2]
        uniform = (
            batch.uniform(-(-frames // block)).repeat_interleave(block, 1)[:, :frames] if block else batch.uniform()
        )
        index = (self.options.position(uniform) * len(self._table)).long().clamp(0, len(self._table) - 1)
        timesteps, weights = self._table[index].to(batch.device, non_blocking=True).unbind(-1)
        noise, sigma = batch.noise(), noise_level(timesteps)
        noisy = clean.lerp(noise, sigma)
        velocity = networks["student"](noisy, timesteps, batch.condition)
        loss = (weights.view_as(sigma) * (velocity - (noise - clean)).square()).mean()
        yield Loss("student", loss, previews={"data": clean, "prediction": noisy - sigma * velocity.detach()})
