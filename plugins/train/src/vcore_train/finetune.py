"""Fine-tuning by flow matching."""

import math
import operator
from collections.abc import Iterator, Mapping
from typing import Literal, Self

import pydantic
import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.latents import VIDEO, shift_sigma
from vcore.options import Options
from vcore.training import Batch, Loss, Network, Role, Task, TrainingMethod, noise_level

LEVELS = 1000


class FinetuneOptions(Options):
    """By default `shift` is the model's flow shift. With `frames_per_block`, each block has a timestep of its own.

    `uniform_share` is the share of draws that are uniform instead of following the `density`. With the `target`
    teacher, the velocity to match is a frozen model's instead of the data's.
    """

    density: Literal["uniform", "logit_normal", "mode"] = "uniform"
    logit_mean: float | None = None
    logit_std: pydantic.PositiveFloat | None = None
    mode_scale: float | None = pydantic.Field(None, ge=-1, le=2 / (math.pi - 2))
    uniform_share: float = pydantic.Field(0, ge=0, le=1)
    weighting: Literal["none", "sigma_sqrt", "cosmap", "diffusion_forcing"] = "none"
    shift: pydantic.PositiveFloat | None = None
    precondition_outputs: bool = False
    target: Literal["data", "teacher"] = "data"
    frames_per_block: pydantic.PositiveInt | None = None

    @pydantic.model_validator(mode="after")
    def _all_apply(self) -> Self:
        for name, density in (("logit_mean", "logit_normal"), ("logit_std", "logit_normal"), ("mode_scale", "mode")):
            if getattr(self, name) is not None and self.density != density:
                raise ValueError(f"{name} goes with the density {density}, not {self.density}")
        if self.uniform_share and self.density == "uniform":
            raise ValueError("uniform_share goes with the density logit_normal or mode")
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
    """Each expert takes the batch in every step, at timesteps of its own. The streams' losses are added."""

    options_type = FinetuneOptions
    options: FinetuneOptions
    takes_streams = takes_experts = True

    def prepare(self, task: Task) -> None:
        if self.options.frames_per_block and not task.timesteps_by_frame:
            raise VcoreError("frames_per_block needs a model that takes a timestep for each frame")
        if len({tuple(task.networks_of(role).values()) for role in self.roles()}) > 1:
            raise VcoreError("the teacher must have the student's experts, at the same timesteps")
        levels = torch.arange(LEVELS, 0, -1, dtype=torch.float64) / LEVELS
        video = 1000 * shift_sigma(levels, self.options.shift or task.shifts[VIDEO])
        columns = task.by_stream(video).map(lambda t: torch.stack([t, self.options.weights(t / 1000)], 1).float())
        self._tables = {}
        for name, (least, most) in task.networks_of("student").items():
            own = (video >= least) & ((video < most) | (most == 1000))
            if not own.any():
                raise VcoreError(f"at this shift no noise level lies in the expert's timesteps, {least:g} to {most:g}")
            self._tables[name] = columns.map(operator.getitem, own)

    def roles(self) -> Mapping[str, Role]:
        teacher = {"teacher": Role(False, attention="dense")} if self.options.target == "teacher" else {}
        return {"student": Role(exported=True), **teacher}

    def _places(self, batch: Batch, frames: int) -> Tensor:
        """[batch] or [batch, frames], from 0 at pure noise up to 1."""
        block, share = self.options.frames_per_block, self.options.uniform_share
        shape = [-(-frames // block)] if block else []
        places = self.options.position(uniform := batch.uniform(*shape))
        places = torch.where(batch.uniform(*shape) < share, uniform, places) if share else places
        return places.repeat_interleave(block, 1)[:, :frames] if block else places

    def losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        clean = batch.streams
        for name, tables in self._tables.items():
            count = len(tables[VIDEO])
            index = (self._places(batch, clean[VIDEO].shape[2]) * count).long().clamp(0, count - 1)
            drawn = tables.map(operator.getitem, index).map(lambda x: x.to(batch.device, non_blocking=True))
            timesteps, weights = drawn.map(lambda x: x[..., 0]), drawn.map(lambda x: x[..., 1])
            noise, sigma = batch.noises(), timesteps.map(noise_level, clean)
            noisy = clean.map(Tensor.lerp, noise, sigma)
            target = noise - clean
            if self.options.target == "teacher":
                with torch.no_grad():
                    target = networks[name.replace("student", "teacher")](noisy, timesteps, batch.condition)
            velocity = networks[name](noisy, timesteps, batch.condition)
            errors = weights.map(Tensor.view_as, sigma) * (velocity - target).map(Tensor.square)
            prediction = noisy[VIDEO] - sigma[VIDEO] * velocity[VIDEO].detach()
            yield Loss.summed(name, errors.map(Tensor.mean), {"data": clean[VIDEO], "prediction": prediction})
