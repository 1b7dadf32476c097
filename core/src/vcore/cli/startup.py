"""Shortens the wait before a run's first step, most of which goes to importing libraries and starting the GPU."""

import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from vcore.runtime import Runtime


@contextmanager
def importing() -> Iterator[None]:
    """Imports make a million lasting objects, which the garbage collector would go through again and again."""
    usual = gc.get_threshold()
    gc.set_threshold(1_000_000)
    try:
        yield
    finally:
        gc.set_threshold(*usual)


def wake(runtime: "Runtime") -> None:
    """Start the GPU and load its libraries on another thread."""
    import torch
    import torch.nn.functional as F

    def work() -> None:
        with suppress(RuntimeError):  # The run will meet the same failure, and report it.
            x = torch.zeros(8, 8, 8, 8, device=runtime.device, dtype=runtime.dtype)
            F.linear(x, x[0, 0], x[0, 0, 0]).softmax(-1) @ F.conv2d(x, x, padding=4)[..., :8, :8]

    if runtime.device.type == "cuda":
        threading.Thread(target=work).start()
