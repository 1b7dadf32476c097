"""What a checkpoint is, by its configuration files, and what it can be asked for."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from PIL import Image
from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from vcore.checkpoint import Checkpoint
from vcore.configs import Config
from vcore.errors import VcoreError
from vcore.flow import VAEOptions
from vcore.request import Media, Request, listed

AUDIO = "audio"
# The audio VAE's stride, in time and in mel bins.
AUDIO_STRIDE = 4
UPSCALE = 2
_DISTILLED_HUB_IDS = ("diffusers/ltx-2.3-distilled-diffusers", "lightricks/ltx-2.5-diffusers")

_AtLeastOne = Annotated[float, Field(ge=1)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Blocks = Annotated[tuple[NonNegativeInt, ...], Field(min_length=1), BeforeValidator(listed)]


class LTX2Options(VAEOptions):
    """`variant` says which DiT it is, and picks LTX-2.5's. `refiner_lora` lets a full one take the second stage."""

    variant: Literal["full", "distilled"] | None = None
    refiner_lora: Path | None = None
    vae_tiling: bool = False


class LTX2Request(Request):
    """With `refine`, the video is sampled at half the height and width, upsampled and denoised again.

    The scales are diffusers'. One that is left out is off, or for the sound the same as the video's.
    """

    last_image: Annotated[Image.Image | None, Media("image")] = None
    image_crf: int = Field(33, ge=0, le=51)
    refine: bool = False
    max_sequence_length: int = Field(1024, gt=0, le=4096)
    stg_scale: NonNegativeFloat | None = None
    modality_scale: _AtLeastOne | None = None
    guidance_rescale: _Share | None = None
    audio_guidance_scale: _AtLeastOne | None = None
    audio_stg_scale: NonNegativeFloat | None = None
    audio_modality_scale: _AtLeastOne | None = None
    audio_guidance_rescale: _Share | None = None
    spatio_temporal_guidance_blocks: _Blocks | None = None

    @property
    def guided(self) -> bool:
        return super().guided or (self.audio_guidance_scale or 1) > 1

    def first_stage(self) -> Self:
        if not self.refine:
            return self
        return self.model_copy(update={"height": self.height // UPSCALE, "width": self.width // UPSCALE})


@dataclass(frozen=True)
class StreamConfig:
    """The video's or the sound's half of the DiT."""

    channels: int
    heads: int
    head_dim: int
    gated: bool
    ffn_bias: bool

    @property
    def width(self) -> int:
        return self.heads * self.head_dim


class DiTConfig(Config):
    """The defaults are those of diffusers' class, which an omitted field means."""

    in_channels: PositiveInt = 128
    num_attention_heads: PositiveInt = 32
    attention_head_dim: PositiveInt = 128
    cross_attention_dim: PositiveInt = 4096
    gated_attn: bool = False
    cross_attn_mod: bool = False
    ff_bias: bool = True
    audio_in_channels: PositiveInt = 128
    audio_num_attention_heads: PositiveInt = 32
    audio_attention_head_dim: PositiveInt = 64
    audio_cross_attention_dim: PositiveInt = 2048
    audio_gated_attn: bool = False
    audio_cross_attn_mod: bool = False
    audio_ff_bias: bool = True
    num_layers: PositiveInt = 48
    caption_channels: PositiveInt = 3840
    use_prompt_embeddings: bool = True
    use_prompt_adaln_single: bool = True
    perturbed_attn: bool = False
    norm_eps: PositiveFloat = 1e-6
    timestep_scale_multiplier: PositiveFloat = 1000
    cross_attn_timestep_scale_multiplier: PositiveFloat = 1000
    rope_theta: PositiveFloat = 10000.0
    pos_embed_max_pos: PositiveInt = 20
    audio_pos_embed_max_pos: PositiveInt = 20
    base_height: PositiveInt = 2048
    base_width: PositiveInt = 2048
    audio_sampling_rate: PositiveInt = 16000
    audio_hop_length: PositiveInt = 160
    # No published network has other values.
    rope_type: Literal["split"]
    rope_double_precision: Literal[True] = True
    vae_scale_factors: tuple[Literal[8], Literal[32], Literal[32]] = (8, 32, 32)
    audio_scale_factor: Literal[4] = 4
    causal_offset: Literal[1] = 1
    patch_size: Literal[1] = 1
    patch_size_t: Literal[1] = 1
    audio_patch_size: Literal[1] = 1
    audio_patch_size_t: Literal[1] = 1
    activation_fn: Literal["gelu-approximate"] = "gelu-approximate"
    qk_norm: Literal["rms_norm_across_heads"] = "rms_norm_across_heads"
    norm_elementwise_affine: Literal[False] = False
    attention_bias: Literal[True] = True
    attention_out_bias: Literal[True] = True

    @pydantic.model_validator(mode="after")
    def _supported(self) -> Self:
        if (self.cross_attention_dim, self.audio_cross_attention_dim) != (self.video.width, self.audio.width):
            raise ValueError("each stream's cross_attention_dim must be its width")
        if (self.gated_attn, self.cross_attn_mod) != (self.audio_gated_attn, self.audio_cross_attn_mod):
            raise ValueError("gated_attn and cross_attn_mod must be the same for the video and the audio")
        if self.video.heads != self.audio.heads or self.video.head_dim % 2 or self.audio.head_dim % 2:
            raise ValueError("the video and the audio must have as many heads, each of an even size")
        return self

    @property
    def video(self) -> StreamConfig:
        heads = self.num_attention_heads, self.attention_head_dim
        return StreamConfig(self.in_channels, *heads, self.gated_attn, self.ff_bias)

    @property
    def audio(self) -> StreamConfig:
        heads = self.audio_num_attention_heads, self.audio_attention_head_dim
        return StreamConfig(self.audio_in_channels, *heads, self.audio_gated_attn, self.audio_ff_bias)


class VAEConfig(Config):
    latent_channels: PositiveInt = 128
    decoder_block_out_channels: tuple[PositiveInt, ...] = Field((256, 512, 1024), min_length=1)
    decoder_inject_noise: Literal[False] | tuple[Literal[False], ...] = False
    timestep_conditioning: Literal[False] = False
    scaling_factor: float = Field(1.0, ge=1, le=1)
    spatial_compression_ratio: Literal[32] | None = None
    temporal_compression_ratio: Literal[8] | None = None


class AudioVAEConfig(Config):
    latent_channels: PositiveInt = 8
    mel_bins: PositiveInt = 64
    sample_rate: PositiveInt = 16000
    mel_hop_length: PositiveInt = 160


class ConnectorsConfig(Config):
    """Registers take the place of padding, so the DiT needs no mask."""

    caption_channels: PositiveInt = 3840
    text_proj_in_factor: PositiveInt = 49
    video_connector_num_learnable_registers: PositiveInt = 128
    audio_connector_num_learnable_registers: PositiveInt = 128

    @property
    def registers(self) -> int:
        return math.lcm(self.video_connector_num_learnable_registers, self.audio_connector_num_learnable_registers)


class SchedulerConfig(Config):
    use_dynamic_shifting: bool = False
    base_image_seq_len: PositiveInt = 1024
    max_image_seq_len: PositiveInt = 4096
    base_shift: float = 0.95
    max_shift: float = 2.05
    shift_terminal: float | None = Field(None, ge=0, lt=1)

    def shift(self, tokens: int) -> float:
        """Its logarithm grows in line with the video's tokens."""
        along = (tokens - self.base_image_seq_len) / max(self.max_image_seq_len - self.base_image_seq_len, 1)
        return math.exp(self.base_shift + along * (self.max_shift - self.base_shift))

    @property
    def last_sigma(self) -> float | None:
        """A distilled checkpoint's file has none, and the full model beside it takes the published one."""
        return self.shift_terminal if self.use_dynamic_shifting else 0.1


@dataclass(frozen=True)
class Spec:
    """`dit_folder` holds the DiT. `refiner_folder` holds another for the second stage, if that needs its own."""

    dit: DiTConfig
    vae: VAEConfig
    audio_vae: AudioVAEConfig
    connectors: ConnectorsConfig
    scheduler: SchedulerConfig
    distilled: bool
    dit_folder: str
    refiner_folder: str | None
    upsamples: bool
    gemma_4: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint, options: LTX2Options) -> Self:
        scheduler = SchedulerConfig.read(checkpoint, "scheduler/scheduler_config.json")
        # A distilled model's sigmas are used as they are, so its scheduler does not shift them.
        published = not scheduler.use_dynamic_shifting or (checkpoint.hub_id or "").lower() in _DISTILLED_HUB_IDS
        distilled = options.variant == "distilled" if options.variant else published
        both = checkpoint.has("transformer_full/config.json") and "transformer" not in checkpoint.single_files
        folder = "transformer_full" if both and not distilled else "transformer"
        if published and not distilled and not both and "transformer" not in checkpoint.single_files:
            raise VcoreError(f"the transformer of {checkpoint.name} is distilled, and it has no transformer_full")
        if options.refiner_lora and (distilled or "transformer_2" in checkpoint.single_files):
            raise VcoreError("refiner_lora is for the full model, and here the second stage has distilled weights")
        refiner = None
        if "transformer_2" in checkpoint.single_files:
            refiner = "transformer_2"
        elif options.refiner_lora:
            refiner = folder
        elif folder == "transformer_full":
            refiner = "transformer"
        spec = cls(
            DiTConfig.read(checkpoint, f"{folder}/config.json"),
            VAEConfig.read(checkpoint, "vae/config.json"),
            AudioVAEConfig.read(checkpoint, "audio_vae/config.json"),
            ConnectorsConfig.read(checkpoint, "connectors/config.json"),
            scheduler,
            distilled,
            folder,
            refiner,
            checkpoint.has("latent_upsampler/config.json"),
            str(checkpoint.config("text_encoder/config.json").get("model_type")).startswith("gemma4"),
        )
        spec._check(checkpoint, options)
        return spec

    def _check(self, checkpoint: Checkpoint, options: LTX2Options) -> None:
        made = self.vae.latent_channels, self.audio_vae.latent_channels * self.audio_vae.mel_bins // AUDIO_STRIDE
        if (taken := (self.dit.in_channels, self.dit.audio_in_channels)) != made:
            raise VcoreError(f"{checkpoint.name}: the transformer takes {taken} channels, and the VAEs have {made}")
        if not self.upsamples and (options.refiner_lora or self.refiner_folder == "transformer_2"):
            raise VcoreError(f"a second stage needs the folder latent_upsampler, which {checkpoint.name} lacks")

    @property
    def refines(self) -> bool:
        return self.upsamples and (self.distilled or self.refiner_folder is not None)

    def video_shape(self, request: Request) -> tuple[int, int, int, int, int]:
        time, side, _ = self.dit.vae_scale_factors
        frames = (request.num_frames - 1) // time + 1
        return 1, self.vae.latent_channels, frames, request.height // side, request.width // side

    def audio_shape(self, request: Request) -> tuple[int, int, int, int]:
        vae = self.audio_vae
        length = round(request.num_frames / request.fps * (vae.sample_rate / vae.mel_hop_length / AUDIO_STRIDE))
        return 1, vae.latent_channels, max(length, 1), vae.mel_bins // AUDIO_STRIDE

    def grid(self, request: LTX2Request) -> tuple[int, int, int]:
        """A last image is one more frame of tokens, which follows the video's."""
        *_, frames, height, width = self.video_shape(request)
        return frames + (request.last_image is not None), height, width


def spec_of(model: Any) -> Spec:
    return model.spec
