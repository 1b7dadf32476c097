"""The prompt and the given frames, in the forms that the DiT takes, for generating and training alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vcore.runtime import Runtime
from vcore.sampling import to_pixels
from vcore.stage import Field, Run, Stage, State
from vcore_wan.encoders import encode_text
from vcore_wan.spec import Spec, VAEConfig, WanRequest, spec_of
from vcore_wan.vae.encoder import encode_pixels, normalise

TEXT_PARTS = ("tokenizer", "text_encoder")


def encode_prompts(texts: Mapping[str, str], run: Run) -> list[Tensor]:
    tokenizer, encoder = map(run.part, TEXT_PARTS)
    return [encode_text(text, what, tokenizer, encoder, run.runtime.device) for what, text in texts.items()]


@dataclass(frozen=True)
class FirstFrame:
    """I2V joins `latents` to its input as channels, and other models put them in the first frame's place.

    `clip` is for cross-attention. Both are None without an image.
    """

    latents: Tensor | None = None
    clip: Tensor | None = None


IMAGE: Field[FirstFrame] = Field("image")


def image_pixels(image: Image.Image, height: int, width: int, device: torch.device) -> Tensor:
    """Stretched to [3, height, width], in -1..1."""
    return to_pixels(np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))[None], device)[:, 0]


def encode_video(pixels: Tensor, run: Run) -> Tensor:
    """From [3, frames, height, width] to normalised latents."""
    latents = encode_pixels(run.part("vae_encoder"), pixels, pixels.shape[1], run.runtime)
    return normalise(latents[None], spec_of(run.model).vae)


def _seen(images: list[Image.Image], spec: Spec, part: Callable[[str], Any], runtime: Runtime) -> Tensor | None:
    """CLIP's tokens of each image in turn, if the DiT reads any."""
    if not spec.dit.image_dim:
        return None
    pixels = part("image_processor")(images=images, return_tensors="pt").pixel_values.to(runtime.device)
    return part("image_encoder")(pixels, output_hidden_states=True).hidden_states[-2].flatten(0, 1)[None]


def encode_first_frame(
    image: Image.Image, pixels: Tensor, frames: int, spec: Spec, part: Callable[[str], Any], runtime: Runtime
) -> FirstFrame:
    """`pixels` is the image at the video's size, [3, height, width] in -1..1. For I2V, mid-grey frames follow it."""
    clip = torch.stack([pixels, torch.zeros_like(pixels)], 1)
    latents = encode_pixels(part("vae_encoder"), clip, frames if spec.task == "i2v" else 1, runtime)
    return FirstFrame(normalise(latents[None], spec.vae), _seen([image], spec, part, runtime))


def with_channels(x: Tensor, first: Tensor, vae: VAEConfig, has_last: bool = False) -> Tensor:
    """I2V's input: the latents, a mask that marks the first and any last frame as given, and their latents."""
    given = first.new_zeros(len(first), vae.time_stride, *first.shape[2:])
    given[:, :, 0] = 1
    if has_last:  # The channels are the frames that a latent frame stands for.
        given[:, -1, -1] = 1
    return torch.cat([x, given, first], 1)


def with_first_frame(x: Tensor, first: Tensor) -> Tensor:
    return torch.cat([first, x[:, :, 1:]], 2)


class EncodeImage(Stage):
    name = "image"
    provides = (IMAGE,)

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, self.uses = spec, spec.image_parts

    def run(self, state: State, run: Run) -> None:
        request, state[IMAGE] = cast(WanRequest, run.request), FirstFrame()
        if not (image := request.image):
            return
        size = request.height, request.width
        first = image_pixels(image, *size, run.runtime.device)
        if not (last := request.last_image):
            state[IMAGE] = encode_first_frame(image, first, request.num_frames, self.spec, run.part, run.runtime)
            return
        pixels = first.new_zeros(3, request.num_frames, *size)
        pixels[:, 0], pixels[:, -1] = first, image_pixels(last, *size, first.device)
        shown = [image, last] if self.spec.dit.pos_embed_seq_len else [image]
        state[IMAGE] = FirstFrame(encode_video(pixels, run), _seen(shown, self.spec, run.part, run.runtime))
