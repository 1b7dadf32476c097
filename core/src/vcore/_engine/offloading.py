"""Keeps repeated blocks in host memory, and copies each to the device while the one before it runs."""

import functools
import logging
import weakref
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from vcore._engine.placement import SLOTS, spread
from vcore.errors import VcoreError
from vcore.transform import Transform

log = logging.getLogger("vcore")

# As PyTorch's allocator aligns tensors, since cuBLAS chooses its kernel, and so its rounding, by alignment.
_ALIGNMENT = 512


def _unpin(buffers: list[Tensor]) -> None:
    torch.cuda.synchronize()
    for buffer in buffers:
        torch.cuda.cudart().cudaHostUnregister(buffer.data_ptr())


class HostMemory:
    """Holds modules' parameters on the host, pinned for as long as it lives if they are to go to a GPU."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pinned = device, list[Tensor]()
        if device.type == "cuda":
            weakref.finalize(self, _unpin, self._pinned).atexit = False

    def _pin(self, buffer: Tensor) -> None:
        """PyTorch's own pinned allocator would round each block up to a power of two, and never give it back."""
        if int(torch.cuda.cudart().cudaHostRegister(buffer.data_ptr(), len(buffer), 0)) == 0:
            return self._pinned.append(buffer)
        with suppress(RuntimeError):  # CUDA reports the failure once more, at the next launch.
            torch.ones(1, device=self._device).add_(1)
        return log.warning("host memory cannot be pinned, so copying blocks will not overlap with computing")

    def take(self, parameters: Iterable[nn.Parameter]) -> tuple[Tensor, list[tuple[nn.Parameter, int]]]:
        """Move them into one buffer. Returns that, and where each begins in it."""
        placed, size = [], 0
        for parameter in parameters:
            placed.append((parameter, size))
            size += -(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT
        buffer = torch.zeros(size, dtype=torch.uint8)  # Touches the pages on all cores, where pinning would use one.
        if self._device.type == "cuda":
            self._pin(buffer)
        for parameter, start in placed:
            parameter.data = _view(buffer, start, parameter).copy_(parameter)
        return buffer, placed


class BlockStream:
    """Outside its own forward pass, a streamed block's parameters are tensors on the host."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._side = device, torch.cuda.Stream(device) if device.type == "cuda" else None
        self._host = HostMemory(device)
        self._buffers: list[Tensor] = []
        self._parameters: list[list[tuple[nn.Parameter, int]]] = []
        self._slots: list[Tensor] = []
        self._arriving: dict[int, tuple[int, Any]] = {}

    def add(self, block: nn.Module) -> None:
        """Move a loaded block to the host. Blocks must be added in the order in which they run."""
        index, (buffer, placed) = len(self._buffers), self._host.take(block.parameters())
        self._buffers.append(buffer)
        self._parameters.append(placed)
        block.register_forward_pre_hook(functools.partial(self._before, index))
        block.register_forward_hook(functools.partial(self._after, index), always_call=True)

    def _point(self, index: int, buffer: Tensor) -> None:
        for parameter, start in self._parameters[index]:
            parameter.data = _view(buffer, start, parameter)

    def _fetch(self, index: int) -> Any:
        """Start a block's copy unless it has been started, and return the event that ends it."""
        slot, buffer = index % SLOTS, self._buffers[index]
        if self._arriving.get(slot, (None,))[0] != index:
            self._arriving.pop(slot, None)
            if self._side:
                self._side.wait_stream(torch.cuda.current_stream(self._device))  # For the slot's last block.
            with torch.cuda.stream(self._side):
                self._slots[slot][: len(buffer)].copy_(buffer, non_blocking=True)
            self._arriving[slot] = index, self._side and self._side.record_event()
        return self._arriving[slot][1]

    def _before(self, index: int, block: nn.Module, inputs: tuple[Any, ...]) -> None:
        if torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in inputs):
            raise VcoreError("streamed blocks have no gradients. Load the model with placement='resident'")
        if not self._slots:
            size, count = max(map(len, self._buffers)), min(SLOTS, len(self._buffers))
            with torch.inference_mode(False):
                self._slots = [torch.empty(size, dtype=torch.uint8, device=self._device) for _ in range(count)]
        if arrived := self._fetch(index):
            torch.cuda.current_stream(self._device).wait_event(arrived)
        if index + 1 < len(self._buffers):
            self._fetch(index + 1)
        self._point(index, self._slots[index % SLOTS])

    def _after(self, index: int, *_: Any) -> None:
        self._point(index, self._buffers[index])
        if index + 1 == len(self._buffers) and self._slots:
            self._fetch(0)

    def rest(self) -> None:
        """Give the device's memory back until a block runs again."""
        if self._side:
            self._side.synchronize()
        for index, buffer in enumerate(self._buffers):
            self._point(index, buffer)
        self._slots, self._arriving = [], {}


class Offloaded(Transform):
    """Moves `count` of a part's blocks to the host as they load. They outlast the part's turns on the device."""

    def __init__(self, names: Sequence[str], count: int, device: torch.device) -> None:
        super().__init__()
        self.count, self.stream, self.blocks = count, BlockStream(device), dict[str, nn.Module]()
        self._names = {names[index] for index in spread(count, len(names))}

    def apply(self, block: nn.Module, name: str) -> None:
        if name in self._names:
            self.stream.add(block)
            self.blocks[name] = block


def _view(buffer: Tensor, start: int, like: Tensor) -> Tensor:
    return buffer[start : start + like.nbytes].view(like.dtype).view(like.shape)
