"""How close two clips are."""

import itertools
import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from vcore.errors import VcoreError

__all__ = ["Similarity", "similarity"]

_WINDOW = np.exp(-(np.arange(-5, 6) ** 2) / (2 * 1.5**2))
_WINDOW /= _WINDOW.sum()


@dataclass(frozen=True)
class Similarity:
    """PSNR in dB over the whole clip (infinite for equal clips), and the mean SSIM of its frames and channels."""

    frames: int
    psnr: float
    ssim: float


def _blur(x: NDArray[np.float64]) -> NDArray[np.float64]:
    for axis in (0, 1):
        x = np.einsum("hwck,k->hwc", sliding_window_view(x, len(_WINDOW), axis), _WINDOW)
    return x


def _ssim(a: NDArray[np.float64], b: NDArray[np.float64]) -> float:
    """Wang et al. (2004), with their 11 x 11 Gaussian window and constants."""
    mean_a, mean_b = _blur(a), _blur(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = _blur(a * b) - product, _blur(a * a + b * b) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(np.mean((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))))


def similarity(first: Iterable[NDArray[np.uint8]], second: Iterable[NDArray[np.uint8]]) -> Similarity:
    """Compare two clips of uint8 [height, width, 3] frames, which must agree in size and length."""
    errors, scores, lengths = [], [], [0, 0]
    for a, b in itertools.zip_longest(first, second):
        lengths = [lengths[0] + (a is not None), lengths[1] + (b is not None)]
        if a is None or b is None:
            continue
        if a.shape != b.shape:
            raise VcoreError(f"the sizes differ: {a.shape[0]} x {a.shape[1]} and {b.shape[0]} x {b.shape[1]}")
        if min(a.shape[:2]) < len(_WINDOW):
            raise VcoreError(f"SSIM needs frames of at least {len(_WINDOW)} pixels a side")
        x, y = a.astype(np.float64), b.astype(np.float64)
        errors.append(np.mean((x - y) ** 2))
        scores.append(_ssim(x, y))
    if lengths[0] != lengths[1] or not errors:
        raise VcoreError(f"the clips have {lengths[0]} and {lengths[1]} frames; they need the same number")
    error = float(np.mean(errors))
    return Similarity(len(errors), 10 * math.log10(255**2 / error) if error else math.inf, float(np.mean(scores)))
