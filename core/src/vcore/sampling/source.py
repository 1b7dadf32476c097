"""Video-to-video: the stage that encodes a source clip, so that sampling starts from it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from vcore.latents import VIDEO
from vcore.request import Request
from vcore.sampling.denoise import Denoise
from vcore.stage import LATENTS, NOISE, Frames, Run, Stage, State


def to_pixels(frames: Frames, device: torch.device) -> Tensor:
    """From uint8 [frames, height, width, 3] to float32 [3, frames, height, width] in -1..1."""
    return torch.tensor(frames, device=device).float().div_(255).mul_(2).sub_(1).movedim(-1, 0)


class EncodeVideo(Stage):
    """Mixes the request's `video` into the noise, at the level where `denoise` takes its first step.

    `encode` takes the result of `to_pixels`, and returns normalised latents in the noise's shape.
    """

    name, needs, provides = "encode", (NOISE,), (NOISE,)

    def __init__(self, encode: Callable[[Tensor, Run], Tensor], uses: Sequence[str], denoise: Denoise) -> None:
        super().__init__()
        self._encode, self.uses, self._denoise = encode, uses, denoise

    def applies(self, request: Request) -> bool:
        return request.strength is not None

    def latents(self, run: Run) -> Tensor:
        assert run.request.video
        return self._encode(to_pixels(run.request.video.frames, run.runtime.device), run).float()

    def run(self, state: State, run: Run) -> None:
        sigma = self._denoise.remaining(run.component("sampler"))[0][VIDEO]
        state[NOISE] = self.latents(run).to(state[NOISE].device).lerp(state[NOISE], sigma)


class Encoded(Stage):
    """The source's latents as they are, for `Pipeline.encode`."""

    name, provides = "encode", (LATENTS,)

    def __init__(self, stage: EncodeVideo) -> None:
        super().__init__()
        self._stage, self.uses = stage, stage.uses

    def run(self, state: State, run: Run) -> None:
        state[LATENTS] = iter([self._stage.latents(run)])
