"""The stages that encode the prompt and the first frame."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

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
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            latents = vae.encode(F.pad(clip.to(vae.dtype), (0, 0, 0, 0, 0, frames - 1))).latent_dist.mode().float()
        mean, std = (latents.new_tensor(x).view(-1, 1, 1, 1) for x in (self.vae.latents_mean, self.vae.latents_std))
        return (latents - mean) / std

    def run(self, state: State, run: Run) -> None:
        image = run.request.image
        if image is None:
            state[IMAGE] = FirstFrame()
        elif not self.as_channels:
            state[IMAGE] = FirstFrame(latent=self._latents(image, 1, run))
        else:
            latents = self._latents(image, run.request.num_frames, run)
            given = latents.new_zeros(1, self.vae.time_stride, *latents.shape[2:])
            given[:, :, 0] = 1
            clip = None
            if self.with_clip:
                pixels = run.part("image_processor")(images=image, return_tensors="pt").pixel_values
                clip = run.part("image_encoder")(pixels.to(latents.device), output_hidden_states=True).hidden_states[-2]
            state[IMAGE] = FirstFrame(channels=torch.cat([given, latents], 1), clip=clip)
