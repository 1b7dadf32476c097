"""Step-Video's prediction."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling import Branch, Denoiser, draw_by_frame
from vcore.stage import Run, State
from vcore_stepvideo.conditioning import velocity
from vcore_stepvideo.dit import Context
from vcore_stepvideo.spec import spec_of


def draw(shape: Sequence[int], run: Run) -> Tensor:
    """As StepFun's code draws noise, whatever the pipeline's precision: frames before channels, in bfloat16."""
    return draw_by_frame(shape, run, torch.bfloat16)


class StepVideoDenoiser(Denoiser):
    mixes_prompts = True

    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        self._contexts: dict[Branch, Context] = {}

    def noise(self, shape: Sequence[int]) -> Tensor:
        return draw(shape, self.run)

    def _context(self, dit: Any, negative: bool) -> Context:
        return dit.context(self.text(negative).llm, self.text(negative).clip)

    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        dit, sigma = self.run.part("dit"), x[VIDEO].new_full((1,), sigmas[VIDEO], dtype=torch.float64)
        if branch not in self._contexts:
            self._contexts[branch] = self._context(dit, branch.negative)
            self._contexts[branch].negative = self._context(dit, True) if branch.mix else None
        attention, reverse = self.attention(branch, step, sigmas[VIDEO]), spec_of(self.run.model).reverse
        return ByStream({VIDEO: velocity(dit, x[VIDEO], sigma, self._contexts[branch], attention, reverse)})
