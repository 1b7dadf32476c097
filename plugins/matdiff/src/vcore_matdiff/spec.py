"""What a checkpoint is, by its configuration files, and what it can be asked for."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from vcore.checkpoint import Checkpoint
from vcore.configs import Config
from vcore.errors import VcoreError
from vcore.options import Options
from vcore.request import Media, Request
from vcore_matdiff.geometry.mesh import Mesh, read_mesh

PIPELINE, MATVAE = "MatDiffPipeline", "matvae"
MAX_VIEWS, MAX_SIDE = 24, 2048
HEAD_DIM = 32


class MatDiffRequest(Request):
    """`num_frames` counts the views, which are squares of `height` and `width`."""

    mesh: Annotated[Mesh | None, Media("mesh", read=read_mesh)] = None
    texture_size: int = Field(1024, ge=16, le=4096)


class Additions(Options):
    """What MatDiff adds to Stable Diffusion 3. A `rank` of 0 means no correspondence attention.

    A token attends to its match in each view and to the tokens within `dilation` of that, `max_matches` at most.
    """

    version: Literal[1] = 1
    dual_branch: bool = False
    rank: int = Field(default=128, ge=0, le=4096, multiple_of=HEAD_DIM)
    dilation: int = Field(default=1, ge=0, le=3)
    max_matches: int = Field(default=32, gt=0, le=1024)
    max_sequence_length: int = Field(default=256, gt=0, le=512)

    @property
    def branches(self) -> int:
        return 2 if self.dual_branch else 1


class DiTConfig(Config):
    """The arguments of diffusers' `SD3Transformer2DModel`, and `matdiff`."""

    sample_size: PositiveInt = 128
    patch_size: PositiveInt = 2
    in_channels: PositiveInt = 16
    out_channels: PositiveInt = 16
    num_layers: PositiveInt = 18
    attention_head_dim: PositiveInt = 64
    num_attention_heads: PositiveInt = 18
    joint_attention_dim: PositiveInt = 4096
    caption_projection_dim: PositiveInt = 1152
    pooled_projection_dim: PositiveInt = 2048
    pos_embed_max_size: PositiveInt = 96
    dual_attention_layers: tuple[NonNegativeInt, ...] = ()
    qk_norm: Literal["rms_norm"] | None = None
    matdiff: Additions = Additions()

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


class VAEConfig(Config):
    latent_channels: PositiveInt
    block_out_channels: tuple[PositiveInt, ...] = Field(min_length=1)
    layers_per_block: PositiveInt = 1
    norm_num_groups: PositiveInt = 32
    mid_block_add_attention: bool = True
    scaling_factor: PositiveFloat
    shift_factor: float
    act_fn: Literal["silu"] = "silu"
    use_quant_conv: Literal[False]
    use_post_quant_conv: Literal[False]

    @property
    def stride(self) -> int:
        return 2 ** (len(self.block_out_channels) - 1)


class CLIPConfig(Config):
    max_position_embeddings: PositiveInt = 77


@dataclass(frozen=True)
class Spec:
    dit: DiTConfig
    vae: VAEConfig
    clip_tokens: int
    has_t5: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        dit, vae = DiTConfig.read(checkpoint, "transformer/config.json"), VAEConfig.read(checkpoint, "vae/config.json")
        if {dit.in_channels, dit.out_channels} != {vae.latent_channels}:
            found = f"takes {dit.in_channels} channels and gives {dit.out_channels}"
            raise VcoreError(f"{checkpoint.name}: the transformer {found}, but the VAE has {vae.latent_channels}")
        clip = CLIPConfig.read(checkpoint, "text_encoder/config.json")
        return cls(
            dit, vae, clip.max_position_embeddings, checkpoint.index.get("text_encoder_3") not in (None, [None] * 2)
        )

    @property
    def token_side(self) -> int:
        """In pixels."""
        return self.vae.stride * self.dit.patch_size

    @property
    def max_side(self) -> int:
        return min(self.dit.pos_embed_max_size * self.token_side, MAX_SIDE)

    @property
    def text_tokens(self) -> int:
        return self.clip_tokens + self.dit.matdiff.max_sequence_length


def spec_of(model: Any) -> Spec:
    return model.spec
