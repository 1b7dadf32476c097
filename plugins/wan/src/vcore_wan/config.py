"""The parts of a checkpoint's configuration files that decide the architecture."""

from typing import Literal, Self

import pydantic
from pydantic import PositiveInt

from vcore.configs import Config


class IndexConfig(Config):
    pipeline: str = pydantic.Field(alias="_class_name")
    boundary_ratio: float | None = pydantic.Field(None, ge=0, le=1)
    transformer_2: tuple[object, ...] | None = None
    expand_timesteps: bool = False


class DiTConfig(Config):
    """The defaults are those of diffusers' class, which an omitted field means."""

    patch_size: tuple[Literal[1], PositiveInt, PositiveInt] = (1, 2, 2)
    num_attention_heads: PositiveInt = 40
    attention_head_dim: PositiveInt = pydantic.Field(128, multiple_of=2)
    in_channels: PositiveInt = 16
    out_channels: PositiveInt = 16
    text_dim: PositiveInt = 4096
    freq_dim: PositiveInt = pydantic.Field(256, multiple_of=2)
    ffn_dim: PositiveInt = 13824
    num_layers: PositiveInt = 40
    cross_attn_norm: Literal[True] = True
    qk_norm: Literal["rms_norm_across_heads"] = "rms_norm_across_heads"
    eps: float = 1e-6
    image_dim: PositiveInt | None = None
    pos_embed_seq_len: PositiveInt | None = None
    num_frames_per_block: PositiveInt = 3
    local_attn_size: int = -1
    sink_size: int = pydantic.Field(0, ge=0)
    rope_cache_policy: Literal["absolute"] = "absolute"

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


class VAEConfig(Config):
    base_dim: PositiveInt = 96
    decoder_base_dim: PositiveInt | None = None
    z_dim: PositiveInt = 16
    dim_mult: tuple[PositiveInt, ...] = (1, 2, 4, 4)
    num_res_blocks: PositiveInt = 2
    temperal_downsample: tuple[bool, ...] = (False, True, True)
    latents_mean: tuple[float, ...]
    latents_std: tuple[float, ...]
    is_residual: bool = False
    out_channels: PositiveInt = 3
    patch_size: PositiveInt | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if not len(self.latents_mean) == len(self.latents_std) == self.z_dim:
            raise ValueError(f"latents_mean and latents_std must have z_dim ({self.z_dim}) values each")
        if len(self.temperal_downsample) != len(self.dim_mult) - 1:
            raise ValueError("temperal_downsample must be one shorter than dim_mult")
        if self.out_channels != 3 * (self.patch_size or 1) ** 2:
            raise ValueError("out_channels must make RGB pixels")
        return self

    @property
    def time_stride(self) -> int:
        return 2 ** sum(self.temperal_downsample)

    @property
    def space_stride(self) -> int:
        return 2 ** len(self.temperal_downsample) * (self.patch_size or 1)
