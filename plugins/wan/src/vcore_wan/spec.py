"""What a checkpoint is, by its configuration files, and what it can be asked for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

import pydantic
from PIL import Image
from pydantic import PositiveInt

from vcore.checkpoint import Checkpoint
from vcore.configs import Config
from vcore.errors import VcoreError
from vcore.few_steps import FewStepRequest
from vcore.flow import VAEOptions
from vcore.request import Media
from vcore_wan.causal.attention import CausalOptions

SAMPLERS = {
    "WanPipeline": "scheduler",
    "WanImageToVideoPipeline": "scheduler",
    "WanVideoToVideoPipeline": "scheduler",
    "WanVACEPipeline": "scheduler",
    "WanModularPipeline": "scheduler",
    "WanImage2VideoModularPipeline": "scheduler",
    "Wan22ModularPipeline": "scheduler",
    "Wan22Image2VideoModularPipeline": "scheduler",
    "WanDMDPipeline": "dmd",
    "WanCausalDMDPipeline": "causal",
}
EXPERTS = {"dit": "transformer", "dit_2": "transformer_2"}
# Between the two experts, by task. Source: `wan/configs/` of Wan-Video/Wan2.2.
_BOUNDARIES = {"t2v": 0.875, "i2v": 0.9, "vace": 0.875}


class WanOptions(VAEOptions):
    """`sampler` is what the checkpoint was trained for, which its files usually say.

    `decoder_precision` is lossy, and is for the convolutions of the decoder's residual blocks.
    """

    sampler: Literal["scheduler", "dmd", "causal"] | None = None
    decoder_precision: Literal["int8"] | None = None


class WanRequest(FewStepRequest):
    """The second expert takes over below the noise level `boundary_ratio`, or after `switch_step` steps."""

    guidance_scale_2: float | None = pydantic.Field(None, ge=0)
    boundary_ratio: float | None = pydantic.Field(None, ge=0, le=1)
    switch_step: int | None = pydantic.Field(None, ge=0)
    last_image: Annotated[Image.Image | None, Media("image")] = None

    @property
    def guided(self) -> bool:
        return super().guided or (self.guidance_scale_2 or 0) > 1

    def expert(self, step: int, sigma: float) -> int:
        return int(sigma < (self.boundary_ratio or 0) if self.switch_step is None else step >= self.switch_step)

    def cfg_scale(self, step: int, sigma: float) -> float:
        if self.guidance_scale_2 is None or self.expert(step, sigma) == 0:
            return super().cfg_scale(step, sigma)
        return self.guidance_scale_2 if self.guided else 1


class IndexConfig(Config):
    pipeline: str = pydantic.Field(alias="_class_name")
    boundary_ratio: float | None = pydantic.Field(None, ge=0, le=1)
    transformer: tuple[object, ...] | None = None
    transformer_2: tuple[object, ...] | None = None
    expand_timesteps: bool = False

    def folders(self, checkpoint: Checkpoint) -> list[str]:
        """Those of its DiTs. diffusers lists an expert that was left out as nulls, and the other then runs alone."""
        first = self.transformer is None or any(self.transformer)
        unlisted = self.transformer_2 is None or checkpoint.has("transformer_2/config.json")
        second = any(self.transformer_2 or ()) or (self.boundary_ratio is not None and unlisted)
        if not (folders := ["transformer"] * first + ["transformer_2"] * second):
            raise VcoreError(f"the index of {checkpoint.name} lists no transformer")
        return folders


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
    vace_layers: tuple[int, ...] = ()
    vace_in_channels: PositiveInt = 96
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


@dataclass(frozen=True)
class Spec:
    """`experts` holds the folder of each DiT's part. `causal` holds the backend's options, if it is that one."""

    options: WanOptions
    dit: DiTConfig
    vae: VAEConfig
    task: str
    experts: Mapping[str, str]
    boundary_ratio: float | None
    sampler: str
    causal: CausalOptions | None = None

    @classmethod
    def read(cls, checkpoint: Checkpoint, options: WanOptions) -> Self:
        index, vae = IndexConfig.read(checkpoint, checkpoint.index_file), VAEConfig.read(checkpoint, "vae/config.json")
        experts = dict(zip(EXPERTS, index.folders(checkpoint), strict=False))
        dit, *others = (DiTConfig.read(checkpoint, f"{folder}/config.json") for folder in experts.values())
        tasks = {vae.z_dim: "ti2v" if index.expand_timesteps else "t2v", 2 * vae.z_dim + vae.time_stride: "i2v"}
        if dit.in_channels not in tasks or dit.out_channels != vae.z_dim:
            raise VcoreError(
                f"{checkpoint.name}: a transformer with {dit.in_channels} channels in and {dit.out_channels} "
                f"out is neither text-to-video nor image-to-video for a VAE with {vae.z_dim}"
            )
        if any(other != dit for other in others):
            raise VcoreError(f"{checkpoint.name}: transformer and transformer_2 must have the same configuration")
        task, two = "vace" if dit.vace_layers else tasks[dit.in_channels], len(experts) == 2
        sampler = options.sampler or SAMPLERS[index.pipeline]
        if sampler == "causal" and task != "t2v":
            raise VcoreError(f"the causal sampler needs a text-to-video transformer, which {checkpoint.name} has not")
        boundary = _BOUNDARIES.get(task, 0) if index.boundary_ratio is None else index.boundary_ratio
        return cls(options, dit, vae, task, experts, boundary if two else None, sampler)

    @property
    def blocks(self) -> CausalOptions | None:
        """How a clip is cut up, if it is made block by block."""
        return self.causal if self.sampler == "causal" else None

    @property
    def image_parts(self) -> tuple[str, ...]:
        return ("vae_encoder", "image_processor", "image_encoder") if self.dit.image_dim else ("vae_encoder",)


def spec_of(model: Any) -> Spec:
    return model.spec
