"""VACE's prediction. While it samples, a latent frame for each reference picture comes before the video."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from vcore.latents import Latents
from vcore.request import at_step
from vcore.sampling import Branch
from vcore.stage import Run
from vcore_wan.denoiser import WanDenoiser, draw
from vcore_wan.dit import Context
from vcore_wan.vace.conditioning import CONTROL, VaceRequest, references
from vcore_wan.vace.dit import ControlContext


def draw_with_references(shape: Sequence[int], run: Run) -> Tensor:
    batch, channels, frames, *size = shape
    return draw((batch, channels, len(references(run.request)) + frames, *size), run)


class VaceDenoiser(WanDenoiser):
    def context(self, dit: Any, branch: Branch) -> Context:
        scale = cast(VaceRequest, self.request).conditioning_scale
        scales = [at_step(scale, number) for number in range(len(self.spec.dit.vace_layers))]
        return ControlContext(**vars(super().context(dit, branch)), control=self.state[CONTROL], scales=scales)

    def conditioned(self, x: Latents) -> Latents:
        return x.map(lambda latents: latents[:, :, len(references(self.request)) :])
