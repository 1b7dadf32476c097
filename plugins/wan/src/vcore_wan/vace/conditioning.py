"""The control video, its mask and the reference pictures, as the channels that VACE reads."""

from collections.abc import Iterator
from typing import Annotated, cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from pydantic import Field as Setting
from torch import Tensor

from vcore.errors import Problem, VcoreError
from vcore.media.inputs import Clip
from vcore.request import Media, Request, Scale
from vcore.sampling import to_pixels
from vcore.stage import Field, Run, Stage, State
from vcore_wan.conditioning import encode_video, image_pixels
from vcore_wan.spec import Spec, WanRequest, spec_of

CONTROL: Field[Tensor] = Field("control")
"""[1, vace_in_channels, frames, h, w]: the latents of what is kept and of what is to change, and then the mask."""
MOST_REFERENCES = 16


class VaceRequest(WanRequest):
    """`video` is made anew where `mask` is bright, or everywhere. `reference_images` show subjects to put in it.

    `conditioning_scale` is the weight of all that: one number, or one for each VACE block.
    """

    mask: Annotated[Clip | None, Media("video", fitted=True)] = None
    reference_images: Annotated[tuple[Image.Image, ...], Media("image")] = Setting((), max_length=MOST_REFERENCES)
    conditioning_scale: Scale = 1.0


def references(request: Request) -> tuple[Image.Image, ...]:
    """Each takes a latent frame before the video's."""
    return getattr(request, "reference_images", None) or ()


def check_spec(spec: Spec, name: str) -> None:
    layers, channels = spec.dit.vace_layers, 2 * spec.vae.z_dim + spec.vae.space_stride**2
    if list(layers) != sorted(set(layers)) or layers[0] != 0 or layers[-1] >= spec.dit.num_layers:
        raise VcoreError(f"{name}: vace_layers must rise from 0 and stay below num_layers, and are {list(layers)}")
    if spec.dit.vace_in_channels != channels or spec.dit.in_channels != spec.vae.z_dim:
        raise VcoreError(f"{name}: for this VAE, VACE has {spec.vae.z_dim} in_channels and {channels} vace_in_channels")


def problems(request: VaceRequest, spec: Spec) -> Iterator[Problem]:
    if request.mask and not request.video:
        yield Problem("mask", "none, since there is no video to mask", "one")
    if request.reference_images and request.latents is not None:
        yield Problem("latents", "none beside reference_images, which lengthen the noise", "some")
    if isinstance(scales := request.conditioning_scale, tuple) and len(scales) != (count := len(spec.dit.vace_layers)):
        yield Problem("conditioning_scale", f"one number, or one for each of the {count} VACE blocks", str(len(scales)))


def _on_white(image: Image.Image, run: Run) -> Tensor:
    """Whole, in the middle of a frame. As in diffusers, its sides are first rounded down to whole latents."""
    stride, size = spec_of(run.model).vae.space_stride, (run.request.height, run.request.width)
    sides = max(image.height // stride, 1) * stride, max(image.width // stride, 1) * stride
    scale = min(size[0] / sides[0], size[1] / sides[1])
    height, width = (max(int(side * scale), 1) for side in sides)
    pixels = F.interpolate(image_pixels(image, *sides, run.runtime.device)[None], (height, width), mode="bilinear")
    top, left = (size[0] - height) // 2, (size[1] - width) // 2
    return F.pad(pixels[0], (left, size[1] - width - left, top, size[0] - height - top), value=1)[:, None]


def _reference_latents(run: Run) -> list[Tensor]:
    """The last comes first, as in diffusers."""
    return [encode_video(_on_white(image, run), run) for image in reversed(references(run.request))]


def encode_with_references(pixels: Tensor, run: Run) -> Tensor:
    return torch.cat([*_reference_latents(run), encode_video(pixels, run)], 2)


def _video_and_mask(request: VaceRequest, device: torch.device) -> tuple[Tensor, Tensor]:
    """[3, frames, height, width], and where it is to change. A first or last image is a frame that is kept."""
    size = request.num_frames, request.height, request.width
    video = to_pixels(request.video.frames, device) if request.video else torch.zeros(3, *size, device=device)
    mask = torch.tensor(request.mask.frames.max(-1) > 127 if request.mask else np.ones(size, bool), device=device)
    for frame, image in ((0, request.image), (-1, request.last_image)):
        if image:
            video[:, frame], mask[frame] = image_pixels(image, *size[1:], device), False
    return video, mask


class EncodeControl(Stage):
    name, provides, uses = "control", (CONTROL,), ("vae_encoder",)

    def run(self, state: State, run: Run) -> None:
        request, stride = cast(VaceRequest, run.request), spec_of(run.model).vae.space_stride
        video, mask = _video_and_mask(request, run.runtime.device)
        kept, changed = (encode_video(video * where, run) for where in (~mask, mask))
        frames = kept.shape[2]
        # A latent frame has the mask of the frame at its middle, with the pixels of each latent as channels.
        middles = F.interpolate(torch.arange(len(mask))[None, None].float(), frames, mode="nearest-exact").long()
        cells = F.pixel_unshuffle(mask[middles.flatten().to(mask.device), None].float(), stride).transpose(0, 1)
        control = torch.cat([kept, changed, cells[None]], 1)
        padding = 0, 0, 0, 0, 0, 0, 0, control.shape[1] - kept.shape[1]
        state[CONTROL] = torch.cat([*(F.pad(x, padding) for x in _reference_latents(run)), control], 2)
