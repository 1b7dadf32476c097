"""Replays the DiT's passes. At the usual sizes, launching their thousands of kernels takes longer than running them."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor, nn

from vcore.latents import ByStream, Latents
from vcore.replay import Replay

MOST_TOKENS = 12288
LEAST_STEPS = 4


class Passes:
    """One branch's. The first runs as usual, since it loads the kernels, and the second is recorded."""

    def __init__(self) -> None:
        self._count = 0
        self._replay: Replay | None = None

    def __call__(
        self, dit: nn.Module, forward: Callable[[Latents, Latents], Latents], x: Latents, times: Latents
    ) -> Latents:
        def work(*inputs: Tensor) -> Tensor:
            halves = inputs[: len(names)], inputs[len(names) :]
            velocity = forward(*(ByStream(zip(names, half, strict=True)) for half in halves))
            return torch.cat([velocity[name].flatten() for name in names])

        self._count, names = self._count + 1, list(x)
        inputs = [values[name] for values in (x, times) for name in names]
        if self._count == 2:
            with suppress(torch.OutOfMemoryError):  # A recording cannot use memory that the allocator has cached.
                self._replay = Replay(dit, work, *(value.clone() for value in inputs))
        if self._replay is None:
            return forward(x, times)
        flat = self._replay(*inputs).split([x[name].numel() for name in names])
        return ByStream({name: piece.view(x[name].shape) for name, piece in zip(names, flat, strict=True)})
