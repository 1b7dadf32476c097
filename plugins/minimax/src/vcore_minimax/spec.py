"""What a checkpoint is, by its configuration files, and what it can be asked for."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic
import torch
from PIL import Image
from pydantic import PositiveFloat, PositiveInt

from vcore.checkpoint import Checkpoint
from vcore.configs import Config
from vcore.errors import VcoreError
from vcore.few_steps import Timesteps
from vcore.flow import VAEOptions
from vcore.request import Media, Request
from vcore_minimax import original
from vcore_minimax.names import STATISTICS
from vcore_minimax.references import References

AUDIO = "audio"
"""The second stream. Its latents are [1, 2 sides, length, channels]."""
FPS, AUDIO_LATENTS_PER_SECOND = 24, 40
# The VAE packs each 17 frames into 5 latent frames, and the last 5 into 2.
CLIP_FRAMES, CLIP_LATENTS, LAST_FRAMES, LAST_LATENTS = 17, 5, 5, 2
PATCH = 2
CONTRACT = "fastvideo_inference.json"
CURVE = "adaln_t_table"


class MiniMaxOptions(VAEOptions):
    """`task` chooses the DiT: "fl2va" takes text and key frames, and "ref2va" takes references.

    `decoder_precision` is lossy, and names a quantiser for the video decoder's blocks.
    """

    task: Literal["fl2va", "ref2va"] | None = None
    decoder_precision: Literal["int8", "fp8"] | None = None


class MiniMaxRequest(Request):
    """`references` are pictures, clips and sounds, which the prompt may call <Picture 1>, <Video 1> and <Audio 1>."""

    audio_flow_shift: PositiveFloat = 3
    last_image: Annotated[Image.Image | None, Media("image")] = None
    references: References = None


class DiTConfig(Config):
    """The defaults are those of diffusers' class, which an omitted field means, and of the published network."""

    num_attention_heads: PositiveInt = 56
    attention_head_dim: PositiveInt = 128
    hidden_size: PositiveInt = 5376
    num_layers: PositiveInt = 50
    num_refiner_layers: PositiveInt = 2
    ffn_dim: PositiveInt = 14336
    in_channels: PositiveInt = 24
    audio_in_channels: PositiveInt = 32
    patch_size: tuple[Literal[1], Literal[2], Literal[2]] = (1, 2, 2)
    text_dim: PositiveInt = 5120
    freq_dim: PositiveInt = 256
    time_embed_hidden_dim: PositiveInt = 5376
    time_embed_dim: PositiveInt = 2688
    rope_freq_dim: PositiveInt = 16
    rope_theta: PositiveFloat = 10000.0
    norm_eps: PositiveFloat = 1e-5
    qk_norm_eps: PositiveFloat = 1e-5
    final_norm_eps: PositiveFloat = 1e-5

    @pydantic.model_validator(mode="after")
    def _rope_fits(self) -> Self:
        if 6 * self.rope_freq_dim > self.attention_head_dim or self.attention_head_dim % 2:
            raise ValueError("attention_head_dim must be even, and at least 6 times rope_freq_dim")
        return self


class Normalised(Config):
    latent_channels: PositiveInt
    latents_mean: tuple[float, ...]
    latents_std: tuple[PositiveFloat, ...]

    @pydantic.model_validator(mode="after")
    def _one_each(self) -> Self:
        if not len(self.latents_mean) == len(self.latents_std) == self.latent_channels:
            raise ValueError(f"latents_mean and latents_std must have {self.latent_channels} numbers each")
        return self


class VAEConfig(Normalised):
    latent_channels: PositiveInt = 24
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    block_out_channels: tuple[PositiveInt, ...] = (128, 256, 256, 512, 512, 1024)
    layers_per_block: PositiveInt = 2
    spatial_downsample_factors: tuple[Literal[1, 2], ...] = (2, 2, 2, 2, 1, 1)
    temporal_downsample_factors: tuple[Literal[1, 2], ...] = (1, 2, 2, 1, 1, 1)
    norm_num_groups: PositiveInt = 32
    norm_eps: PositiveFloat = 1e-6
    spatial_padding_mode: str = "reflect"
    decoder_num_layers: PositiveInt = 36
    decoder_num_attention_heads: PositiveInt = 32
    decoder_attention_head_dim: PositiveInt = 64
    decoder_num_register_tokens: PositiveInt = 4
    decoder_ffn_mult: PositiveInt = 4
    decoder_rope_theta: PositiveFloat = 100.0
    decoder_rope_dim_ratio: float = pydantic.Field(default=0.75, gt=0, le=1)
    decoder_norm_eps: PositiveFloat = 1e-5
    clip_length: Literal[17] = 17
    token_drop: Literal[3] = 3

    @pydantic.model_validator(mode="after")
    def _supported(self) -> Self:
        if math.prod(self.temporal_downsample_factors) != 4:
            raise ValueError("temporal_downsample_factors must multiply to 4")
        if int(self.decoder_attention_head_dim * self.decoder_rope_dim_ratio) % 6:
            raise ValueError("decoder_rope_dim_ratio must leave a multiple of 6 channels")
        return self

    @property
    def stride(self) -> int:
        return math.prod(self.spatial_downsample_factors)


class AudioConfig(Normalised):
    """The other fields go to diffusers' class as they are."""

    model_config = pydantic.ConfigDict(extra="allow")

    latent_channels: PositiveInt = 32
    sampling_rate: PositiveInt = 32000


class SchedulerConfig(Config):
    shift: PositiveFloat = 12
    stochastic_sampling: Literal[False] = False


