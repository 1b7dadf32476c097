"""A model's latents, as named streams such as video and audio, and their noise levels."""

import operator
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor

__all__ = ["VIDEO", "ByStream", "Latents", "Sigmas", "shift_sigma"]

T = TypeVar("T")
Level = TypeVar("Level", float, Tensor)
VIDEO = "video"


def _elementwise(operation: Callable[[Any, Any], Any]) -> Callable[["ByStream[Any]", Any], "ByStream[Any]"]:
    return lambda self, other: self.map(operation, other)


class ByStream(dict[str, T]):
    """A value for each stream. Arithmetic works stream by stream, so `x + (after - now) * velocity` serves all."""

    def map(self, function: Callable[..., Any], *others: Any) -> "ByStream[Any]":
        """`function` of each stream's value and its entry in each of `others`. A plain value stands for all streams."""
        return ByStream(
            (name, function(value, *(other[name] if isinstance(other, Mapping) else other for other in others)))
            for name, value in self.items()
        )

    __add__ = __radd__ = _elementwise(operator.add)
    __mul__ = __rmul__ = _elementwise(operator.mul)
    __sub__, __rsub__ = _elementwise(operator.sub), _elementwise(lambda own, other: other - own)
    __truediv__, __rtruediv__ = _elementwise(operator.truediv), _elementwise(lambda own, other: other / own)


Latents = ByStream[Tensor]
"""Float32. The stream "video" is [1, channels, frames, height, width]."""
Sigmas = ByStream[float]
"""Noise levels from 1 at noise to 0: latents are `(1 - sigma) * clean + sigma * noise`."""


def shift_sigma(sigma: Level, shift: float) -> Level:
    """A noise level, moved towards 1 by a flow shift."""
    return shift * sigma / (1 + (shift - 1) * sigma)
