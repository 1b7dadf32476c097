"""Loads and launches compiled kernels through the CUDA driver."""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore.hopper.compiler import compile_kernel, nvrtc

# Values of the driver's enumerations.
_MAX_DYNAMIC_SHARED_BYTES, _SWIZZLE_128B, _PROMOTE_128B = 8, 3, 2
_UNSIGNED_OF_BYTES = {1: 0, 2: 1}


@functools.cache
def available(device: torch.device) -> bool:
    """Whether `device` is a Hopper GPU and there is a compiler for it."""
    hopper = device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)
    return hopper and nvrtc() is not None


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_driver(), function)(*arguments):
        message = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(message))
        raise RuntimeError(f"{function} failed: {(message.value or b'unknown error').decode()}")


@functools.cache
def _context(index: int) -> ctypes.c_void_p:
    torch.cuda.init()
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    return context


def _call_on(device: torch.device, function: str, *arguments: Any) -> None:
    """A thread has no context until PyTorch has done something on it, and may have another device's."""
    _call("cuCtxPushCurrent_v2", _context(torch.cuda.current_device() if device.index is None else device.index))
    try:
        _call(function, *arguments)
    finally:
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _argument(value: Any) -> Any:
    if isinstance(value, Tensor) or value is None:
        return ctypes.c_void_p(None if value is None else value.data_ptr())
    if isinstance(value, int | float):
        return ctypes.c_int(value) if isinstance(value, int) else ctypes.c_float(value)
    return value


class Kernel:
    """The `extern "C"` function that has its file's name, compiled and loaded for one device."""

    def __init__(
        self, path: Path, device: torch.device, dtype: torch.dtype, threads: int, shared_bytes: int, **constants: int
    ) -> None:
        self.device, self._threads, self._shared_bytes = device, threads, shared_bytes
        cubin = compile_kernel(path, dtype, {"THREADS": threads, "SHARED_BYTES": shared_bytes, **constants})
        module, self._function = ctypes.c_void_p(), ctypes.c_void_p()
        _call_on(device, "cuModuleLoadData", ctypes.byref(module), cubin)
        _call_on(device, "cuModuleGetFunction", ctypes.byref(self._function), module, path.stem.encode())
        _call_on(device, "cuFuncSetAttribute", self._function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes)

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        """Launch on the current stream. Takes tensors, None, 32-bit numbers and ctypes values."""
        values = [_argument(value) for value in arguments]
        pointers = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        stream = ctypes.c_void_p(torch.cuda.current_stream(self.device).cuda_stream)
        shape = *grid, self._threads, 1, 1, self._shared_bytes
        _call_on(self.device, "cuLaunchKernel", self._function, *shape, stream, pointers, None)


def tensor_map(tensor: Tensor, box: Sequence[int]) -> Any:
    """A `TensorMap` argument that loads boxes of an 8- or 16-bit tensor, 128 bytes wide, with the 128-byte swizzle."""
    storage = ctypes.create_string_buffer(128 + 64)
    aligned = (ctypes.c_char * 128).from_buffer(storage, -ctypes.addressof(storage) % 64)

    def innermost_first(kind: Any, values: Sequence[int]) -> Any:
        return (kind * len(values))(*reversed(values))

    _call_on(
        tensor.device,
        "cuTensorMapEncodeTiled",
        aligned,
        _UNSIGNED_OF_BYTES[tensor.itemsize],
        tensor.ndim,
        ctypes.c_void_p(tensor.data_ptr()),
        innermost_first(ctypes.c_uint64, tensor.shape),
        innermost_first(ctypes.c_uint64, [tensor.itemsize * stride for stride in tensor.stride()[:-1]]),
        innermost_first(ctypes.c_uint32, box),
        innermost_first(ctypes.c_uint32, [1] * tensor.ndim),
        *(0, _SWIZZLE_128B, _PROMOTE_128B, 0),
    )
    return aligned
