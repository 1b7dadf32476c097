"""From the prompt to latents, and from those to pixels."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vcore.sampling import guided
from vcore.stage import LATENTS, NOISE, Field, Run, Stage, State
from vcore.training import shifted

from .dit import CHANNELS

STRIDE = 8
TEXT: Field[tuple[Tensor, Tensor]] = Field("text")
"""The prompt and the negative prompt, each [1, 256]."""


class EncodeText(Stage):
    """Counts a prompt's bytes. A real model would run a text encoder, listed in `uses`."""

    name = "text"
    provides = (TEXT,)

    def run(self, state: State, run: Run) -> None:
        def encode(text: str) -> Tensor:
            counts = torch.tensor(list(text.encode()), dtype=torch.long).bincount(minlength=256)
            return F.normalize(counts[None].float()).to(run.runtime.device)

        state[TEXT] = encode(run.request.prompt), encode(run.request.negative_prompt)


class Denoise(Stage):
    """Euler steps along the flow, with classifier-free guidance."""

    name = "denoise"
    needs = (NOISE, TEXT)
    provides = (LATENTS,)
    uses = ("dit",)

    def run(self, state: State, run: Run) -> None:
        request, dit, latents, texts = run.request, run.part("dit"), state[NOISE], state[TEXT]
        steps, geometry = request.num_inference_steps, run.model.geometry(request)
        levels = shifted(torch.linspace(1, 0, steps + 1), request.flow_shift or 1).tolist()
        branches = [run.attention(geometry, negative) for negative in (False, True)]

        def predict(negative: bool) -> Tensor:
            branches[negative].step = step
            return dit(latents, latents.new_full((1,), 1000 * levels[step]), texts[negative], branches[negative])

        for step in range(steps):
            velocity = guided(run, predict, request.guidance_scale) if request.guided else predict(False)
            latents = latents + (levels[step + 1] - levels[step]) * velocity
            run.step(step + 1, steps, "latents", latents)
        state[LATENTS] = iter([latents])


class Upscaler(nn.Module):
    """A `vcore.decoding.Decoder`, which the core's stage `Decode` runs."""

    def __init__(self) -> None:
        super().__init__()
        self.colours = nn.Linear(CHANNELS, 3)

    def decode(self, latents: Tensor, cache: dict[Any, Any]) -> Iterator[Tensor]:
        """[1, channels, frames, h, w] to [frames, height, width, 3] in -1..1."""
        large = F.interpolate(latents[0].transpose(0, 1), scale_factor=STRIDE, mode="bilinear")
        yield self.colours(large.movedim(1, -1).to(self.colours.weight.dtype)).tanh()
