"""Seeded noise."""

import copy
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, cast

import torch
from torch import Tensor

from vcore.options import Options
from vcore.stage import NOISE, Run, Stage, State

Draw = Callable[[Sequence[int], Run], Tensor]

# torch turns uniform numbers into normal ones in runs of 16, so a piece must be a whole number of runs.
_PIECE = 1 << 17


def _fill(noise: Tensor, generator: torch.Generator) -> None:
    """As `normal_`, bit for bit. Some releases of torch take ten times as long in 16 bits, so threads share that."""
    flat, threads = noise.view(-1), torch.get_num_threads()
    if noise.itemsize == 2 and threads > 1 and len(flat) >= 2 * _PIECE:
        *pieces, last = flat.tensor_split(list(range(_PIECE, len(flat) - _PIECE + 1, _PIECE)))
        ahead, skipped, states = generator.clone_state(), torch.empty(_PIECE, dtype=torch.int32), []
        with ThreadPoolExecutor(threads) as pool:
            for piece in pieces:
                drawn = pool.submit(piece.normal_, generator=(own := ahead.clone_state()))
                skipped.random_(generator=ahead)  # Takes as many numbers as the piece does, and far more quickly.
                states.append((drawn, own, ahead.get_state()))
            last.normal_(generator=ahead)
        # torch does not promise that, so each piece must have ended where the next began.
        if all(drawn.result() is not None and own.get_state().equal(state) for drawn, own, state in states):
            generator.set_state(ahead.get_state())
            return
    noise.normal_(generator=generator)


def draw_noise(shape: Sequence[int], run: Run, dtype: torch.dtype = torch.float32) -> Tensor:
    """Drawn on the CPU, so that a seed gives the same noise on every device, and the same as in diffusers."""
    device = run.runtime.device
    with torch.inference_mode(False):  # Other threads could not write to a tensor of that mode.
        _fill(noise := torch.empty(tuple(shape), dtype=dtype, pin_memory=device.type == "cuda"), run.generator)
    return noise.to(device, non_blocking=True)


def draw_by_frame(shape: Sequence[int], run: Run, dtype: torch.dtype) -> Tensor:
    """Float32 noise in the latents' shape, drawn with frames before channels, as some publishers' code does."""
    batch, channels, frames, *size = shape
    return draw_noise((batch, frames, channels, *size), run, dtype).transpose(1, 2).float()


class Noise(Stage):
    """The request's own `latents`, or noise from its seed."""

    name = "noise"
    provides = (NOISE,)

    def __init__(self, options: Options | None = None, draw: Draw = draw_noise) -> None:
        super().__init__(options)
        self._draw = draw
        self._early: tuple[Tensor, torch.Generator, Future[Tensor]] | None = None

    def started(self, run: Run) -> Stage:
        """A copy for one request, which draws on a thread while the stages before it run."""
        if run.request.latents is not None or type(self) is not Noise:  # A subclass may not be safe on a thread.
            return self
        own, alone, pool = copy.copy(self), cast(Any, copy.copy(run)), ThreadPoolExecutor(1)
        alone.generator = run.generator.clone_state()

        def draw() -> Tensor:
            with run.runtime.current():
                return self.draw(alone)

        own._early = run.generator.get_state(), alone.generator, pool.submit(draw)
        pool.shutdown(wait=False)
        return own

    def run(self, state: State, run: Run) -> None:
        given = run.request.latents
        # An earlier stage may have drawn from the generator, and then this noise must follow that.
        if self._early and self._early[0].equal(run.generator.get_state()):
            state[NOISE] = self._early[2].result()
            run.generator.set_state(self._early[1].get_state())
        else:
            state[NOISE] = self.draw(run) if given is None else given.detach().to(run.runtime.device, torch.float32)

    def draw(self, run: Run) -> Tensor:
        return self._draw(run.model.latent_shape(run.request), run)
