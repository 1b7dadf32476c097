"""The sampler of distilled models, which works at the timesteps that they were trained for."""

from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from vcore.errors import Problem
from vcore.latents import Latents, Sigmas, shift_sigma
from vcore.options import Options
from vcore.request import Request, falling, listed
from vcore.sampling.sampler import LCM, Velocity

__all__ = ["DMD", "FewStepRequest", "StepsOptions", "Timesteps", "few_step_settings", "nearest_level"]

_Timestep = Annotated[float, Field(gt=0, le=1000)]
Timesteps = Annotated[tuple[_Timestep, ...], Field(min_length=1), BeforeValidator(listed), AfterValidator(falling)]


class StepsOptions(Options):
    """A student's steps, from 1000 at noise."""

    timesteps: Timesteps


class FewStepRequest(Request):
    """`timesteps` are those of a few-step sampler, from 1000 at noise towards 0."""

    timesteps: Timesteps | None = None


def few_step_settings(timesteps: Sequence[float]) -> dict[str, Any]:
    """For the vcore.json of a student that was trained at these timesteps."""
    return {"sampler": "dmd", "timesteps": list(timesteps), "num_inference_steps": len(timesteps), "flow_shift": 1}


def nearest_level(level: float, shift: float) -> float:
    """Among the thousand noise levels that a model was trained on."""
    return min((shift_sigma(j / 1000, shift) for j in range(1000, 0, -1)), key=lambda other: abs(other - level))


class DMD(LCM):
    """The network is told `timesteps` as they are, and the noise has the nearest levels under the flow shift."""

    takes_timesteps = True

    @property
    def timesteps(self) -> Sequence[float]:
        return getattr(self.request, "timesteps", None) or ()

    def check(self) -> Iterator[Problem]:
        if not self.timesteps and not self.request.sigmas:
            yield Problem("timesteps", "those that the model was distilled for", "none")
        elif len(self.timesteps) not in (0, steps := self.request.num_inference_steps):
            each = ", ".join(f"{timestep:g}" for timestep in self.timesteps)
            expected = f"{len(self.timesteps)}, one for each of the sampler's timesteps ({each})"
            yield Problem("num_inference_steps", expected, str(steps))

    def schedule(self, steps: int, shift: float) -> Sequence[float]:
        return [*(nearest_level(timestep / 1000, shift) for timestep in self.timesteps), 0]

    def steps(
        self, x: Latents, sigmas: Sequence[Sigmas], velocity: Velocity, noise: Callable[[], Latents]
    ) -> Iterator[Latents]:
        def told(x: Latents, levels: Sigmas, step: int) -> Latents:
            return velocity(x, levels.map(lambda _: self.timesteps[self.request.first_step + step] / 1000), step)

        return super().steps(x, sigmas, told if self.timesteps else velocity, noise)
