"""Where and in what precision a pipeline runs."""

import functools
import os
import shutil
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

import torch

from vcore.errors import VcoreError, suggest

__all__ = ["Runtime", "choose_dtype", "triton_obstacle"]

_DTYPES = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def choose_dtype(dtype: str | torch.dtype) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise VcoreError(f"unknown dtype {name!r}. {suggest(name, _DTYPES)}")
    return _DTYPES[name]


def _choose_device(name: str | torch.device | None) -> torch.device:
    if name is None or name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        raise VcoreError(f"unknown device {name!r}. Use cpu, cuda or cuda:N") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    count = torch.accelerator.device_count() if accelerator and accelerator.type == device.type else 0
    if (device.index or 0) >= count:
        raise VcoreError(
            f"the device {device} is not available: torch {torch.__version__} sees {count} of that kind. "
            "`vcore doctor` says more"
        )
    return torch.device(device.type, torch.accelerator.current_device_index() if device.index is None else device.index)


@functools.cache
def _missing_tool() -> str | None:
    """Looked for once, since attention asks in every layer."""
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler (gcc or clang)"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Triton needs Python's C headers (python3-dev)"
    return None


def triton_obstacle(device: torch.device) -> str | None:
    """Why Triton kernels cannot run on a device, or None if they can."""
    if find_spec("triton") is None:
        return "Triton is not installed"
    if os.environ.get("TRITON_INTERPRET") == "1":
        return None
    if device.type != "cuda":
        return "they need a CUDA device"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "they need compute capability 8.0 or later"
    return _missing_tool()


@dataclass(frozen=True)
class Runtime:
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str | torch.device | None = None, dtype: str | torch.dtype | None = None) -> Self:
        """By default the GPU if there is one, in bfloat16 where the card has it, and otherwise float32."""
        device = _choose_device(device)
        if dtype is None or dtype == "auto":
            modern = device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)
            dtype = torch.bfloat16 if modern else torch.float32
        return cls(device, choose_dtype(dtype))

    def current(self) -> AbstractContextManager[Any]:
        """Make the device the current one, which is where Triton launches."""
        return torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()

    def synchronize(self) -> None:
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
