"""Small moving pictures of a video that is still being denoised."""

import io

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn import functional

from vcore.pipeline import Pipeline
from vcore.stage import Frames

_FRAMES, _SIDE = 8, 384
_RIDGE, _MEMORY = 1e-2, 0.95


def _spread(count: int) -> list[int]:
    return np.linspace(0, count - 1, min(count, _FRAMES)).round().astype(int).tolist()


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
        self._moments: Tensor | None = None

    def frames(self, latents: Tensor) -> Frames:
        """From [1, channels, frames, height, width]."""
        if self._tiny:
            frames = np.concatenate(list(self._tiny.decode(latents)))
            return frames[_spread(len(frames))]
        later = latents[0, :, 1:] if latents.shape[2] > 1 else latents[0]  # Most VAEs code the first frame differently.
        x = later[:, _spread(later.shape[1])].float().cpu().movedim(0, -1).nan_to_num(0, 0, 0).numpy()
        if self._moments is None:
            grey = x @ np.linalg.eigh(np.atleast_2d(np.cov(x.reshape(-1, x.shape[-1]).T, bias=True)))[1][:, -1]
            colours = (0.5 + 0.15 * (grey - grey.mean()) / (grey.std() + 1e-6))[..., None].repeat(3, -1)
        else:
            gram, products = self._moments[:, :-3].numpy(), self._moments[:, -3:].numpy()
            weights = np.linalg.solve(gram + _RIDGE * np.eye(len(gram)), products)
            colours = x @ weights[:-1] + weights[-1]
        return (colours.clip(0, 1) * 255).round().astype(np.uint8)

    def learn(self, latents: Tensor, last: Frames) -> None:
        """From a finished video's latents and its last frame."""
        if self._tiny is None:
            x = functional.pad(latents[0, :, -1].float().cpu().flatten(1).T, (0, 1), value=1)
            small = Image.fromarray(last).resize((latents.shape[4], latents.shape[3]), Image.Resampling.BOX)
            moments = x.T @ torch.cat([x, torch.tensor(np.asarray(small)).flatten(0, 1) / 255], 1) / len(x)
            if moments.isfinite().all():
                self._moments = moments if self._moments is None else _MEMORY * self._moments + moments
