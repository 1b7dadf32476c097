"""The stages that turn noise into latents."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from vcore.attention import Attention
from vcore.few_steps import take_few_steps
from vcore.sampling import Noise, draw_by_frame, guided, scheduler_steps
from vcore.stage import LATENTS, NOISE, Run, Stage, State
from vcore_wan.conditioning import IMAGE, TEXT, FirstFrame, Prompts
from vcore_wan.dit import Context
from vcore_wan.request import WanRequest

EXPERTS = ("dit", "dit_2")


class Velocity:
    """The guided prediction for one request, from whichever expert a timestep belongs to."""

    def __init__(self, run: Run, prompts: Prompts, image: FirstFrame, boundary: float | None) -> None:
        self.run, self.prompts, self.image, self.boundary = run, prompts, image, boundary
        self.request = cast(WanRequest, run.request)
        self._branches: dict[tuple[int, bool], tuple[Context, Attention]] = {}

    def pinned(self, latents: Tensor) -> Tensor:
        """TI2V holds the first frame at the image."""
        return latents if self.image.latent is None else torch.cat([self.image.latent, latents[:, :, 1:]], 2)

    def __call__(self, latents: Tensor, timestep: float, step: int) -> Tensor:
        expert = int(self.boundary is not None and timestep < self.boundary)
        # The other expert has finished, and its cached keys would take room from this one's weights.
        self._branches = {key: branch for key, branch in self._branches.items() if key[0] == expert}
        dit, scale = self.run.part(EXPERTS[expert]), self.request.scale(expert)
        inputs = self.pinned(latents)
        if self.image.channels is not None:
            inputs = torch.cat([inputs, self.image.channels], 1)
        timesteps = latents.new_full((1,) if self.image.latent is None else (1, latents.shape[2]), timestep)
        if self.image.latent is not None:
            timesteps[:, 0].zero_()

        def predict(negative: bool) -> Tensor:
            text = self.prompts.negative if negative else self.prompts.positive
            if (expert, negative) not in self._branches:
                attention = self.run.attention(self.run.model.geometry(self.request), negative)
                self._branches[expert, negative] = dit.context(text, self.image.clip), attention
            context, attention = self._branches[expert, negative]
            attention.step = step
            return dit(inputs, timesteps, context, attention)

        return (
            predict(False).float() if scale == 1 or self.prompts.negative is None else guided(self.run, predict, scale)
        )


class Sampler(Stage):
    name = "denoise"
    provides = (LATENTS,)
    parts: tuple[str, ...] = ()
    """What it uses beside the experts."""

    def __init__(self, boundary: float | None, takes_image: bool) -> None:
        super().__init__()
        self.boundary = boundary
        self.needs = (NOISE, TEXT, IMAGE) if takes_image else (NOISE, TEXT)
        self.uses = (*self.parts, *EXPERTS[: 1 if boundary is None else 2])

    @abstractmethod
    def steps(self, latents: Tensor, velocity: Velocity) -> Iterator[Tensor]:
        """The latents after each step."""

    def run(self, state: State, run: Run) -> None:
        velocity = Velocity(run, state[TEXT], state[IMAGE] if IMAGE in self.needs else FirstFrame(), self.boundary)
        for done, latents in enumerate(self.steps(state[NOISE], velocity), 1):
            run.step(done, run.request.num_inference_steps, "latents", latents)
        state[LATENTS] = iter([velocity.pinned(latents)])


class Scheduled(Sampler):
    """Many steps under the checkpoint's own diffusers scheduler."""

    parts = ("scheduler",)

    def steps(self, latents: Tensor, velocity: Velocity) -> Iterator[Tensor]:
        run, request = velocity.run, velocity.request
        scheduler = run.part("scheduler")(request.num_inference_steps, request.flow_shift)
        return scheduler_steps(scheduler, latents, velocity, run)


class DMDNoise(Noise):
    """As FastVideo draws it, so that its seeds carry over: frames before channels, in the DiT's precision."""

    def draw(self, run: Run) -> Tensor:
        return draw_by_frame(run.model.latent_shape(run.request), run, run.runtime.dtype)


class DMD(Sampler):
    """A few steps of a distilled model: predict the clean latents, then add fresh noise for the next step."""

    def steps(self, latents: Tensor, velocity: Velocity) -> Iterator[Tensor]:
        return take_few_steps(latents, velocity.request, velocity, lambda: DMDNoise().draw(velocity.run))
