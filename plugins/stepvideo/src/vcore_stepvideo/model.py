"""Step-Video as a vcore model: which checkpoints it takes, and its parts and stages."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from vcore.attention import Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.flow import FlowModel
from vcore.model import Preset, SizeRule
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import Denoise, EncodeText, EncodeVideo, Noise
from vcore.stage import Stage
from vcore_stepvideo import clip, encoders, memory, names, presets
from vcore_stepvideo.conditioning import TEXT_PARTS, encode_prompts, encode_video
from vcore_stepvideo.denoiser import StepVideoDenoiser, draw
from vcore_stepvideo.dit import FLOAT32, SIGNAL, StepVideoDiT
from vcore_stepvideo.spec import CHUNK_FRAMES, CHUNK_LATENTS, SPACE_STRIDE, Spec, StepVideoRequest, WholeChunks
from vcore_stepvideo.training import StepVideoTrainable
from vcore_stepvideo.vae import parts as vae


class StepVideo(FlowModel):
    request_type = StepVideoRequest
    trainable_type = StepVideoTrainable
    cache_signals = (SIGNAL,)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.index.get("_class_name") == "StepVideoPipeline"

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        self.spec = Spec.read(checkpoint)

    @property
    def size_rule(self) -> SizeRule:
        return WholeChunks(SPACE_STRIDE, CHUNK_FRAMES, CHUNK_FRAMES)

    def presets(self) -> Sequence[Preset]:
        return presets.fitting(self.spec.dit)

    def sampler_settings(self, sampler: str) -> Mapping[str, Any]:
        """The checkpoint's scheduler is StepFun's own class, which takes Euler steps."""
        return {"sampler": "euler"} if sampler == "scheduler" else {}

    def _grid(self, request: Request) -> tuple[int, int, int]:
        frames = max(request.num_frames // CHUNK_FRAMES * CHUNK_LATENTS, 1)
        return frames, request.height // SPACE_STRIDE, request.width // SPACE_STRIDE

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        return 1, self.spec.vae.z_channels, *self._grid(request)

    def geometry(self, request: Request) -> Geometry:
        dit = self.spec.dit
        return Geometry(self._grid(request), dit.num_layers, dit.num_attention_heads, dit.attention_head_dim)

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        pixels = request.height * request.width
        # The encoder is taken to mirror the decoder, and holds all the pixels.
        encoding = memory.decoder(self.spec.vae, pixels, self.options.encoder_dtype())
        return {
            "dit": memory.dit(self.spec.dit, math.prod(self._grid(request)), runtime.dtype),
            "decoder": memory.decoder(self.spec.vae, pixels, self.options.decoder_dtype(runtime)),
            "vae_encoder": encoding + 16 * request.num_frames * pixels,
        }

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        return {
            "tokenizer": encoders.tokenizer(self.spec.llm),
            "clip_tokenizer": encoders.clip_tokenizer(self.spec.clip),
            "text_encoder": encoders.text_encoder(self.spec.llm, runtime),
            "clip_encoder": clip.clip_encoder(self.spec.clip),
            "dit": Weights("transformer", StepVideoDiT(self.spec.dit), names.DIT, float32=FLOAT32),
            "decoder": vae.decoder(self.spec.vae, self.options.decoder_dtype(runtime)),
            "vae_encoder": vae.encoder(self.spec.vae, self.options.encoder_dtype()),
        }

    def stages(self) -> list[Stage]:
        source = EncodeVideo(encode_video, ["vae_encoder"], denoise := Denoise(StepVideoDenoiser))
        return [EncodeText(encode_prompts, TEXT_PARTS), Noise(draw=draw), source, denoise, Decode()]
