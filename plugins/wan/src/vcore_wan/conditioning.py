"""The stages that encode the prompt and the first frame."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vcore.decoding import encoding_convolutions
from vcore.runtime import Runtime
from vcore.stage import Field, Run, Stage, State
from vcore_wan.config import VAEConfig
from vcore_wan.encoders import encode_text


@dataclass(frozen=True)
class Prompts:
    """UMT5's [1, tokens, text_dim]. There is no negative without guidance."""

    positive: Tensor
    negative: Tensor | None


@dataclass(frozen=True)
class FirstFrame:
    """An image in the forms that a model takes it in; all are None without one.

    `channels` join the latents (I2V). `latent` replaces their first frame (TI2V). `clip` is for cross-attention.
    """

    channels: Tensor | None = None
    latent: Tensor | None = None
    clip: Tensor | None = None


TEXT: Field[Prompts] = Field("text")
IMAGE: Field[FirstFrame] = Field("image")


class EncodeText(Stage):
    name = "text"
    provides = (TEXT,)
    uses = ("tokenizer", "text_encoder")

    def run(self, state: State, run: Run) -> None:
        request, tools = run.request, (run.part("tokenizer"), run.part("text_encoder"), run.runtime.device)
        negative = encode_text(request.negative_prompt, "negative prompt", *tools) if request.guided else None
        state[TEXT] = Prompts(encode_text(request.prompt, "prompt", *tools), negative)


def encode_pixels(vae: Any, pixels: Tensor, runtime: Runtime) -> Tensor:
    with encoding_convolutions(runtime):
        return vae.encode(pixels.to(runtime.device, vae.dtype)).latent_dist.mode().float()


def normalise(latents: Tensor, vae: VAEConfig) -> Tensor:
    mean, std = (latents.new_tensor(x).view(-1, 1, 1, 1) for x in (vae.latents_mean, vae.latents_std))
    return (latents - mean) / std


def with_mask(latents: Tensor, vae: VAEConfig) -> Tensor:
    """I2V's further channels: a mask that marks the first frame as given, and then its latents."""
    given = latents.new_zeros(len(latents), vae.time_stride, *latents.shape[2:])
    given[:, :, 0] = 1
    return torch.cat([given, latents], 1)


def clip_features(image: Image.Image, processor: Any, encoder: Any, device: torch.device) -> Tensor:
    pixels = processor(images=image, return_tensors="pt").pixel_values
    return encoder(pixels.to(device), output_hidden_states=True).hidden_states[-2]


class EncodeImage(Stage):
    name = "image"
    provides = (IMAGE,)

    def __init__(self, vae: VAEConfig, as_channels: bool, with_clip: bool) -> None:
        super().__init__()
        self.vae, self.as_channels, self.with_clip = vae, as_channels, with_clip
        self.uses = ("vae_encoder", "image_processor", "image_encoder") if with_clip else ("vae_encoder",)

    def _latents(self, image: Image.Image, frames: int, run: Run) -> Tensor:
        """The normalised latents of the image followed by mid-grey frames."""
        vae, request = run.part("vae_encoder"), run.request
        pixels = np.array(image.resize((request.width, request.height), Image.Resampling.LANCZOS))
        clip = (torch.from_numpy(pixels).to(run.runtime.device).float() / 255 * 2 - 1).movedim(-1, 0)[None, :, None]
        return normalise(encode_pixels(vae, F.pad(clip, (0, 0, 0, 0, 0, frames - 1)), run.runtime), self.vae)

    def run(self, state: State, run: Run) -> None:
        image = run.request.image
        if image is None:
            state[IMAGE] = FirstFrame()
        elif not self.as_channels:
            state[IMAGE] = FirstFrame(latent=self._latents(image, 1, run))
        else:
            latents, clip = self._latents(image, run.request.num_frames, run), None
            if self.with_clip:
                clip = clip_features(image, run.part("image_processor"), run.part("image_encoder"), latents.device)
            state[IMAGE] = FirstFrame(channels=with_mask(latents, self.vae), clip=clip)