class Contract(Config):
    """What FastVideo says that a student was trained for."""

    schema_version: Literal["fasth3-inference-contract-v1"]
    dmd_denoising_steps: Timesteps
    attention_backend: str | None = None
    vsa_tile_size: int | None = None
    vsa_sparsity: float | None = pydantic.Field(default=None, ge=0, le=1)
    video_scheduler_shift: PositiveFloat | None = None
    audio_scheduler_shift: PositiveFloat | None = None

    @pydantic.model_validator(mode="after")
    def _known_tiles(self) -> Self:
        if self.sparse and (self.vsa_tile_size != 64 or self.vsa_sparsity is None):
            raise ValueError("VSA needs a vsa_sparsity, and a vsa_tile_size of 64")
        return self

    @property
    def sparse(self) -> bool:
        return self.attention_backend == "VIDEO_SPARSE_ATTN_H3"


def _contract(checkpoint: Checkpoint) -> Contract | None:
    if not checkpoint.has(CONTRACT):
        checkpoint.fetch([CONTRACT])
    if not checkpoint.has(CONTRACT):
        return None
    if "pdd_steps" in checkpoint.config(CONTRACT):
        raise VcoreError(f"{checkpoint.name} was distilled for parallel decoding (pdd_steps), which vcore cannot run")
    return Contract.read(checkpoint, CONTRACT)


def _task(checkpoint: Checkpoint, wanted: str | None) -> tuple[str, str]:
    """The task, and the folder of its DiT's configuration."""
    if original.is_original(checkpoint):
        if wanted not in (None, own := original.Release.of(checkpoint).partition):
            raise VcoreError(f"{checkpoint.name} holds the DiT for {own}, and not that for {wanted}")
        return own, "transformer"
    only_references = checkpoint.has("transformer_ref/config.json") and not checkpoint.has("transformer/config.json")
    task = wanted or ("ref2va" if only_references else "fl2va")
    return task, "transformer_ref" if task == "ref2va" else "transformer"


def _check_statistics(checkpoint: Checkpoint, part: str, config: Normalised) -> None:
    """Those in a VAE's single file must be the checkpoint's, which the DiT was trained on, but for rounding."""
    stored = checkpoint.tensors(part) if part in checkpoint.single_files else {}
    for name in (name for name in STATISTICS if name in stored):
        found = original.read_matrix(stored[name], torch.device("cpu")).flatten().float()
        expected = found.new_tensor(getattr(config, name))
        if found.shape != expected.shape or not torch.allclose(found, expected, rtol=0.01, atol=1e-4):
            raise VcoreError(
                f"{stored[name].path} is not the {part} of {checkpoint.hub_id or checkpoint.name}: its {name} differs. "
                "The video's VAE goes after --vae, and the sound's after --audio-vae"
            )


@dataclass(frozen=True)
class Spec:
    """`curve` is the shape of the table that takes the time embedder's place in ComfyUI's pruned files."""

    task: str
    dit_folder: str
    dit: DiTConfig
    vae: VAEConfig
    audio: AudioConfig
    shifts: tuple[float, float]
    contract: Contract | None
    is_original: bool
    curve: tuple[int, ...] | None

    @classmethod
    def read(cls, checkpoint: Checkpoint, options: MiniMaxOptions) -> Self:
        (task, folder), is_original = _task(checkpoint, options.task), original.is_original(checkpoint)
        if is_original:
            dit = DiTConfig.parse(original.dit_config(checkpoint), str(checkpoint.folder / folder))
            vae = VAEConfig.parse(original.vae_config(checkpoint), str(checkpoint.folder / "video_vae"))
            audio = AudioConfig.parse(original.audio_config(checkpoint), str(checkpoint.folder / "audio_vae"))
            scales = original.Release.of(checkpoint).sigma_shift_scales
            shifts = scales.video, scales.audio
        else:
            dit = DiTConfig.read(checkpoint, f"{folder}/config.json")
            vae = VAEConfig.read(checkpoint, "vae/config.json")
            audio = AudioConfig.read(checkpoint, "audio_vae/config.json")
            files = "scheduler/scheduler_config.json", "audio_scheduler/scheduler_config.json"
            shifts = SchedulerConfig.read(checkpoint, files[0]).shift, SchedulerConfig.read(checkpoint, files[1]).shift
        if (dit.in_channels, dit.audio_in_channels) != (vae.latent_channels, audio.latent_channels):
            raise VcoreError(
                f"{checkpoint.name}: a transformer with {dit.in_channels} video and {dit.audio_in_channels} audio "
                f"channels does not fit VAEs with {vae.latent_channels} and {audio.latent_channels}"
            )
        _check_statistics(checkpoint, "vae", vae)
        _check_statistics(checkpoint, "audio_vae", audio)
        if contract := _contract(checkpoint):
            shifts = contract.video_scheduler_shift or shifts[0], contract.audio_scheduler_shift or shifts[1]
        curve = None
        if "transformer" in checkpoint.single_files:
            folder, table = "transformer", checkpoint.tensors("transformer").get(CURVE)
            if table and (len(curve := table.shape) != 2 or curve[0] < 2):
                raise VcoreError(f"{table.path}: {CURVE} must be [2 or more times, features], not {list(table.shape)}")
        return cls(task, folder, dit, vae, audio, shifts, contract, is_original, curve)

    @property
    def side(self) -> int:
        """The pixels along a token."""
        return self.vae.stride * PATCH


def spec_of(model: Any) -> Spec:
    return model.spec


def latent_frames(frames: int) -> int:
    return (frames - LAST_FRAMES) // CLIP_FRAMES * CLIP_LATENTS + LAST_LATENTS


def audio_length(frames: int) -> int:
    return round(frames / FPS * AUDIO_LATENTS_PER_SECOND)
