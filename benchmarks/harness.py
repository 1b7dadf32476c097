"""Rows of results, and the ways of timing that all suites share."""

import os
import statistics
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

import vcore
from benchmarks.random_wan import save_checkpoint

GIB = 2**30
# What an 80 GB card gives to a process. Suites that are about such a card hold a larger one to it.
CARD_GIB = 79


@dataclass(frozen=True)
class Row:
    """The ratio is above 1 when vcore is better. `target` is the least ratio; `limit` is the most for `ours`."""

    measure: str
    unit: str
    ours: float
    peer: float | None = None
    target: float | None = None
    limit: float | None = None
    higher_is_better: bool = False

    @property
    def ratio(self) -> float | None:
        if self.peer is None:
            return None
        return self.ours / self.peer if self.higher_is_better else self.peer / self.ours

    @property
    def met(self) -> bool | None:
        if self.limit is not None:
            return self.ours <= self.limit
        return None if self.target is None else self.ratio >= self.target

    def cells(self) -> list[str]:
        values = ["" if value is None else f"{value:.4g} {self.unit}".strip() for value in (self.ours, self.peer)]
        goal = ""
        if self.met is not None:
            goal = f"{self.target:.3g}x" if self.limit is None else f"at most {self.limit:.3g} {self.unit}"
            goal += ": met" if self.met else ": MISSED"
        return [self.measure, *values, "" if self.ratio is None else f"{self.ratio:.2f}x", goal]


@dataclass
class Bench:
    scratch: Path
    given_checkpoint: Path | None
    pictures: Path | None = None

    @cached_property
    def checkpoint(self) -> Path:
        folder = self.given_checkpoint or self.scratch / "checkpoint"
        if not folder.exists():
            save_checkpoint(folder)
        return folder

    @cached_property
    def pipe(self) -> vcore.Pipeline:
        return vcore.load(self.checkpoint, device="cuda")


def race(*contenders: Callable[[], object], rounds: int = 5, repeats: int = 1) -> list[float]:
    """Median seconds of each, after a warm-up. They take turns, so that they meet the same clocks and heat."""
    times: list[list[float]] = [[] for _ in contenders]
    for number in range(rounds + 1):
        for contender, seconds in zip(contenders, times, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats if number else 1):
                contender()
            torch.cuda.synchronize()
            seconds.append((time.perf_counter() - start) / repeats)
    return [statistics.median(seconds[1:]) for seconds in times]


def once(work: Callable[[], object]) -> float:
    """The seconds of one call, for work that is too long to repeat. Warm it up on something smaller."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def process_peak() -> float:
    """GiB of the card in use at the allocator's peak since it was reset, CUDA's own included."""
    free, total = torch.cuda.mem_get_info()
    return (total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()) / GIB


def relative_error(actual: torch.Tensor, exact: torch.Tensor) -> float:
    return float((actual.float() - exact.float()).norm() / exact.float().norm())


def peak_memory(work: Callable[[], object]) -> float:
    """GiB of GPU memory that `work` takes above what was already held."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return (torch.cuda.max_memory_allocated() - before) / GIB


def run_process(command: Sequence[object], environment: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Seconds from start to exit, and the peak of resident host memory in GiB."""
    start, peak = time.perf_counter(), 0.0
    with subprocess.Popen(list(map(str, command)), env={**os.environ, **(environment or {})}) as process:
        # The child's own high-water mark: getrusage would report this process's, which a child inherits.
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            peak = max([peak, *(int(line.split()[1]) / 2**20 for line in status if line.startswith("VmHWM"))])
            time.sleep(0.02)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, process.args)
    return time.perf_counter() - start, peak
