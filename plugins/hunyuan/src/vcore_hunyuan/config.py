"""The parts of a checkpoint's configuration files that decide the architecture."""

from typing import Literal, Self

import pydantic
from pydantic import PositiveFloat, PositiveInt

from vcore.configs import Config


class DiTConfig(Config):
    """The defaults are those of diffusers' class, which an omitted field means, and of the published network."""

    in_channels: PositiveInt = 16
    out_channels: PositiveInt = 16
    num_attention_heads: PositiveInt = 24
    attention_head_dim: PositiveInt = 128
    num_layers: PositiveInt = 20
    num_single_layers: PositiveInt = 40
    num_refiner_layers: PositiveInt = 2
    mlp_ratio: float = pydantic.Field(default=4.0, ge=1)
    patch_size: PositiveInt = 2
    patch_size_t: Literal[1] = 1
    qk_norm: Literal["rms_norm"] = "rms_norm"
    guidance_embeds: bool = True
    text_embed_dim: PositiveInt = 4096
    pooled_projection_dim: PositiveInt = 768
    rope_theta: PositiveFloat = 256.0
    rope_axes_dim: tuple[PositiveInt, PositiveInt, PositiveInt] = (16, 56, 56)
    image_condition_type: str | None = None

    @pydantic.model_validator(mode="after")
    def _supported(self) -> Self:
        if self.image_condition_type or self.in_channels > self.out_channels:
            raise ValueError("this is an image-to-video model, and vcore runs HunyuanVideo from text alone")
        if not self.guidance_embeds:
            raise ValueError("guidance_embeds is false, and vcore runs only HunyuanVideo with embedded guidance")
        if sum(self.rope_axes_dim) != self.attention_head_dim or any(size % 2 for size in self.rope_axes_dim):
            raise ValueError(f"rope_axes_dim must be even and add up to attention_head_dim ({self.attention_head_dim})")
        return self

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def mlp_width(self) -> int:
        return int(self.width * self.mlp_ratio)


class VAEConfig(Config):
    latent_channels: PositiveInt = 16
    out_channels: Literal[3] = 3
    block_out_channels: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (128, 256, 512, 512)
    scaling_factor: PositiveFloat = 0.476986
    spatial_compression_ratio: Literal[8] = 8
    temporal_compression_ratio: Literal[4] = 4
