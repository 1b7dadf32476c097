"""Samplers that work as diffusers' schedulers: the checkpoint's own, UniPC and DPM-Solver++."""

import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.sampling._unipc import MOST_NOISE, FlowUniPC, is_flow_unipc
from vcore.sampling.sampler import Sampler, Velocity

_CONFIG = "scheduler/scheduler_config.json"
_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}


def scheduler_shift(checkpoint: Checkpoint) -> float | None:
    """The flow shift in the checkpoint's scheduler file, under either of its names."""
    config = checkpoint.config(_CONFIG)
    euler = "FlowMatch" in str(config.get("_class_name"))
    return config.get("shift" if euler else "flow_shift")


def make_scheduler(
    checkpoint: Checkpoint, steps: int, shift: float | None, sigmas: Sequence[float] | None = None
) -> Any:
    """A fresh diffusers scheduler of the class that the checkpoint names. `sigmas` are those before the shift."""
    from diffusers import schedulers

    config, file = checkpoint.config(_CONFIG), checkpoint.folder / _CONFIG
    name = str(config.get("_class_name"))
    kind = getattr(schedulers, name, None) if name.endswith("Scheduler") else None
    if kind is None:
        raise VcoreError(f"{file} names the scheduler {name!r}, which diffusers does not have")
    if shift is not None:
        accepted = inspect.signature(kind.__init__).parameters
        key = next((key for key in ("flow_shift", "shift") if key in accepted), None)
        if key is None:
            raise VcoreError(f"{file}: {name} is not a flow-matching scheduler, so it takes no flow_shift")
        config[key] = shift
    try:
        scheduler = kind.from_config(config)
        scheduler.set_timesteps(**({"num_inference_steps": steps} if sigmas is None else {"sigmas": np.array(sigmas)}))
    except (ValueError, TypeError, NotImplementedError) as error:
        raise VcoreError(f"{file}: {name} cannot take this model's noise levels: {error}") from error
    return scheduler


def _has_own_levels(scheduler: Any) -> VcoreError:
    return VcoreError(f"{type(scheduler).__name__} chooses its own noise levels. For `sigmas`, name a sampler")


class Scheduler(Sampler):
    """The checkpoint's own scheduler, which also chooses the noise levels."""

    def make(self, steps: int, shift: float) -> Any:
        checkpoint, sigmas = self.model.checkpoint, self.model.scheduler_sigmas(steps)
        if is_flow_unipc(checkpoint.config(_CONFIG)):
            return FlowUniPC(steps, shift, sigmas)
        return make_scheduler(checkpoint, steps, shift, sigmas)

    def schedule(self, steps: int, shift: float) -> Sequence[float]:
        scheduler = self.make(steps, shift)
        sigmas, passes = scheduler.sigmas.tolist(), len(scheduler.timesteps)
        if self.request.sigmas and passes != steps:
            raise _has_own_levels(scheduler)
        return [*(sigmas[own[0]] for own in _passes_by_step(passes, steps)), sigmas[-1]]

    def _at(self, sigmas: list[float], shift: float) -> Any:
        """A scheduler that starts at the first of these noise levels."""
        steps = len(sigmas) - 1 + (skipped := self.request.first_step)
        if not self.request.sigmas and sigmas == self.schedule(steps, shift)[skipped:]:
            scheduler = self.make(steps, shift)
            start = _passes_by_step(len(scheduler.timesteps), steps)[skipped][0]
            scheduler.timesteps, scheduler.sigmas = scheduler.timesteps[start:], scheduler.sigmas[start:]
        else:
            scheduler = self.make(len(sigmas) - 1, shift)
            if len(scheduler.timesteps) != len(sigmas) - 1:
                raise _has_own_levels(scheduler)
            scheduler.timesteps = 1000 * torch.tensor(sigmas[:-1], dtype=torch.float64)
            scheduler.sigmas = torch.tensor(sigmas).clamp_max(MOST_NOISE)
        # Otherwise the scheduler looks its first timestep up, and takes the second match if two round alike.
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(0)
        return scheduler

    def steps(
        self, x: Latents, sigmas: Sequence[Sigmas], velocity: Velocity, noise: Callable[[], Latents]
    ) -> Iterator[Latents]:
        shifts = self.model.flow_shifts(self.request)
        schedulers = ByStream({name: self._at([level[name] for level in sigmas], shifts[name]) for name in x})
        seeded = "generator" in inspect.signature(schedulers[VIDEO].step).parameters
        extra = {"return_dict": False, **({"generator": self.generator} if seeded else {})}
        for step, passes in enumerate(_passes_by_step(len(schedulers[VIDEO].timesteps), len(sigmas) - 1)):
            for number in passes:
                timesteps = ByStream({name: own.timesteps[number] for name, own in schedulers.items()})
                prediction = velocity(x, sigmas[step] if self.request.sigmas else timesteps.map(float) / 1000, step)
                x = schedulers.map(lambda own, *inputs: own.step(*inputs, **extra)[0], prediction, timesteps, x)
            yield x


def _passes_by_step(passes: int, steps: int) -> list[list[int]]:
    """A second-order scheduler asks for two velocities in a step."""
    return [list(own) for _, own in itertools.groupby(range(passes), lambda number: number * steps // passes)]


class UniPC(Scheduler):
    def make(self, steps: int, shift: float) -> Any:
        return FlowUniPC(steps, shift)


class DPMSolver(Scheduler):
    """DPM-Solver++ of the second order, with one velocity a step."""

    def make(self, steps: int, shift: float) -> Any:
        from diffusers import DPMSolverMultistepScheduler

        scheduler = DPMSolverMultistepScheduler(**_FLOW, flow_shift=shift)
        scheduler.set_timesteps(steps)
        return scheduler
