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
# Frames are measured a tile at a time, since SSIM holds a dozen float64 copies of what it is given.
_TILE = 256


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
    """The sum over every window, by Wang et al. (2004), with their 11 x 11 Gaussian and constants."""
    mean_a, mean_b = _blur(a), _blur(b)
    product, squares = mean_a * mean_b, mean_a**2 + mean_b**2
    covariance, variances = _blur(a * b) - product, _blur(a * a + b * b) - squares
    c1, c2 = (0.01 * 255) ** 2, (0.03 * 255) ** 2
    return float(np.sum((2 * product + c1) * (2 * covariance + c2) / ((squares + c1) * (variances + c2))))


def _opaque(pixels: NDArray[np.uint8]) -> bool:
    return pixels.shape[2] != 4 or bool(pixels[..., 3].min() == 255)


def _channels(tile: NDArray[np.uint8], with_opacity: bool) -> NDArray[np.float64]:
    """The colours as they show over white, and perhaps the opacity as a fourth channel."""
    x = tile.astype(np.float64)
    opacity = x[..., 3:] if x.shape[2] == 4 else np.full_like(x[..., :1], 255)
    colours = 255 - (255 - x[..., :3]) * opacity / 255
    return np.concatenate([colours, opacity], 2) if with_opacity else colours


def _measure(a: NDArray[np.uint8], b: NDArray[np.uint8]) -> tuple[float, float]:
    """The mean squared error and the mean SSIM of two frames."""
    (height, width), overlap = a.shape[:2], len(_WINDOW) - 1
    with_opacity = not (_opaque(a) and _opaque(b))
    error = score = 0.0
    for top, left in itertools.product(range(0, height, _TILE), range(0, width, _TILE)):
        tile = np.s_[top : top + _TILE + overlap, left : left + _TILE + overlap]
        x, y = _channels(a[tile], with_opacity), _channels(b[tile], with_opacity)
        error += float(np.sum((x - y)[:_TILE, :_TILE] ** 2))
        if min(x.shape[:2]) > overlap:
            score += _ssim(x, y)
    channels = x.shape[2]
    return error / (height * width * channels), score / ((height - overlap) * (width - overlap) * channels)


def similarity(first: Iterable[NDArray[np.uint8]], second: Iterable[NDArray[np.uint8]]) -> Similarity:
    """Compare two clips of uint8 [height, width, 3] frames, which must agree in size and length.

    Frames may have opacity as a fourth channel. Where one is transparent, that is compared too.
    """
    errors, scores, lengths = [], [], [0, 0]
    for a, b in itertools.zip_longest(first, second):
        lengths = [lengths[0] + (a is not None), lengths[1] + (b is not None)]
        if a is None or b is None:
            continue
        if a.shape[:2] != b.shape[:2]:
            raise VcoreError(f"the sizes differ: {a.shape[0]} x {a.shape[1]} and {b.shape[0]} x {b.shape[1]}")
        if min(a.shape[:2]) < len(_WINDOW):
            raise VcoreError(f"SSIM needs frames of at least {len(_WINDOW)} pixels a side")
        error, score = _measure(a, b)
        errors.append(error)
        scores.append(score)
    if lengths[0] != lengths[1] or not errors:
        raise VcoreError(f"the clips have {lengths[0]} and {lengths[1]} frames; they need the same number")
    error = float(np.mean(errors))
    return Similarity(len(errors), 10 * math.log10(255**2 / error) if error else math.inf, float(np.mean(scores)))
