"""What a checkpoint is, by its configuration files, and what it can be asked for."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import pydantic
from pydantic import PositiveFloat, PositiveInt

from vcore.checkpoint import Checkpoint
from vcore.configs import Config
from vcore.errors import VcoreError
from vcore.few_steps import FewStepRequest
from vcore.flow import FlowOptions
from vcore.request import Scale

# A thousand times the embedded guidance must fit in float16.
MOST_GUIDANCE = 65


class HunyuanOptions(FlowOptions):
    """By default the VAE decodes in overlapping tiles."""

    vae_tiling: bool = True


class HunyuanRequest(FewStepRequest):
    """`guidance_scale` is an input of the network. `true_cfg_scale` is classifier-free guidance, at twice the work.

    `max_sequence_length` is the most tokens of a prompt that the DiT reads.
    """

    cfg_setting: ClassVar[str] = "true_cfg_scale"

    guidance_scale: Scale = 6.0
    true_cfg_scale: Scale = 1.0
    max_sequence_length: int = pydantic.Field(256, gt=0, le=4096)

    @pydantic.field_validator("guidance_scale")
    @classmethod
    def _fits(cls, scale: Any) -> Any:
        if (max(scale) if isinstance(scale, tuple) else scale) > MOST_GUIDANCE:
            raise ValueError(f"it must be at most {MOST_GUIDANCE}")
        return scale


class ImageRequest(HunyuanRequest):
    """The DiT reads every `image_embed_interleave`-th token of the image. Fewer leave more to the prompt."""

    image_embed_interleave: int = pydantic.Field(ge=1, le=5)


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
    image_condition_type: Literal["token_replace", "latent_concat"] | None = None

    @pydantic.model_validator(mode="after")
    def _supported(self) -> Self:
        if not self.guidance_embeds and not self.image_condition_type:
            raise ValueError("guidance_embeds is false, and from text vcore runs only HunyuanVideo that has them")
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


@dataclass(frozen=True)
class Spec:
    options: HunyuanOptions
    dit: DiTConfig
    vae: VAEConfig

    @classmethod
    def read(cls, checkpoint: Checkpoint, options: HunyuanOptions) -> Self:
        dit, vae = DiTConfig.read(checkpoint, "transformer/config.json"), VAEConfig.read(checkpoint, "vae/config.json")
        inputs = 2 * vae.latent_channels + 1 if dit.image_condition_type == "latent_concat" else vae.latent_channels
        if (dit.in_channels, dit.out_channels) != (inputs, vae.latent_channels):
            raise VcoreError(
                f"{checkpoint.name}: a transformer with {dit.in_channels} channels in and {dit.out_channels} "
                f"out does not fit a VAE with {vae.latent_channels}"
            )
        return cls(options, dit, vae)


def spec_of(model: Any) -> Spec:
    return model.spec
