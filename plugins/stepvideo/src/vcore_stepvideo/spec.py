"""What a checkpoint is, by its configuration files, and what it can be asked for. Defaults are as published."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import pydantic
from pydantic import PositiveFloat, PositiveInt

from vcore.checkpoint import Checkpoint
from vcore.configs import Config
from vcore.errors import Problem, VcoreError
from vcore.few_steps import FewStepRequest
from vcore.model import SizeRule
from vcore.request import Request

CLIP_FOLDER = "hunyuan_clip/clip_text_encoder"
SPACE_STRIDE = 16
# The VAE turns each chunk of frames into latents on its own.
CHUNK_FRAMES, CHUNK_LATENTS = 17, 3


class StepVideoRequest(FewStepRequest):
    """`positive_magic` is appended to the prompt, with nothing between them."""

    positive_magic: str = pydantic.Field("", max_length=100_000)
    flow_shift: float = pydantic.Field(gt=0)


class WholeChunks(SizeRule):
    """One frame, or a multiple of `frames`."""

    def check(self, request: Request) -> Iterator[Problem]:
        yield from (problem for problem in super().check(request) if problem.field != "num_frames")
        count = request.num_frames
        if count != 1 and count % self.frames:
            below = count - count % self.frames
            nearest = f"{below or 1} or {below + self.frames}"
            yield Problem("num_frames", f"1 or a multiple of {self.frames} (the nearest: {nearest})", str(count))


class DiTConfig(Config):
    num_layers: PositiveInt = 48
    num_attention_heads: PositiveInt = 48
    attention_head_dim: Literal[128] = 128  # RoPE's split between the axes is fixed.
    in_channels: PositiveInt = 64
    out_channels: PositiveInt = 64
    patch_size: Literal[1] = 1
    caption_channels: tuple[PositiveInt, PositiveInt] = (6144, 1024)
    norm_eps: PositiveFloat = 1e-6
    norm_elementwise_affine: Literal[False] = False
    use_additional_conditions: Literal[False] = False

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim


class SchedulerConfig(Config):
    reverse: bool = False
    solver: Literal["euler"] = "euler"


class VAEConfig(Config):
    """The last three fields are constants in StepFun's code, which only a smaller VAE needs to state."""

    version: Literal[2] = 2
    in_channels: Literal[3] = 3
    out_channels: Literal[3] = 3
    frame_len: Literal[17] = 17
    scaling_factor: float = pydantic.Field(default=1, ge=1, le=1)
    z_channels: PositiveInt = 64
    num_res_blocks: PositiveInt = 2
    encoder_stem_channels: PositiveInt = 32
    block_out_channels: tuple[PositiveInt, PositiveInt, PositiveInt, PositiveInt] = (128, 256, 512, 512)
    norm_num_groups: PositiveInt = 32

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if any(width % self.norm_num_groups for width in (self.encoder_stem_channels, *self.block_out_channels)):
            raise ValueError("norm_num_groups must divide encoder_stem_channels and all block_out_channels")
        if 8 * self.block_out_channels[-1] % self.patch_channels:
            raise ValueError("the last of block_out_channels must be a multiple of 4 times z_channels")
        return self

    @property
    def patch_channels(self) -> int:
        """The width of the layers next to the latents."""
        return 32 * self.z_channels


class LLMConfig(Config):
    num_layers: PositiveInt = 48
    hidden_size: PositiveInt = 6144
    num_attention_heads: PositiveInt = 48
    num_attention_groups: PositiveInt = 8
    ffn_hidden_size: PositiveInt = 16896
    padded_vocab_size: PositiveInt = 65536
    layernorm_epsilon: PositiveFloat = 1e-5

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden_size % self.num_attention_heads or self.num_attention_heads % self.num_attention_groups:
            raise ValueError("num_attention_groups must divide num_attention_heads, and that hidden_size")
        return self


class CLIPConfig(Config):
    """All that reaches transformers' BertConfig: other keys of a file could make it fetch and run attention kernels."""

    num_hidden_layers: PositiveInt = 24
    hidden_size: PositiveInt = 1024
    num_attention_heads: PositiveInt = 16
    intermediate_size: PositiveInt = 4096
    vocab_size: PositiveInt = 47020
    max_position_embeddings: int = pydantic.Field(512, ge=77)
    type_vocab_size: PositiveInt = 2
    hidden_act: Literal["gelu"] = "gelu"
    layer_norm_eps: PositiveFloat = 1e-12

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError("num_attention_heads must divide hidden_size")
        return self


@dataclass(frozen=True)
class Spec:
    """With `reverse`, the DiT's time falls from 1 at noise, and it predicts noise minus video. Otherwise both turn."""

    dit: DiTConfig
    llm: LLMConfig
    clip: CLIPConfig
    vae: VAEConfig
    reverse: bool

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        dit = DiTConfig.read(checkpoint, "transformer/config.json")
        scheduler = SchedulerConfig.read(checkpoint, "scheduler/scheduler_config.json")
        llm = LLMConfig.read(checkpoint, "step_llm/config.json")
        clip = CLIPConfig.read(checkpoint, f"{CLIP_FOLDER}/config.json")
        # StepFun's layout has no file for the VAE.
        vae = VAEConfig.read(checkpoint, "vae/config.json") if checkpoint.has("vae/config.json") else VAEConfig()
        for name, value, source, wanted in (
            ("in_channels", dit.in_channels, "the VAE has", vae.z_channels),
            ("out_channels", dit.out_channels, "the VAE has", vae.z_channels),
            ("caption_channels[0]", dit.caption_channels[0], "Step-LLM has", llm.hidden_size),
            ("caption_channels[1]", dit.caption_channels[1], "CLIP has", clip.hidden_size),
        ):
            if value != wanted:
                raise VcoreError(f"{checkpoint.name}: the transformer's {name} is {value}, but {source} {wanted}")
        return cls(dit, llm, clip, vae, scheduler.reverse)


def spec_of(model: Any) -> Spec:
    return model.spec
