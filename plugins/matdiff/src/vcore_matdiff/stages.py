"""The stages that know of the mesh, and the denoiser."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import cast

import numpy as np
from torch import Tensor

from vcore.decoding import Decode
from vcore.latents import VIDEO, ByStream, Latents, Sigmas
from vcore.media.product import PRODUCT
from vcore.request import Request
from vcore.sampling import Branch, Denoiser, draw_by_frame
from vcore.stage import FRAMES, Field, Format, Frames, Run, Stage, State
from vcore_matdiff.asset import Asset
from vcore_matdiff.conditioning import encode_geometry
from vcore_matdiff.correspondence import key_lists
from vcore_matdiff.encoders import encode_text
from vcore_matdiff.geometry.atlas import atlas_of
from vcore_matdiff.geometry.baking import bake
from vcore_matdiff.geometry.materials import from_frames, to_frames
from vcore_matdiff.geometry.views import Views
from vcore_matdiff.spec import MatDiffRequest, spec_of

GEOMETRY: Field[tuple[Tensor, Tensor]] = Field("geometry")
"""The DiT's conditions and key lists."""


def _views(run: Run) -> Views:
    request = cast(MatDiffRequest, run.request)
    assert request.mesh
    return Views(request.mesh, request.num_frames, request.height)


def encode_prompts(texts: Mapping[str, str], run: Run) -> list[tuple[Tensor, Tensor]]:
    return [encode_text(text, spec_of(run.model), run.part, run.runtime.device) for text in texts.values()]


def draw(shape: Sequence[int], run: Run) -> Tensor:
    """As diffusers draws for one image of each view."""
    return draw_by_frame(shape, run, run.runtime.dtype)


class Render(Stage):
    name = "render"
    provides = (GEOMETRY,)
    uses = ("vae_encoder",)

    def run(self, state: State, run: Run) -> None:
        spec = spec_of(run.model)
        conditions, matches = encode_geometry(_views(run), spec, run.part("vae_encoder"), run.runtime)
        state[GEOMETRY] = conditions[None], key_lists(matches[None], spec.dit.matdiff)


class MatDiffDenoiser(Denoiser):
    def __call__(self, x: Latents, sigmas: Sigmas, step: int, branch: Branch) -> Latents:
        (text, pooled), timesteps = self.text(branch.negative), x[VIDEO].new_full((1,), 1000 * sigmas[VIDEO])
        given = text[None], pooled[None], *self.state[GEOMETRY], self.attention(branch, step, sigmas[VIDEO])
        return ByStream({VIDEO: self.run.part("dit")(x[VIDEO], timesteps, *given)})


class DecodeViews(Decode):
    def output(self, format: Format, request: Request) -> Format:
        return dataclasses.replace(format, width=2 * format.width)


class Bake(Stage):
    """Latents that are decoded on their own come with no mesh, and give only frames."""

    name = "bake"
    needs = provides = (FRAMES,)

    def run(self, state: State, run: Run) -> None:
        if cast(MatDiffRequest, run.request).mesh:
            state[FRAMES] = self._baked(state[FRAMES], run)

    def _baked(self, chunks: Iterator[Frames], run: Run) -> Iterator[Frames]:
        frames, size = np.concatenate(list(chunks)), cast(MatDiffRequest, run.request).texture_size
        views = _views(run)
        uv = atlas_of(views.mesh, views.corners, size)
        base_color, packed = np.split(to_frames(bake(views, from_frames(frames), uv, size)[0]), 2, 1)
        run.outputs[PRODUCT] = Asset(views.mesh, uv, base_color, packed, frames)
        yield frames
