"""HunyuanVideo as a vcore model: which checkpoints it takes, and the parts and stages that they need."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, cast

import numpy as np

from vcore.attention import Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import Problem, VcoreError
from vcore.flow import FlowModel
from vcore.model import Preset, SizeRule
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import TEXT, Denoise, EncodeText, EncodeVideo, Noise, scheduler_shift
from vcore.stage import NOISE, Stage
from vcore.trainable import Trainable
from vcore_hunyuan import encoders, image, llava, names, presets
from vcore_hunyuan.conditioning import TEXT_PARTS, encode_prompts
from vcore_hunyuan.denoiser import HunyuanDenoiser
from vcore_hunyuan.dit import FLOAT32, SIGNAL, HunyuanDiT
from vcore_hunyuan.spec import HunyuanOptions, HunyuanRequest, ImageRequest, Spec
from vcore_hunyuan.training import HunyuanTrainable
from vcore_hunyuan.vae import decoder, encoder

_SPARE_MEMORY = 1.2


class Hunyuan(FlowModel):
    options_type = HunyuanOptions
    options: HunyuanOptions
    request_type = HunyuanRequest
    trainable_type = HunyuanTrainable
    cache_signals = (SIGNAL,)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.index.get("_class_name") in ("HunyuanVideoPipeline", "HunyuanVideoImageToVideoPipeline")

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        self.spec = Spec.read(checkpoint, self.options)
        if self.spec.dit.image_condition_type:
            self.request_type = ImageRequest  # type: ignore[misc, assignment]

    @property
    def takes_image(self) -> Literal["never", "always"]:
        return "always" if self.spec.dit.image_condition_type else "never"

    def check(self, request: Request) -> Iterator[Problem]:
        if not self.spec.dit.guidance_embeds and request.guidance_scale != 1:
            expected = "1, since this model has no embedded guidance. true_cfg_scale guides it"
            yield Problem("guidance_scale", expected, str(request.guidance_scale))
        least = image.DROPPED_FRAMES + bool(request.extend or request.then)
        if self.spec.dit.image_condition_type == "latent_concat" and request.num_frames <= least:
            expected = f"more than {least}, since this model's first {image.DROPPED_FRAMES} are left out"
            yield Problem("num_frames", expected, str(request.num_frames))

    def trainable(self, options: Mapping[str, Any] | None = None) -> Trainable:
        if self.spec.dit.image_condition_type:
            raise VcoreError(f"{self.checkpoint.name} is for image-to-video, and vcore trains HunyuanVideo from text")
        return super().trainable(options)

    @property
    def size_rule(self) -> SizeRule:
        return SizeRule(
            self.spec.vae.spatial_compression_ratio * self.spec.dit.patch_size, self.spec.vae.temporal_compression_ratio
        )

    def presets(self) -> Sequence[Preset]:
        return presets.fitting(self.spec.dit)

    def checkpoint_settings(self) -> Mapping[str, Any]:
        shift = scheduler_shift(self.checkpoint)
        return {} if shift is None else {"flow_shift": shift}

    def scheduler_sigmas(self, steps: int) -> Sequence[float]:
        return np.linspace(1, 0, steps + 1)[:-1].tolist()

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        frames = (request.num_frames - 1) // self.spec.vae.temporal_compression_ratio + 1
        stride = self.spec.vae.spatial_compression_ratio
        return 1, self.spec.vae.latent_channels, frames, request.height // stride, request.width // stride

    def geometry(self, request: Request) -> Geometry:
        """With the longest text that the request allows. The sampler puts in each prompt's own length."""
        (*_, frames, height, width), dit = self.latent_shape(request), self.spec.dit
        grid = frames, height // dit.patch_size, width // dit.patch_size
        layers, text = dit.num_layers + dit.num_single_layers, cast(HunyuanRequest, request).max_sequence_length
        text += image.image_tokens(request)
        return Geometry(grid, layers, dit.num_attention_heads, dit.attention_head_dim, text_length=text)

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        geometry, vae_dtype = self.geometry(request), self.options.decoder_dtype(runtime)
        values = (math.prod(geometry.grid) + geometry.text_length) * self.spec.dit.width
        # The peak is in a double block: the first and the current float32 stream, the modulated input, the joint
        # qkv, two normed tensors, the result and what a backend copies. One more covers the latents and rotary table.
        dit = values * (2 * 4 + 10 * runtime.dtype.itemsize)
        vae = decoder.working_memory(self.spec.vae, request, self.options.vae_tiling, vae_dtype)
        # The encoder has the decoder's windows, and holds all the pixels.
        frames = request.num_frames if request.video else 1
        clip = request.model_copy(update={"num_frames": frames})
        encoding = decoder.working_memory(self.spec.vae, clip, self.options.vae_tiling, self.options.encoder_dtype())
        sizes = {"dit": dit, "decoder": vae, "vae_encoder": encoding + 16 * frames * request.height * request.width}
        return {name: int(_SPARE_MEMORY * size) for name, size in sizes.items()}

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        checkpoint, dit = self.checkpoint, HunyuanDiT(self.spec.dit)
        vae = decoder.HunyuanDecoder(checkpoint, self.spec.vae, self.options.vae_tiling)
        width = self.spec.dit.text_embed_dim
        return {
            "tokenizer": encoders.llama_tokenizer(),
            "tokenizer_2": encoders.clip_tokenizer(),
            **(
                llava.parts(checkpoint, runtime, width)
                if self.spec.dit.image_condition_type
                else {"text_encoder": encoders.llama(checkpoint, runtime, width)}
            ),
            "text_encoder_2": encoders.clip(checkpoint, self.spec.dit.pooled_projection_dim),
            "dit": Weights("transformer", dit, names.DIT, float32=FLOAT32, other_names=names.OTHER_DITS),
            "decoder": Weights(
                "vae", vae, names.DECODER, self.options.decoder_dtype(runtime), other_names=names.OTHER_DECODERS
            ),
            "vae_encoder": encoder.vae_encoder(checkpoint, self.options),
        }

    def stages(self) -> list[Stage]:
        if variant := self.spec.dit.image_condition_type:
            denoise = Denoise(image.ImageDenoiser, (NOISE, TEXT, image.IMAGE))
            first = [EncodeText(image.encode_prompts, (*TEXT_PARTS, *image.SEEING_PARTS)), Noise(), image.EncodeImage()]
        else:
            denoise, first = Denoise(HunyuanDenoiser), [EncodeText(encode_prompts, TEXT_PARTS), Noise()]
        last = [image.DropFrames()] if variant == "latent_concat" else []
        return [*first, EncodeVideo(encoder.encode_video, ["vae_encoder"], denoise), denoise, Decode(), *last]
