"""Which blocks are computed a second time in the backward pass."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager

import torch

from vcore_train.copies import OffloadedInputs

# The rest is for fragmentation, and for rows with longer prompts.
_USABLE = 0.88


class Recomputation:
    """All blocks are recomputed as `mode` says. Given `room`, as many as fit in those bytes of a GPU are spared.

    The first step on each shape spares the two at the ends, and measures what they keep.
    """

    def __init__(self, mode: str, device: torch.device, room: float | None = None) -> None:
        self.mode, self._device, self._room = mode, device, room
        self.offloaded = OffloadedInputs(device) if mode == "offload" else None
        self.spared, self.earlier_peak = 0, 0
        self._known: dict[Hashable, int] = {}
        self._measured: list[int] | None = None

    def spares(self, index: int, blocks: int) -> bool:
        """The last ones, whose memory is free again before any other is recomputed."""
        if self._measured is not None:
            return index in (0, blocks - 1)
        return self.mode == "none" or index >= blocks - self.spared

    @contextmanager
    def sparing(self) -> Iterator[None]:
        """Around the forward pass of a block that is spared."""
        if self._measured is None:
            yield
            return
        before = torch.cuda.memory_allocated(self._device)
        yield
        self._measured.append(torch.cuda.memory_allocated(self._device) - before)

    @contextmanager
    def step(self, shape: Hashable) -> Iterator[None]:
        if self._room is None or shape in self._known:
            self.spared = self._known.get(shape, self.spared)
            yield
            return
        self.earlier_peak = max(self.earlier_peak, torch.cuda.max_memory_allocated(self._device))
        torch.cuda.reset_peak_memory_stats(self._device)
        self._measured = []
        yield
        spare, each = _USABLE * self._room - torch.cuda.max_memory_allocated(self._device), max([1, *self._measured])
        self._known[shape], self._measured = max(2 + int(spare // each), 0), None
