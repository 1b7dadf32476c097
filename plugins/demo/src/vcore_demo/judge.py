"""Reads colour, motion and place back from a clip.

The judge is a floor: it rejects noise, black and frozen clips, but accepts a blurred blob that moves as asked.
"""

import functools
import random

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from vcore.errors import VcoreError
from vcore_demo.scenes import HEIGHT, WIDTH, Scene, render
from vcore_demo.words import COLOURS, NEW_PLACES, PLACES

__all__ = ["judge"]


@functools.cache
def _backdrop(place: str, device: torch.device) -> Tensor:
    return render(Scene("red", "ball", "left", place), random.Random(0), device, 1, empty=True)[0] / 255


def judge(frames: Tensor | NDArray[np.uint8]) -> dict[str, str | None]:
    """The colour, motion and place seen in a uint8 clip [frames, HEIGHT, WIDTH, 3]; None where none is seen."""
    clip = torch.as_tensor(frames).float() / 255
    if clip.shape[1:] != (HEIGHT, WIDTH, 3):
        raise VcoreError(f"the judge reads clips of [frames, {HEIGHT}, {WIDTH}, 3], not {list(clip.shape)}")
    backdrops = {place: _backdrop(place, clip.device) for place in PLACES | NEW_PLACES}
    errors = {place: (clip - backdrop).abs().sum(-1) for place, backdrop in backdrops.items()}
    # The median ignores the object. Places that share their ground differ only in the mean.
    near = {place: error.mean().item() for place, error in errors.items() if error.median() <= 0.15}
    if not near:
        return {"colour": None, "motion": None, "place": None}
    place = min(near, key=near.__getitem__)
    # A shadow keeps the backdrop's hue and the object does not.
    hue = F.normalize(clip, dim=-1)
    spread = clip.amax(-1) - clip.amin(-1)
    mask = (torch.linalg.vecdot(hue, F.normalize(backdrops[place], dim=-1)) < 0.96) & (spread > 0.25)
    area = mask.sum((1, 2)).float()
    if area.min() < 60:
        return {"colour": None, "motion": None, "place": place}
    mean_hue = hue[mask].mean(0).cpu()
    colour = max(COLOURS, key=lambda name: float(mean_hue @ F.normalize(torch.tensor(COLOURS[name]), dim=0)))
    x = (mask.sum(1) * torch.arange(WIDTH, device=clip.device)).sum(1) / area
    y = (mask.sum(2) * torch.arange(HEIGHT, device=clip.device)).sum(1) / area
    growth, drift = area[-3:].mean() / area[:3].mean(), x[-1] - x[0]
    motion: str | None
    if growth > 2 or growth < 0.5:
        motion = "closer" if growth > 2 else "away"
    elif drift.abs() > 40:
        motion = "right" if drift > 0 else "left"
    else:
        motion = "bouncing" if y.max() - y.min() > 12 else None
    return {"colour": colour, "motion": motion, "place": place}
