"""The stage that turns latents into frames on the host, as they come."""

from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
from torch import Tensor

from vcore.stage import FRAMES, LATENTS, Frames, Run, Stage, State

__all__ = ["Decode", "Decoder", "to_uint8"]


class Decoder(Protocol):
    """One whose result depends mostly on nearby latents sets `tileable = True`, and is retried in tiles if need be."""

    def decode(self, latents: Tensor, cache: dict[Any, Any]) -> Iterator[Tensor]:
        """Normalised latents [1, channels, frames, h, w] to chunks of [frames, height, width, 3] near -1..1.

        `cache` starts empty and is passed again with the clip's later latents.
        """


def to_uint8(pixels: Tensor) -> Tensor:
    return pixels.float().mul(127.5).add_(127.5).clamp_(0, 255).round_().to(torch.uint8)


def _send_to_host(frames: Tensor) -> Callable[[], Frames]:
    """Start a copy, and return the function that waits for it."""
    if not frames.is_cuda:
        return frames.contiguous().cpu().numpy
    host = torch.empty(frames.shape, dtype=frames.dtype, pin_memory=True).copy_(frames, non_blocking=True)
    copied = torch.cuda.Event()
    copied.record()

    def wait() -> Frames:
        copied.synchronize()
        # Pinned memory is slow to allocate, so it goes back to the pool rather than to the caller.
        return host.numpy().copy()

    return wait


class Decode(Stage):
    """Runs the part `decoder`, one chunk ahead of its consumer so that the device never waits."""

    name = "decode"
    needs = (LATENTS,)
    provides = (FRAMES,)
    uses = ("decoder",)

    def run(self, state: State, run: Run) -> None:
        state[FRAMES] = self._frames(state[LATENTS], run.part("decoder"), run)

    def _frames(self, chunks: Iterator[Tensor], decoder: Decoder, run: Run) -> Iterator[Frames]:
        cache: dict[Any, Any] = {}
        done = 0
        for latents in chunks:
            waiting: Callable[[], Frames] | None = None
            for pixels in decoder.decode(latents, cache):
                done += len(pixels)
                run.step(done, run.request.num_frames, "pixels", pixels)
                ready, waiting = waiting, _send_to_host(to_uint8(pixels))
                if ready:
                    yield ready()
            if waiting:
                yield waiting()
