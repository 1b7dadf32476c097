"""CUDA graphs, for passes so short that launching their kernels from Python takes longer than running them."""

import functools
import gc
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

__all__ = ["Replay"]

# A pool of memory lasts only as long as one of its graphs, and a new one for each video would not be reused.
_latest: weakref.WeakKeyDictionary[nn.Module, torch.cuda.CUDAGraph] = weakref.WeakKeyDictionary()


@functools.cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextmanager
def _without_collecting() -> Iterator[None]:
    """Freeing an old graph that was left in a cycle would spoil the recording."""
    collects = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collects:
            gc.enable()


class Replay:
    """`work`, recorded without running it or waiting for the device. It must have run before at these shapes.

    It keeps `inputs` as its buffers. Whatever else it reads must stay in place, and it must keep nothing that it makes.
    """

    def __init__(self, module: nn.Module, work: Callable[..., Tensor], *inputs: Tensor) -> None:
        self._graph, self._work, self._inputs = torch.cuda.CUDAGraph(), work, inputs
        pool = _latest[module].pool() if module in _latest else None
        with torch.cuda.stream(_stream(inputs[0].device)), _without_collecting():
            self._graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                self._output = work(*inputs)
            finally:
                self._graph.capture_end()
        _latest[module] = self._graph

    def __call__(self, *inputs: Tensor) -> Tensor:
        for buffer, x in zip(self._inputs, inputs, strict=True):
            buffer.copy_(x)
        self._graph.replay()
        return self._output.clone()  # The pool's other graphs work in the same memory.
