"""Pictures that show whether the stored latents still decode to their clips."""

import logging
import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from vcore.files import atomic_write
from vcore.trainable import LATENT, THUMBNAILS

if TYPE_CHECKING:
    from vcore_train.job import Job

log = logging.getLogger("vcore")

_FRAMES, _SIDE = 3, 96


def thumbnails(clip: NDArray[np.uint8]) -> torch.Tensor:
    """The column `THUMBNAILS` of [frames, height, width, 3]."""
    factor = math.ceil(max(clip.shape[1:3]) / _SIDE)
    moments = np.linspace(0, len(clip) - 1, min(len(clip), _FRAMES)).round().astype(int)
    return torch.from_numpy(np.stack([np.asarray(Image.fromarray(clip[at]).reduce(factor)) for at in moments]))


def _picture(job: "Job", latents: torch.Tensor, source: torch.Tensor | None) -> Image.Image:
    """Decoded frames in a row, under those of the source if the set kept any."""
    frames = np.concatenate(list(job.pipe.decode(job.trainable.normalise(latents[None].float()), fps=job.defaults.fps)))
    moments = np.linspace(0, len(frames) - 1, min(len(frames), _FRAMES) if source is None else len(source))
    rows = [[frames[moment] for moment in moments.round().astype(int)]]
    if source is not None:
        size = frames.shape[2], frames.shape[1]
        rows.insert(0, [np.asarray(Image.fromarray(x).resize(size, Image.Resampling.BICUBIC)) for x in source.numpy()])
    return Image.fromarray(np.vstack([np.hstack(row) for row in rows]))


def check_latents(job: "Job", count: int) -> None:
    """Of `count` rows, evenly spaced among those with clips."""
    rows = [index for index, shape in enumerate(job.dataset.shapes) if shape] if LATENT in job.dataset.columns else []
    if count and not rows:
        log.warning("check_latents has nothing to decode, since not every row of the data has a clip")
    count = min(count, len(rows))
    for index in (rows[number * len(rows) // count] for number in range(count)):
        tensors = job.dataset.row(index).tensors
        with atomic_write(job.output.previews / "step-000000" / f"row-{index:06d}.png", overwrite=True) as partial:
            _picture(job, tensors[LATENT], tensors.get(THUMBNAILS)).save(partial, "PNG")
