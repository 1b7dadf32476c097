"""UniPC (arXiv 2302.04867) of the second order for flows, on the noise levels of diffusers' scheduler.

Its coefficients are worked out on the host, so a step never waits for the device, and diffusers need not be imported.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vcore.errors import VcoreError

MOST_NOISE = 1 - 1e-6
"""Multistep solvers take the logarithm of 1 - sigma."""
_REQUIRED = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction", "use_flow_sigmas": True}
_USUAL = {"solver_order": 2, "solver_type": "bh2", "predict_x0": True, "lower_order_final": True}
_USUAL |= {"final_sigmas_type": "zero", "num_train_timesteps": 1000}
_SWITCHES = ["thresholding", "disable_corrector", "solver_p", "shift_terminal", "use_dynamic_shifting"]
_SWITCHES += ["use_karras_sigmas", "use_exponential_sigmas", "use_beta_sigmas"]


def is_flow_unipc(config: Mapping[str, Any]) -> bool:
    """Whether a scheduler's file describes this solver."""
    return (_USUAL | _REQUIRED).items() <= (_USUAL | dict(config)).items() and not any(map(config.get, _SWITCHES))


def _log_snr(sigma: float) -> float:
    return math.log((1 - sigma) / sigma)


def _advance(x: Tensor, start: float, end: float, known: Sequence[tuple[float, Tensor]]) -> Tensor:
    """Move `x` between two noise levels. `known` holds levels with their clean estimates, that of `start` first."""
    (_, clean), *others = known
    if not end:
        return clean
    h = _log_snr(end) - _log_snr(start)
    decay, places = math.expm1(-h), [(_log_snr(sigma) - _log_snr(start)) / h for sigma, _ in others]
    weights = [0.5] * len(others)
    if len(others) == 2:
        first = -decay / h - 1
        moments = np.array([first, -2 * first / h - 1]) / decay
        weights = np.linalg.solve(np.array([[1, 1], places]), moments).tolist()
    slope = sum(w / place * (other - clean) for w, place, (_, other) in zip(weights, places, others, strict=True))
    return end / start * x - (1 - end) * decay * (clean + slope)


class FlowUniPC:
    """With the attributes and `step` of a diffusers scheduler."""

    def __init__(self, steps: int, shift: float, sigmas: Sequence[float] | None = None) -> None:
        levels = np.linspace(1, 0.001, steps + 1)[:-1] if sigmas is None else np.array(sigmas)
        levels = shift * levels / (1 + (shift - 1) * levels)
        levels[0] = min(levels[0], MOST_NOISE)
        self.timesteps, self.sigmas = torch.tensor(1000 * levels).long(), torch.tensor([*levels, 0]).float()
        self._known: list[tuple[float, Tensor]] = []
        self._taken = 0

    def step(self, velocity: Tensor, timestep: Tensor, x: Tensor, return_dict: bool) -> tuple[Tensor]:
        levels = self.sigmas.tolist()
        if not self._taken and any(high <= low for high, low in itertools.pairwise(levels)):
            raise VcoreError("two noise levels are too close for UniPC. Change `sigmas` or `flow_shift`, or use euler")
        now, after = levels[self._taken : self._taken + 2]
        newest = now, x - now * velocity
        if self._known:  # The last step is taken again, now that its end is known.
            x = _advance(self._before, self._known[0][0], now, [*self._known, newest])
        self._before: Tensor = x
        self._known, self._taken = [newest, *self._known[:1]], self._taken + 1
        last = self._taken == len(self.timesteps)
        return (_advance(x, now, after, self._known[:1] if last else self._known),)
