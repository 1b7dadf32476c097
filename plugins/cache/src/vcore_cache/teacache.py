"""TeaCache (arXiv 2411.19108): skip a DiT's blocks while a cheap signal says that they would add much the same."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import Field
from torch import Tensor

from vcore.attention import Blocks, CachedPass, run_blocks
from vcore.errors import VcoreError, suggest
from vcore.options import Options
from vcore.parallel.groups import Group
from vcore.sampling import StepCache, relative_change

log = logging.getLogger("vcore")


class TeaCacheOptions(Options):
    """`coefficients`, highest power first, turn the signal's relative change into an estimate of the blocks'.

    Steps are skipped until the estimates add up to `threshold`. The blocks always run in the `first_steps` and
    `last_steps`, and after a change above `largest_change`, where the polynomial was not fitted.
    """

    signal: str
    coefficients: tuple[float, ...] = Field(min_length=1, max_length=12)
    threshold: float = Field(ge=0)
    first_steps: int = Field(1, ge=1)
    last_steps: int = Field(1, ge=0)
    largest_change: float | None = Field(None, gt=0)

    @functools.cached_property
    def trusted_up_to(self) -> float:
        if self.largest_change is not None:
            return self.largest_change
        # Past its last root, a falling polynomial would say that the greatest changes call for no work at all.
        roots = [root.real for root in np.roots(self.coefficients) if root.imag == 0]
        return float(max(roots, default=0) if self.coefficients[0] < 0 else np.inf)


@dataclass
class Schedule:
    """Decides, step by step, whether the blocks must run."""

    options: TeaCacheOptions
    steps: int
    total: float = 0.0

    def must_run(self, step: int, change: float | None) -> bool:
        options = self.options
        free = options.first_steps <= step < self.steps - options.last_steps
        if free and change is not None and change <= options.trusted_up_to:
            self.total += float(np.polyval(options.coefficients, change))
            if self.total < options.threshold:
                return False
        self.total = 0.0
        return True


class TeaCache(StepCache):
    options_type = TeaCacheOptions
    options: TeaCacheOptions

    @classmethod
    def configure(
        cls, given: Mapping[str, Any], published: Sequence[Mapping[str, Any]], signals: Sequence[str]
    ) -> Self:
        """The user's options over those of the first published fit, for the signal that they name if they name one."""
        if not signals:
            raise VcoreError("this model offers no signal for TeaCache")
        signal = given.get("signal") or (published[0].get("signal") if published else signals[0])
        if signal not in signals:
            raise VcoreError(f"teacache: this model has no signal {signal!r}. {suggest(str(signal), signals)}")
        values = {"signal": signal, **next((fit for fit in published if fit.get("signal") == signal), {})}
        if "coefficients" in given:
            values.pop("largest_change", None)
        elif "coefficients" not in values:
            raise VcoreError(
                f"TeaCache has no coefficients for this checkpoint's {signal}. `vcore teacache fit` finds them"
            )
        return cls(TeaCacheOptions.parse({**values, **given}, "teacache"))

    def start(self, steps: int, ranks: Group) -> CachedPass:
        return _Pass(self.options, steps, ranks)


class _Pass:
    def __init__(self, options: TeaCacheOptions, steps: int, ranks: Group) -> None:
        self._schedule, self._ranks = Schedule(options, steps), ranks
        self._signal: Tensor | None = None
        self._passes = 0

    def __call__(self, blocks: Blocks, x: Any, signals: Mapping[str, Tensor], step: int) -> Any:
        previous, self._signal = self._signal, signals[self._schedule.options.signal]
        change = None if previous is None else relative_change(self._signal, previous, self._ranks)
        if not self._schedule.must_run(step, change):
            return x + self._residual
        self._passes += 1
        if self._passes == self._schedule.steps:
            log.warning("TeaCache skipped no step. It needs more steps or a higher teacache.threshold")
        out = run_blocks(blocks, x)
        self._residual: Any = out - x
        return out
