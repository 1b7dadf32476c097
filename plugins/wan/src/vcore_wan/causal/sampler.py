"""The sampler of causal checkpoints."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from vcore.errors import Problem
from vcore.few_steps import DMD, nearest_level
from vcore.latents import VIDEO, Latents, Sigmas, shift_sigma
from vcore.sampling import Velocity
from vcore_wan.causal.live import Blockwise
from vcore_wan.spec import WanRequest


class CausalSampler(DMD):
    """Its timesteps are moved by the flow shift. The first of two experts aims at their boundary, and not at 0."""

    def check(self) -> Iterator[Problem]:
        if not isinstance(self.model.live(), Blockwise):
            yield Problem("sampler", "another, unless a Wan is loaded with sampler='causal'", "causal")
        yield from super().check()

    def schedule(self, steps: int, shift: float) -> Sequence[float]:
        return [*(shift_sigma(timestep / 1000, shift) for timestep in self.timesteps), 0]

    def _expert(self, step: int, sigma: float) -> int:
        return self.request.expert(step, sigma) if isinstance(self.request, WanRequest) else 0

    def _boundary(self, sigmas: Sequence[Sigmas]) -> float:
        if not isinstance(request := self.request, WanRequest):
            return 0
        if request.switch_step is not None:
            return sigmas[request.switch_step][VIDEO]
        return nearest_level(request.boundary_ratio, request.flow_shift or 1) if request.boundary_ratio else 0

    def steps(
        self, x: Latents, sigmas: Sequence[Sigmas], velocity: Velocity, noise: Callable[[], Latents]
    ) -> Iterator[Latents]:
        boundary, expert = self._boundary(sigmas), self._expert
        for step, (now, after) in enumerate(itertools.pairwise(sigmas)):
            sigma, following = now[VIDEO], after[VIDEO]
            aim = boundary if following and expert(step, sigma) == 0 else 0
            x = x - (sigma - aim) * velocity(x, now, step)
            if following:
                fresh = noise()
                if not aim or expert(step + 1, following) == 0:  # At the hand-over the latents go on as they are.
                    kept = (1 - following) / (1 - aim)
                    x = kept * x + math.sqrt(max(following**2 - (kept * aim) ** 2, 0)) * fresh
            yield x
