"""Step-Video as a vcore model: which checkpoints it takes, and its parts and stages."""

import math
from collections.abc import Mapping, Sequence

from vcore.attention import Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import VcoreError
from vcore.flow import FlowModel
from vcore.model import Preset, SizeRule
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.stage import Stage
from vcore_stepvideo import clip, encoders, memory, names, presets, vae
from vcore_stepvideo.conditioning import EncodeText
from vcore_stepvideo.config import (
    CHUNK_FRAMES,
    CHUNK_LATENTS,
    SPACE_STRIDE,
    CLIPConfig,
    DiTConfig,
    LLMConfig,
    SchedulerConfig,
)
from vcore_stepvideo.dit import FLOAT32, SIGNAL, StepVideoDiT
from vcore_stepvideo.request import StepVideoRequest, WholeChunks
from vcore_stepvideo.samplers import Denoise, StepVideoNoise
from vcore_stepvideo.training import StepVideoTrainable


class StepVideo(FlowModel):
    request_type = StepVideoRequest
    trainable_type = StepVideoTrainable
    teacache_signals = (SIGNAL,)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.index.get("_class_name") == "StepVideoPipeline"

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        self.dit = DiTConfig.read(checkpoint, "transformer/config.json")
        self.scheduler = SchedulerConfig.read(checkpoint, "scheduler/scheduler_config.json")
        self.llm = LLMConfig.read(checkpoint, "step_llm/config.json")
        self.clip = CLIPConfig.read(checkpoint, f"{clip.FOLDER}/config.json")
        self.vae = vae.read_config(checkpoint)
        for name, value, source, wanted in (
            ("in_channels", self.dit.in_channels, "the VAE has", self.vae.z_channels),
            ("out_channels", self.dit.out_channels, "the VAE has", self.vae.z_channels),
            ("caption_channels[0]", self.dit.caption_channels[0], "Step-LLM has", self.llm.hidden_size),
            ("caption_channels[1]", self.dit.caption_channels[1], "CLIP has", self.clip.hidden_size),
        ):
            if value != wanted:
                raise VcoreError(f"{checkpoint.name}: the transformer's {name} is {value}, but {source} {wanted}")

    @property
    def size_rule(self) -> SizeRule:
        return WholeChunks(SPACE_STRIDE, CHUNK_FRAMES, CHUNK_FRAMES)

    def presets(self) -> Sequence[Preset]:
        return presets.fitting(self.dit)

    def _grid(self, request: Request) -> tuple[int, int, int]:
        frames = max(request.num_frames // CHUNK_FRAMES * CHUNK_LATENTS, 1)
        return frames, request.height // SPACE_STRIDE, request.width // SPACE_STRIDE

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        return 1, self.vae.z_channels, *self._grid(request)

    def geometry(self, request: Request) -> Geometry:
        dit = self.dit
        return Geometry(self._grid(request), dit.num_layers, dit.num_attention_heads, dit.attention_head_dim)

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        return {
            "dit": memory.dit(self.dit, math.prod(self._grid(request)), runtime.dtype),
            "decoder": memory.decoder(self.vae, request.height * request.width, self.vae_dtype(runtime)),
        }

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        return {
            "tokenizer": encoders.tokenizer(self.llm),
            "clip_tokenizer": encoders.clip_tokenizer(self.clip),
            "text_encoder": encoders.text_encoder(self.llm, runtime),
            "clip_encoder": clip.clip_encoder(self.clip),
            "dit": Weights("transformer", StepVideoDiT(self.dit), names.DIT, float32=FLOAT32),
            "decoder": vae.decoder(self.vae, self.vae_dtype(runtime)),
            "vae_encoder": vae.encoder(self.vae, self.encoder_dtype()),
        }

    def stages(self) -> list[Stage]:
        return [EncodeText(), StepVideoNoise(), Denoise(self.scheduler.reverse, self.few_steps), Decode()]
