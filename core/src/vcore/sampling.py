"""What samplers share: seeded noise, classifier-free guidance, and the checkpoint's own scheduler."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.parts import Files, Part
from vcore.stage import NOISE, Run, Stage, State

__all__ = [
    "Noise",
    "draw_by_frame",
    "draw_noise",
    "guide",
    "guided",
    "make_scheduler",
    "scheduler_part",
    "scheduler_shift",
    "scheduler_steps",
]

_CONFIG = "scheduler/scheduler_config.json"


def draw_noise(shape: Sequence[int], run: Run, dtype: torch.dtype = torch.float32) -> Tensor:
    """Drawn on the CPU, so that a seed gives the same noise on every device, and the same as in diffusers."""
    device = run.runtime.device
    noise = torch.randn(tuple(shape), generator=run.generator, dtype=dtype, pin_memory=device.type == "cuda")
    return noise.to(device, non_blocking=True)


def draw_by_frame(shape: Sequence[int], run: Run, dtype: torch.dtype) -> Tensor:
    """Float32 noise in the latents' shape, drawn with frames before channels, as some publishers' code does."""
    batch, channels, frames, *size = shape
    return draw_noise((batch, frames, channels, *size), run, dtype).transpose(1, 2).float()


class Noise(Stage):
    """The request's own `latents`, or noise from its seed."""

    name = "noise"
    provides = (NOISE,)

    def run(self, state: State, run: Run) -> None:
        given = run.request.latents
        state[NOISE] = self.draw(run) if given is None else given.detach().to(run.runtime.device, torch.float32)

    def draw(self, run: Run) -> Tensor:
        return draw_noise(run.model.latent_shape(run.request), run)


def guide(positive: Tensor, negative: Tensor, scale: float) -> Tensor:
    """Classifier-free guidance, in float32: it multiplies a small difference."""
    return negative.float() + scale * (positive.float() - negative.float())


def guided(run: Run, predict: Callable[[bool], Tensor], scale: float) -> Tensor:
    """The same from `predict(negative)`. With ranks to spare, the two branches run at once."""
    positive, negative = run.team.branches.map(predict, (False, True))
    return guide(positive, negative, scale)


def scheduler_shift(checkpoint: Checkpoint) -> float | None:
    """The flow shift in the checkpoint's scheduler file, under either of its names."""
    config = checkpoint.config(_CONFIG)
    euler = "FlowMatch" in str(config.get("_class_name"))
    return config.get("shift" if euler else "flow_shift")


def make_scheduler(checkpoint: Checkpoint, steps: int, shift: float | None) -> Any:
    """A fresh diffusers scheduler of the class that the checkpoint names, with its timesteps on the CPU."""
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
        scheduler.set_timesteps(steps)
    except (ValueError, TypeError, NotImplementedError) as error:
        raise VcoreError(f"{file}: {error}") from error
    # Otherwise the scheduler looks its first timestep up, and takes the second match if two round alike.
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    return scheduler


def scheduler_part(checkpoint: Checkpoint) -> Part:
    """`make_scheduler` for this checkpoint, tried once before any weights load."""

    def read(folder: str) -> Any:
        make_scheduler(checkpoint, 2, 1)
        return functools.partial(make_scheduler, checkpoint)

    return Files("scheduler", read, ("*.json",))


def scheduler_steps(
    scheduler: Any, latents: Tensor, velocity: Callable[[Tensor, float, int], Tensor], run: Run
) -> Iterator[Tensor]:
    """The latents after each step. A second-order scheduler asks for two velocities in one."""
    seeded = {"generator": run.generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
    steps, passes = run.request.num_inference_steps, len(scheduler.timesteps)
    for step, own in itertools.groupby(range(passes), lambda number: number * steps // passes):
        for timestep in scheduler.timesteps[list(own)]:
            prediction = velocity(latents, float(timestep), step)
            latents = scheduler.step(prediction, timestep, latents, return_dict=False, **seeded)[0]
        yield latents
