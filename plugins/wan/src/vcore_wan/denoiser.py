"""Wan's prediction, from whichever expert a step belongs to."""

from collections.abc import Sequence
from typing import Any, cast

from torch import Tensor

from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling import Branch, Denoiser, draw_by_frame, draw_noise
from vcore.stage import Run, State
from vcore_wan.conditioning import IMAGE, FirstFrame, with_channels, with_first_frame
from vcore_wan.dit import Context
from vcore_wan.spec import EXPERTS, WanRequest, spec_of


def draw(shape: Sequence[int], run: Run) -> Tensor:
    """For FastVideo's samplers as it draws, so that its seeds carry over: by frame, and in the DiT's precision."""
    few_steps = run.component("sampler").takes_timesteps
    return draw_by_frame(shape, run, run.runtime.dtype) if few_steps else draw_noise(shape, run)


class WanDenoiser(Denoiser):
    mixes_prompts = True

    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        self.spec, self.request = spec_of(run.model), cast(WanRequest, run.request)
        self.image = FirstFrame() if run.model.takes_image == "never" or self.spec.task == "vace" else state[IMAGE]
        self.pinned = None if self.spec.task == "i2v" else self.image.latents
        self._contexts: dict[tuple[int, Branch], Context] = {}

    def context(self, dit: Any, branch: Branch) -> Context:
        context = dit.context(self.text(branch.negative), self.image.clip)
        context.negative = dit.context(self.text(True)) if branch.mix else None
        return context

    def noise(self, shape: Sequence[int]) -> Tensor:
        return draw(shape, self.run)

    def conditioned(self, x: Latents) -> Latents:
        return self._with_pinned(x)

    def _with_pinned(self, x: Latents) -> Latents:
        return x if self.pinned is None else x.map(with_first_frame, self.pinned)

    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        sigma, inputs = sigmas[VIDEO], self._with_pinned(x)[VIDEO]
        expert = self.request.expert(step, sigma)
        # The other expert has finished, and its cached keys would take room from this one's weights.
        self._contexts = {key: context for key, context in self._contexts.items() if key[0] == expert}
        self.handles = {key: handle for key, handle in self.handles.items() if key[0] == expert}
        dit = self.run.part(list(EXPERTS)[expert])
        if (expert, branch) not in self._contexts:
            self._contexts[expert, branch] = self.context(dit, branch)
        timesteps = inputs.new_full((1,) if self.pinned is None else (1, inputs.shape[2]), 1000 * sigma)
        if self.pinned is not None:
            timesteps[:, 0].zero_()
        elif self.image.latents is not None:
            inputs = with_channels(inputs, self.image.latents, self.spec.vae, self.request.last_image is not None)
        attention = self.attention(branch, step, sigma, expert=expert)
        return ByStream({VIDEO: dit(inputs, timesteps, self._contexts[expert, branch], attention)})
