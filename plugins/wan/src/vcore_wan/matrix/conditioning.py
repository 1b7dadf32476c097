"""The start picture, in the two forms that the DiT takes."""

import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from vcore.decoding import encoding_convolutions
from vcore.media.image import read_image
from vcore.sampling import to_pixels
from vcore.stage import Field, Run, Stage, State
from vcore_wan.matrix.spec import spec_of
from vcore_wan.vae.encoder import normalise

log = logging.getLogger("vcore")

START = "start.png"
"""A checkpoint's own picture, for requests without one."""
SEEN: Field[Tensor] = Field("clip states")
PICTURE: Field[Iterator[Tensor]] = Field("picture", streamed=True)
"""The latents of the picture and the mid-grey frames after it, a block at a time. They end once they would repeat."""
# OpenAI's statistics for CLIP.
_MEAN, _STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def clip_states(pixels: Tensor, encoder: Any) -> Tensor:
    """[1, tokens, width] of [3, height, width] in -1..1, which CLIP sees whole and squeezed to a square."""
    square = F.interpolate(pixels[None], encoder.config.image_size, mode="bicubic") / 2 + 0.5
    mean, std = (square.new_tensor(x).view(3, 1, 1) for x in (_MEAN, _STD))
    return encoder((square - mean) / std, output_hidden_states=True).hidden_states[-2]


def with_grey(pixels: Tensor) -> Tensor:
    return torch.stack([pixels, torch.zeros_like(pixels)], 1)


def with_picture(latents: Tensor, picture: Tensor, first_frame: int, stride: int) -> Tensor:
    """The DiT's input: the latents, a mask that marks the clip's first frame as given, and the picture's latents."""
    given = picture.new_zeros(len(picture), stride, *picture.shape[2:])
    if first_frame == 0:
        given[:, :, 0].fill_(1)
    return torch.cat([latents, given, picture], 1)


def _pixels(run: Run) -> Tensor:
    image = run.request.image or read_image(run.model.checkpoint.folder / START)
    cropped = ImageOps.fit(image, (run.request.width, run.request.height), Image.Resampling.BILINEAR)
    return to_pixels(np.asarray(cropped)[None], run.runtime.device)[:, 0]


class SeePicture(Stage):
    name = "clip"
    provides, uses = (SEEN,), ("image_encoder",)

    def run(self, state: State, run: Run) -> None:
        if run.request.prompt.strip():
            log.warning("the prompt has no effect, since this model reads only a picture and actions")
        state[SEEN] = clip_states(_pixels(run), run.part("image_encoder"))


class EncodePicture(Stage):
    """A model that is not causal takes the whole clip as one block."""

    name = "image"
    provides, uses = (PICTURE,), ("vae_encoder",)

    def __init__(self, by_block: bool) -> None:
        super().__init__()
        self.overlaps = by_block

    def run(self, state: State, run: Run) -> None:
        if blocks := spec_of(run.model).blocks:
            state[PICTURE] = self._encoded(blocks.endless_blocks(), run)
        else:
            state[PICTURE] = iter(list(self._encoded(iter([range(run.model.latent_shape(run.request)[2])]), run)))

    def _encoded(self, blocks: Iterator[range], run: Run) -> Iterator[Tensor]:
        frames = run.part("vae_encoder").settling(with_grey(_pixels(run)))
        for block in blocks:
            with encoding_convolutions(run.runtime):
                own = list(itertools.islice(frames, len(block)))
            if not own:
                return
            yield normalise(torch.stack(own + own[-1:] * (len(block) - len(own)), 1)[None], spec_of(run.model).vae)
