"""MiniMax-H3's prediction, and the stage that samples with it."""

import dataclasses
from functools import partial

import torch

from vcore.attention import Geometry
from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling import TEXT, Branch, Denoise, Denoiser
from vcore.stage import NOISE, Run, State
from vcore_minimax.conditioning import CONDITIONS
from vcore_minimax.dit import Context
from vcore_minimax.layout import lay_out
from vcore_minimax.spec import AUDIO


class MiniMaxDenoiser(Denoiser):
    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        # Each prompt has its own length, and so its own positions and plan.
        self._prompts: dict[bool, tuple[Geometry, Context]] = {}

    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        dit = self.run.part("dit")
        if branch.negative not in self._prompts:
            prompt, conditions = self.text(branch.negative), self.state[CONDITIONS]
            geometry = self.run.model.geometry(self.run.request)
            layout = lay_out(geometry.grid, x[AUDIO].shape[2], prompt.in_picture, conditions)
            geometry = dataclasses.replace(geometry, text_length=sum(layout.segments), segments=layout.segments)
            attention = self.attention(branch, step, sigmas[VIDEO], geometry)
            self._prompts[branch.negative] = geometry, dit.context(prompt.text, conditions, layout, attention)
        geometry, context = self._prompts[branch.negative]
        return dit(x, sigmas, context, self.attention(branch, step, sigmas[VIDEO], geometry))


class DenoiseBoth(Denoise):
    """Shows the DiT the whole schedule first, so that AdaLN's weights are read once."""

    def __init__(self) -> None:
        super().__init__(MiniMaxDenoiser, needs=(NOISE, TEXT, CONDITIONS), streams=[AUDIO])

    def _levels(self, run: Run) -> list[Sigmas]:
        """Some samplers round their noise levels or add more, so a spare one rehearses on zeros."""
        sampler, levels = run.component("sampler"), []
        sampler.generator = torch.Generator()
        zeros = ByStream(run.model.latent_shapes(run.request)).map(partial(torch.zeros, device=run.runtime.device))

        def velocity(x: Latents, sigmas: Sigmas, step: int) -> Latents:
            levels.append(sigmas)
            return zeros

        for _ in sampler.steps(zeros, self.remaining(sampler), velocity, lambda: zeros):
            pass
        return levels

    def run(self, state: State, run: Run) -> None:
        run.part("dit").prepare(self._levels(run))
        super().run(state, run)
