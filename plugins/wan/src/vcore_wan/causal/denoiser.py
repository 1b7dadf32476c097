"""Wan's prediction for one block after another, under a prompt that may change on the way."""

from typing import Any

from torch import Tensor

from vcore.sampling import Branch
from vcore.stage import Run, State
from vcore_wan.causal.blockwise import BlockwiseDenoiser
from vcore_wan.causal.live import SENT
from vcore_wan.denoiser import WanDenoiser
from vcore_wan.dit import Context


class CausalDenoiser(BlockwiseDenoiser, WanDenoiser):
    """An image is the whole first block."""

    def __init__(self, state: State, run: Run) -> None:
        super().__init__(state, run)
        self.experts, self.first_block, self.pinned = list(self.spec.experts), self.image.latents, None
        self._prompt: Tensor | None = None

    def text(self, negative: bool) -> Any:
        return super().text(negative) if negative or self._prompt is None else self._prompt

    def context(self, dit: Any, branch: Branch) -> Context:
        return WanDenoiser.context(self, dit, branch)

    def expert(self, step: int, sigma: float) -> int:
        return self.request.expert(step, sigma)

    def begin(self, block: range) -> None:
        if "prompt" in (sent := next(self.state[SENT])):
            self._prompt = sent["prompt"]
            for (expert, branch), history in self.histories.items():
                history.read(self.context(self.run.part(self.experts[expert]), branch))
