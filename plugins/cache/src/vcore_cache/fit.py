"""Finds TeaCache's coefficients and threshold from runs in which no step is skipped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from vcore.attention import Blocks, CachedPass, run_blocks
from vcore.errors import VcoreError
from vcore.parallel.groups import Group
from vcore.sampling import StepCache, relative_change
from vcore_cache.teacache import Schedule, TeaCacheOptions


@dataclass
class Trace:
    """A cached pass that always runs the blocks. It notes by step how much each signal and their residual changed."""

    steps: int
    signals: dict[int, dict[str, float] | None] = field(default_factory=dict)
    residuals: dict[int, float] = field(default_factory=dict)
    last: tuple[Mapping[str, Tensor], Tensor] | None = None

    def __call__(self, blocks: Blocks, x: Tensor, signals: Mapping[str, Tensor], step: int) -> Tensor:
        out = run_blocks(blocks, x)
        self.signals[step], residual = None, out - x
        if self.last:
            self.signals[step] = {name: relative_change(signals[name], old) for name, old in self.last[0].items()}
            self.residuals[step] = relative_change(residual, self.last[1])
        self.last = signals, residual
        return out


class Tracing(StepCache):
    """Keeps a trace of every branch and expert that runs."""

    def __init__(self) -> None:
        super().__init__()
        self.traces: list[Trace] = []

    def start(self, steps: int, ranks: Group) -> CachedPass:
        self.traces.append(Trace(steps))
        return self.traces[-1]


def fit_signal(traces: Sequence[Trace], signal: str, first_steps: int) -> tuple[TeaCacheOptions, float]:
    """A polynomial of up to the fourth degree over the steps that may be skipped, and its root-mean-square error."""
    points = [
        (changes[signal], trace.residuals[step])
        for trace in traces
        for step, changes in trace.signals.items()
        if changes and first_steps <= step < trace.steps - 1
    ]
    if not points:
        raise VcoreError(f"no step can be skipped: the first {first_steps} and the last always run. Use more steps")
    x, y = np.array(points).T
    coefficients = np.polyfit(x, y, min(4, len(set(x.round(6))) // 2))
    options = TeaCacheOptions(
        signal=signal,
        coefficients=tuple(coefficients),
        threshold=0,
        first_steps=first_steps,
        last_steps=1,
        largest_change=max(1.05 * x.max(), 1e-6),
    )
    return options, float(np.sqrt(np.mean((np.polyval(coefficients, x) - y) ** 2)))


def speed_up(traces: Sequence[Trace], options: TeaCacheOptions) -> float:
    """How many times fewer passes through the blocks the traced runs would have made."""
    runs = []
    for trace in traces:
        schedule = Schedule(options, trace.steps)
        runs += [schedule.must_run(step, x[options.signal] if x else None) for step, x in trace.signals.items()]
    return len(runs) / sum(runs)


def with_threshold(traces: Sequence[Trace], options: TeaCacheOptions, wanted: float) -> TeaCacheOptions:
    """The lowest threshold, in steps of 3%, that reaches a speed-up."""
    for threshold in np.geomspace(1e-4, 1e3, 550):
        options = options.model_copy(update={"threshold": float(f"{threshold:.3g}")})
        if speed_up(traces, options) >= wanted:
            return options
    raise VcoreError(f"these steps allow a speed-up of at most {speed_up(traces, options):.3g}, not {wanted:g}")
