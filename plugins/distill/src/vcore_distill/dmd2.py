"""DMD2's student, which denoises a whole clip in each of a few steps."""

import itertools
from collections.abc import Mapping
from typing import Literal

import torch
from torch import Tensor

from vcore.latents import Latents
from vcore.training import Batch, Network, Task
from vcore_distill.matching import Matching, MatchingOptions


class DMD2Options(MatchingOptions):
    rollout: Literal["simulate", "data_latent"] = "simulate"


class DMD2(Matching):
    options_type = DMD2Options
    options: DMD2Options

    def prepare(self, task: Task) -> None:
        super().prepare(task)
        self.needs_clips = self.options.rollout == "data_latent"

    @torch.no_grad()
    def _input(self, networks: Mapping[str, Network], batch: Batch, last: int) -> Latents:
        """The noisy latents of a step: from a clip, or as the model's few-step sampler reaches them."""
        x = batch.noises()
        if self.needs_clips:
            return batch.streams.map(Tensor.lerp, x, self._steps[last].sigmas)
        for now, after in itertools.pairwise(self._steps[: last + 1]):
            clean = now.predict(networks[now.network], x, batch.condition)
            if self._task.renoises:
                x = clean.map(Tensor.lerp, batch.noises(), after.sigmas)
            else:
                x = clean.map(Tensor.lerp, x, after.sigmas / now.sigmas)
        return x

    def sample(self, networks: Mapping[str, Network], batch: Batch) -> tuple[str, Latents]:
        step = self._steps[last := int(torch.randint(len(self._steps), (), generator=batch.shared))]
        return step.network, step.predict(networks[step.network], self._input(networks, batch, last), batch.condition)
