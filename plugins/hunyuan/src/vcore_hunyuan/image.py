"""Image-to-video, in both published variants.

One puts the image's latents in the first frame's place ("token_replace"), and the other beside the noise as further
channels ("latent_concat").
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vcore.latents import Latents
from vcore.request import Request
from vcore.sampling import to_pixels
from vcore.stage import FRAMES, NOISE, Field, Format, Frames, Run, Stage, State
from vcore_hunyuan import llava
from vcore_hunyuan.conditioning import TEXT_PARTS, Prompt
from vcore_hunyuan.denoiser import HunyuanDenoiser
from vcore_hunyuan.encoders import pool_text
from vcore_hunyuan.spec import ImageRequest, spec_of
from vcore_hunyuan.vae.encoder import encode_video

IMAGE: Field[Tensor] = Field("image")
"""One latent frame."""
SEEING_PARTS = ("image_processor", "image_encoder", "image_projector")
# The publisher leaves these out of a latent_concat model's video.
DROPPED_FRAMES = 4
_NOISE_SHARE = 0.999
_NEGATIVE_INTERLEAVE = 2


def encode_prompts(texts: Mapping[str, str], run: Run) -> list[Prompt]:
    """As in diffusers, the negative prompt goes with a black image, of which every second token is read."""
    request, device = cast(ImageRequest, run.request), run.runtime.device
    tokenizer, llama, clip_tokenizer, clip = map(run.part, TEXT_PARTS)
    processor, tower, projector = map(run.part, SEEING_PARTS)
    assert request.image
    black = Image.new("RGB", (request.width, request.height))
    shown, prompts = [(request.image, request.image_embed_interleave), (black, _NEGATIVE_INTERLEAVE)], []
    for (what, text), (image, interleave) in zip(texts.items(), shown, strict=False):
        seen = llava.see(image, processor, tower, projector, device)
        words = llava.encode_text(text, what, seen, tokenizer, llama, request.max_sequence_length, interleave)
        prompts.append(Prompt(words, pool_text(text, what, clip_tokenizer, clip, device)))
    return prompts


def image_tokens(request: Request) -> int:
    """The most that come before the text."""
    if not isinstance(request, ImageRequest):
        return 0
    least = min(request.image_embed_interleave, _NEGATIVE_INTERLEAVE if request.guided else llava.IMAGE_TOKENS)
    return len(range(0, llava.IMAGE_TOKENS, least))


class EncodeImage(Stage):
    """A trace of the image also goes into the noise of every frame, which steadies the video."""

    name, needs, provides, uses = "image", (NOISE,), (NOISE, IMAGE), ("vae_encoder",)

    def run(self, state: State, run: Run) -> None:
        image = run.request.image
        assert image
        resized = np.asarray(image.resize((run.request.width, run.request.height), Image.Resampling.LANCZOS))
        state[IMAGE] = encode_video(to_pixels(resized[None], run.runtime.device), run)
        state[NOISE] = state[IMAGE].lerp(state[NOISE], _NOISE_SHARE)


class ImageDenoiser(HunyuanDenoiser):
    @property
    def _replaces(self) -> bool:
        return spec_of(self.run.model).dit.image_condition_type == "token_replace"

    def inputs(self, latents: Tensor) -> Tensor:
        image = self.state[IMAGE]
        if self._replaces:
            return torch.cat([image, latents[:, :, 1:]], 2)
        given = torch.cat([image, torch.ones_like(image[:, :1])], 1)
        return torch.cat([latents, F.pad(given, (0, 0, 0, 0, 0, latents.shape[2] - 1))], 1)

    def conditioned(self, x: Latents) -> Latents:
        return x.map(self.inputs) if self._replaces else x


class DropFrames(Stage):
    name, needs, provides = "trim", (FRAMES,), (FRAMES,)
    takes_uint16 = True

    def output(self, format: Format, request: Request) -> Format:
        return replace(format, num_frames=format.num_frames - DROPPED_FRAMES)

    def run(self, state: State, run: Run) -> None:
        state[FRAMES] = self._frames(state[FRAMES])

    def _frames(self, chunks: Iterator[Frames]) -> Iterator[Frames]:
        done = 0
        for chunk in chunks:
            if (done := done + len(chunk)) > DROPPED_FRAMES:
                yield chunk[DROPPED_FRAMES - done :]
