"""The prompt and the first frame, in the forms that the DiT takes, for generating and training alike."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vcore.runtime import Runtime
from vcore.stage import Field, Run, Stage, State
from vcore_wan.encoders import encode_text
from vcore_wan.spec import Spec, VAEConfig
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


def encode_first_frame(
    image: Image.Image, pixels: Tensor, frames: int, spec: Spec, part: Callable[[str], Any], runtime: Runtime
) -> FirstFrame:
    """`pixels` is the image at the video's size, [3, height, width] in -1..1. For I2V, mid-grey frames follow it."""
    clip = torch.stack([pixels, torch.zeros_like(pixels)], 1)
    latents = encode_pixels(part("vae_encoder"), clip, frames if spec.task == "i2v" else 1, runtime)
    latents = normalise(latents[None], spec.vae)
    if not spec.dit.image_dim:
        return FirstFrame(latents)
    seen = part("image_processor")(images=image, return_tensors="pt").pixel_values.to(runtime.device)
    return FirstFrame(latents, part("image_encoder")(seen, output_hidden_states=True).hidden_states[-2])


def with_channels(x: Tensor, first: Tensor, vae: VAEConfig) -> Tensor:
    """I2V's input: the latents, a mask that marks the first frame as given, and that frame's latents."""
    given = first.new_zeros(len(first), vae.time_stride, *first.shape[2:])
    given[:, :, 0] = 1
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
        request, state[IMAGE] = run.request, FirstFrame()
        if image := request.image:
            resized = np.array(image.resize((request.width, request.height), Image.Resampling.LANCZOS))
            pixels = (torch.from_numpy(resized).to(run.runtime.device).float() / 255 * 2 - 1).movedim(-1, 0)
            state[IMAGE] = encode_first_frame(image, pixels, request.num_frames, self.spec, run.part, run.runtime)
