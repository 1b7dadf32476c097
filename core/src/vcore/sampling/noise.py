"""Seeded noise."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vcore.options import Options
from vcore.stage import NOISE, Run, Stage, State

Draw = Callable[[Sequence[int], Run], Tensor]


def draw_noise(shape: Sequence[int], run: Run, dtype: torch.dtype = torch.float32) -> Tensor:
    """Drawn on the CPU, so that a seed gives the same noise on every device, and the same as in diffusers."""
    device = run.runtime.device
    noise = torch.randn(tuple(shape), generator=run.generator, dtype=dtype, pin_memory=device.type == "cuda")
    return noise.to(device, non_blocking=True)


def draw_by_frame(shape: Sequence[int], run: Run, dtype: torch.dtype) -> Tensor:
    """Float32 noise in the latents' shape, drawn with frames before channels, as some publishers' code does."""
    batch, channels, frames, *size = shape
    return draw_noise((batch, frames, channels, *size), run, dtype).transpose(1, 2).float()


class Noise(Stage):
    """The request's own `latents`, or noise from its seed."""

    name = "noise"
    provides = (NOISE,)

    def __init__(self, options: Options | None = None, draw: Draw = draw_noise) -> None:
        super().__init__(options)
        self._draw = draw

    def run(self, state: State, run: Run) -> None:
        given = run.request.latents
        state[NOISE] = self.draw(run) if given is None else given.detach().to(run.runtime.device, torch.float32)

    def draw(self, run: Run) -> Tensor:
        return self._draw(run.model.latent_shape(run.request), run)
