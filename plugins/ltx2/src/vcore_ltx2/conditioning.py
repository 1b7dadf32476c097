"""A first and a last image, as latent frames for each stage, and a source clip."""

import io
import math
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vcore.decoding import encoding_convolutions
from vcore.errors import VcoreError
from vcore.stage import Field, Run, Stage, State
from vcore_ltx2.spec import LTX2Request


@dataclass(frozen=True)
class Keyframes:
    """Each is [1, channels, 1, h, w]."""

    first: Tensor | None = None
    last: Tensor | None = None


KEYFRAMES: Field[list[Keyframes]] = Field("keyframes")
"""At the size of each stage."""


def compressed(image: Image.Image, crf: int) -> Image.Image:
    """The picture after H.264. The model learnt from frames of videos, and may hold a cleaner picture still."""
    import av

    if not crf:
        return image
    if min(image.size) < 2:
        raise VcoreError("an image must be 2 x 2 pixels or more to be compressed; image_crf=0 takes it as it is")
    even, file = np.asarray(image)[: image.height // 2 * 2, : image.width // 2 * 2], io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", 1, {"crf": str(crf), "preset": "veryfast"})
        stream.height, stream.width = even.shape[:2]
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(even), "rgb24").reformat(format="yuv420p")
        container.mux([*stream.encode(frame), *stream.encode()])
    with av.open(io.BytesIO(file.getvalue()), "r") as container:
        return Image.fromarray(next(container.decode(video=0)).to_ndarray(format="rgb24"))


def _levels(image: Image.Image) -> Tensor:
    return torch.from_numpy(np.array(image)).permute(2, 0, 1).float()


def _stretched(image: Image.Image, height: int, width: int) -> Tensor:
    return _levels(image.resize((width, height), Image.Resampling.BILINEAR))


def _cropped(image: Image.Image, height: int, width: int) -> Tensor:
    scale = max(height / image.height, width / image.width)
    size = math.ceil(image.height * scale), math.ceil(image.width * scale)
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    return F.interpolate(_levels(image)[None], size, mode="bilinear")[0, :, top : top + height, left : left + width]


def encode_video(pixels: Tensor, run: Run) -> Tensor:
    """At the size of the stage that starts from it."""
    if pixels.shape[2:] != (size := (run.request.height, run.request.width)):
        pixels = F.interpolate(pixels, size, mode="area")
    with encoding_convolutions(run.runtime):
        return run.part("encoder")(pixels)


class EncodeImages(Stage):
    name = "image"
    provides = (KEYFRAMES,)
    uses = ("encoder",)

    def run(self, state: State, run: Run) -> None:
        request = cast(LTX2Request, run.request)
        images = [image and compressed(image, request.image_crf) for image in (request.image, request.last_image)]
        # As in diffusers, where a first image alone has a pipeline of its own.
        fitted = _cropped if request.last_image else _stretched

        def encode(image: Image.Image, size: LTX2Request) -> Tensor:
            with encoding_convolutions(run.runtime):
                return run.part("encoder")(fitted(image, size.height, size.width)[:, None] / 127.5 - 1)

        sizes = [request.first_stage(), request] if request.refine else [request]
        state[KEYFRAMES] = [Keyframes(*(encode(x, size) if x else None for x in images)) for size in sizes]
