"""Frozen blocks and blocks' inputs that wait on the host, and are copied while the device computes."""

import weakref
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vcore.memory import HostMemory
from vcore.transform import Transform

# PyTorch rounds pinned memory up to a power of two, so it is taken in pieces that are one.
_PIECE_BYTES = 32 << 20


class _Lane:
    """A second stream on a device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.streams: Any = torch.cuda if device.type == "cuda" else torch.cpu
        self.own = self.streams.Stream(device)


class _Copy:
    """Starts after the work that the device has been given. Later work waits for it on `wait`, or once it is dropped.

    It holds both sides until then, so the allocator cannot give their memory to anything else meanwhile.
    """

    def __init__(self, lane: _Lane, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        self.targets, self._sources = targets, sources
        lane.own.wait_stream(main := lane.streams.current_stream(lane.device))
        with lane.streams.stream(lane.own), torch.no_grad():
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self.wait = weakref.finalize(self, main.wait_event, lane.own.record_event())
        self.wait.atexit = False


def spread(count: int, blocks: int) -> list[int]:
    """Evenly spaced, so that the other blocks hide their copies. Each pass starts at one end, so those come last."""
    return [(2 * number + 1) * blocks // (2 * count) for number in range(count)]


class StreamedBlocks(Transform):
    """Moves `count` of a frozen DiT's blocks to the host as they load."""

    def __init__(self, names: Sequence[str], count: int, device: torch.device) -> None:
        super().__init__()
        self._names, self._chosen = list(names), spread(count, len(names))
        self._lane, self._host = _Lane(device), HostMemory(device)
        self._parameters: dict[int, list[nn.Parameter]] = {}
        self._arriving: dict[int, _Copy] = {}

    def apply(self, block: nn.Module, name: str) -> None:
        if (index := self._names.index(name)) in self._chosen:
            self._parameters[index] = list(block.parameters())
            self._host.take(self._parameters[index])

    def _copy(self, index: int) -> _Copy:
        own = self._parameters[index]
        targets = (torch.empty_like(x, device=self._lane.device) for x in own)
        return self._arriving.get(index) or _Copy(self._lane, list(targets), own)

    def fetch(self, index: int, backwards: bool) -> dict[int, Tensor]:
        """A block's copies on the device, by the `id` of each parameter. The next streamed block sets out."""
        now = self._copy(index) if index in self._parameters else None
        ahead = [x for x in self._chosen if x < index][-1:] if backwards else [x for x in self._chosen if x > index][:1]
        self._arriving = {x: self._copy(x) for x in ahead}
        if not now:
            return {}
        now.wait()
        return dict(zip(map(id, self._parameters[index]), now.targets, strict=True))


def _pieces(x: Tensor) -> Sequence[Tensor]:
    return x.detach().view(-1).split(_PIECE_BYTES // x.itemsize)


@dataclass
class _Saved:
    pieces: Sequence[Tensor]
    shape: torch.Size
    before: "_Saved | None"
    returning: tuple[Tensor, _Copy] | None = None


class OffloadedInputs:
    """A block's largest input leaves while the block runs, and returns during the backward pass of the next one."""

    def __init__(self, device: torch.device) -> None:
        self._lane = _Lane(device)
        self._leaving: _Copy | None = None
        self._latest: weakref.ref[_Saved] | None = None

    def saving(self, inputs: Collection[Any]) -> AbstractContextManager[Any]:
        tensors = [x for x in inputs if isinstance(x, Tensor) and x.is_contiguous()]
        if not tensors:
            return nullcontext()
        largest = max(tensors, key=lambda x: x.nbytes)
        place = largest.data_ptr(), largest.shape  # Autograd keeps the hooks, so they must not hold the tensor.
        return torch.autograd.graph.saved_tensors_hooks(
            lambda x: self._leave(x) if (x.data_ptr(), x.shape) == place else x,
            lambda x: self._return(x) if isinstance(x, _Saved) else x,
        )

    def _leave(self, x: Tensor) -> _Saved:
        pieces = [torch.empty(piece.shape, dtype=x.dtype, pin_memory=x.is_cuda) for piece in _pieces(x)]
        self._leaving = _Copy(self._lane, pieces, _pieces(x))
        self._latest = weakref.ref(saved := _Saved(pieces, x.shape, self._latest() if self._latest else None))
        return saved

    def _set_out(self, saved: _Saved) -> tuple[Tensor, _Copy]:
        if not saved.returning:
            x = torch.empty(saved.shape, dtype=saved.pieces[0].dtype, device=self._lane.device)
            saved.returning = x, _Copy(self._lane, _pieces(x), saved.pieces)
        return saved.returning

    def _return(self, saved: _Saved) -> Tensor:
        x, copy = self._set_out(saved)
        saved.returning = self._leaving = None
        if saved.before:
            self._set_out(saved.before)
        copy.wait()
        return x
