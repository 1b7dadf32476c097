"""Small moving pictures of a video that is still being denoised."""

import io
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from vcore.pipeline import Pipeline
from vcore.stage import Frames

Floats = NDArray[np.float32]

_FRAMES, _SIDE = 8, 384
_RIDGE, _MEMORY = 1e-2, 0.95


def _spread(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _FRAMES)).round().astype(int).tolist()


def on_host(latents: Tensor, frames: list[int]) -> Floats:
    """From [1, channels, frames, height, width] to some of [frames, height, width, channels]."""
    return latents[0, :, frames].movedim(0, -1).float().nan_to_num(0, 0, 0).contiguous().cpu().numpy()


def to_webp(frames: Frames, seconds: float) -> bytes:
    pictures, file = [Image.fromarray(frame) for frame in frames], io.BytesIO()
    for picture in pictures:
        picture.thumbnail((_SIDE, _SIDE))
    duration = round(min(max(1000 * seconds / len(pictures), 60), 500))
    pictures[0].save(file, "WEBP", save_all=True, append_images=pictures[1:], duration=duration, quality=80, method=0)
    return file.getvalue()


class Previewer:
    """Takes a tiny decoder's frames, or else maps each latent to a colour.

    That map is linear, and fitted to the videos that this worker has finished, so it suits any model. Until there is
    one, previews are grey.
    """

    def __init__(self, tiny: Pipeline | None) -> None:
        self._tiny = tiny
        self._moments: NDArray[np.float64] | None = None

    def capture(self, latents: Tensor) -> Callable[[], Frames]:
        """Does what needs the device, and leaves the rest to be called on another thread."""
        if self._tiny:
            chunks = list(self._tiny.decode(latents))
            return lambda: (frames := np.concatenate(chunks))[_spread(len(frames))]
        later = latents[:, :, 1:] if latents.shape[2] > 1 else latents  # Most VAEs code the first frame differently.
        x = on_host(later, _spread(later.shape[2]))
        return lambda: (self._colours(x).clip(0, 1) * 255).round().astype(np.uint8)

    def _colours(self, x: Floats) -> Floats:
        if (moments := self._moments) is None:
            grey = x @ np.linalg.eigh(np.atleast_2d(np.cov(x.reshape(-1, x.shape[-1]).T, bias=True)))[1][:, -1]
            return (0.5 + 0.15 * (grey - grey.mean()) / (grey.std() + 1e-6))[..., None].repeat(3, -1)
        weights = np.linalg.solve(moments[:, :-3] + _RIDGE * np.eye(len(moments)), moments[:, -3:])
        return x @ weights[:-1] + weights[-1]

    def learn(self, latents: Floats, frame: Frames) -> None:
        """From a finished frame, and its latents of [height, width, channels]."""
        small = Image.fromarray(frame).resize((latents.shape[1], latents.shape[0]), Image.Resampling.BOX)
        x = np.pad(latents.reshape(-1, latents.shape[-1]).astype(float), ((0, 0), (0, 1)), constant_values=1)
        moments = x.T @ np.hstack([x, np.asarray(small).reshape(-1, 3) / 255]) / len(x)
        self._moments = moments if self._moments is None else _MEMORY * self._moments + moments
