"""HunyuanVideo's data and its forward pass, for trainers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pydantic
import torch
from torch import Tensor

from vcore.attention import Attention
from vcore.errors import Problem
from vcore.few_steps import few_step_settings
from vcore.options import Options
from vcore.trainable import Encoders, Row, Shapes, Trainable, expect_shapes
from vcore_hunyuan.conditioning import TEXT_PARTS, embedded_guidance, encode_prompt
from vcore_hunyuan.spec import MOST_GUIDANCE, Spec, spec_of
from vcore_hunyuan.vae.encoder import encode_pixels

TEXT, POOLED = "text_embedding", "pooled_embedding"


class Conditioning(Options):
    """The embedded guidance that the DiT is given. At 1 it predicts the data as they are, which fine-tuning needs."""

    guidance: float = pydantic.Field(1.0, ge=0, le=MOST_GUIDANCE)


class HunyuanTrainable(Trainable):
    options_type = Conditioning
    options: Conditioning
    text_parts = TEXT_PARTS

    @property
    def spec(self) -> Spec:
        return spec_of(self.model)

    def encode_text(self, text: str, encoders: Encoders) -> Row:
        prompt = encode_prompt(text, "prompt", encoders.parts.__getitem__, encoders.runtime.device)
        return {TEXT: prompt.text[0], POOLED: prompt.pooled[0]}

    def encode_video(self, pixels: Tensor, encoders: Encoders) -> Tensor:
        return encode_pixels(encoders.parts["vae_encoder"], pixels, encoders.runtime)

    def normalise(self, latents: Tensor) -> Tensor:
        return latents * self.spec.vae.scaling_factor

    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        dit = self.spec.dit
        yield from expect_shapes(shapes, {TEXT: (None, dit.text_embed_dim)})
        if POOLED in shapes or shapes.get(TEXT, (0,))[0] < 2:
            yield from expect_shapes(shapes, {POOLED: (dit.pooled_projection_dim,)})

    def velocity(
        self, dit: Any, latents: Tensor, timesteps: Tensor, rows: Sequence[Row], attention: Callable[[int], Attention]
    ) -> Tensor:
        """A call for each sample, since each has its own number of text tokens."""
        guidance = latents.new_full((1,), embedded_guidance(self.options.guidance, dit.patch.weight.dtype))
        velocities = []
        for x, timestep, row in zip(latents.split(1), timesteps.split(1), rows, strict=True):
            text, pooled = row[TEXT], row.get(POOLED)
            if pooled is None:  # FastVideo keeps it, padded, in the first row.
                text, pooled = text[1:], text[0, : self.spec.dit.pooled_projection_dim]
            velocities.append(dit(x, timestep, text[None], pooled[None].float(), guidance, attention(len(text))))
        return torch.cat(velocities)

    def exported_settings(self, timesteps: Sequence[float] | None) -> Mapping[str, Any]:
        guidance = {"guidance_scale": self.options.guidance, "true_cfg_scale": 1}
        return {**few_step_settings(timesteps), **guidance} if timesteps else {}
