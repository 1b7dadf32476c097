"""The sampler interface, and the first-order samplers."""

import copy
import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, Self

import torch
from torch import Tensor

from vcore.errors import Problem
from vcore.latents import Latents, Sigmas, shift_sigma
from vcore.model import Model
from vcore.options import Configurable
from vcore.request import Request

Velocity = Callable[[Latents, Sigmas, int], Latents]
"""The guided prediction, noise minus clean, from the latents, their noise levels and the step's number."""


class PerRequest(Configurable):
    """Each run has a copy of its own, which knows the request and the model. State may be assigned to it."""

    request: Request
    model: Model

    def for_request(self, request: Request, model: Model) -> Self:
        own = copy.deepcopy(self)
        own.request, own.model = request, model
        return own

    def check(self) -> Iterable[Problem]:
        """What is wrong with the request. Runs before any weights load."""
        return ()


class Sampler(PerRequest, ABC):
    takes_timesteps: ClassVar[bool] = False
    """Whether its schedule is the request's `timesteps`, as a distilled model's is."""
    generator: torch.Generator
    """In `steps`, the run's seeded generator, for a library that draws its own noise."""

    def schedule(self, steps: int, shift: float) -> Sequence[float]:
        """The noise levels before each step and after the last, unless the request gives `sigmas`."""
        return [shift_sigma(left / steps, shift) for left in range(steps, -1, -1)]

    @abstractmethod
    def steps(
        self, x: Latents, sigmas: Sequence[Sigmas], velocity: Velocity, noise: Callable[[], Latents]
    ) -> Iterator[Latents]:
        """The latents after each step. `sigmas` has one more entry than there are steps, and `noise` is seeded."""


class Euler(Sampler):
    def steps(
        self, x: Latents, sigmas: Sequence[Sigmas], velocity: Velocity, noise: Callable[[], Latents]
    ) -> Iterator[Latents]:
        for step, (now, after) in enumerate(itertools.pairwise(sigmas)):
            x = x + (after - now) * velocity(x, now, step)
            yield x


class LCM(Sampler):
    """Predicts the clean latents, and adds fresh noise for the next step."""

    def steps(
        self, x: Latents, sigmas: Sequence[Sigmas], velocity: Velocity, noise: Callable[[], Latents]
    ) -> Iterator[Latents]:
        for step, (now, after) in enumerate(itertools.pairwise(sigmas)):
            x = x - now * velocity(x, now, step)
            if any(after.values()):
                x = x.map(Tensor.lerp, noise(), after)
            yield x
