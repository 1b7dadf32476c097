"""A mesh's views in the forms that the DiT takes, for generating and training alike."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vcore.decoding import encoding_convolutions
from vcore.errors import Problem
from vcore.runtime import Runtime
from vcore_matdiff.geometry.correspondences import token_matches
from vcore_matdiff.geometry.views import Views
from vcore_matdiff.spec import MAX_VIEWS, Spec


def size_problems(spec: Spec, views: int, height: int, width: int) -> Iterator[Problem]:
    if views > MAX_VIEWS:
        yield Problem("num_frames", f"at most {MAX_VIEWS} views", str(views))
    if width != height:
        yield Problem("width", f"the height, {height}, since views are square", str(width))
    if height > spec.max_side:
        yield Problem("height", f"at most {spec.max_side}", str(height))


def normalise(latents: Tensor, spec: Spec) -> Tensor:
    return (latents - spec.vae.shift_factor) * spec.vae.scaling_factor


def encode_geometry(views: Views, spec: Spec, encoder: Any, runtime: Runtime) -> tuple[Tensor, Tensor]:
    """The latents of positions and of normals, [2 * channels, views, h, w], and the tokens' matches."""
    maps = torch.from_numpy(np.concatenate([views.positions, views.normals])).to(runtime.device).movedim(-1, 1)
    with encoding_convolutions(runtime):
        means = encoder(maps).chunk(2, 1)[0]
    matches = torch.from_numpy(token_matches(views, spec.token_side)).to(runtime.device)
    return normalise(torch.cat(means.chunk(2), 1).transpose(0, 1), spec), matches
