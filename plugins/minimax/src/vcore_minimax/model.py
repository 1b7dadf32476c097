"""MiniMax-H3 as a vcore model: which checkpoints it takes, and the parts and stages that they need."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Literal, cast

from vcore.attention import Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import Problem, VcoreError
from vcore.latents import VIDEO
from vcore.model import Model, Preset, SizeRule
from vcore.options import Options
from vcore.parts import Files, Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import EncodeVideo, Noise
from vcore.stage import Stage
from vcore.transform import make_transform
from vcore_minimax import dit, encoders, inputs, names, original, presets, references
from vcore_minimax.conditioning import EncodeConditions, EncodePrompts
from vcore_minimax.denoiser import DenoiseBoth
from vcore_minimax.spec import (
    AUDIO,
    CLIP_FRAMES,
    FPS,
    LAST_FRAMES,
    PATCH,
    MiniMaxOptions,
    MiniMaxRequest,
    Spec,
    audio_length,
    latent_frames,
)
from vcore_minimax.training import MiniMaxTrainable
from vcore_minimax.vae import audio, decoder, encoder
from vcore_minimax.vae.tiles import TILE

_SPARE_MEMORY = 1.2
_USUAL_TEXT_TOKENS = 512
# DiffSynth-Studio's mark. Its LoRAs keep each head's query, key and value rows together, under ComfyUI's names.
_INTERLEAVED_LORA = {"*.attn.qkv_proj.lora_B.default.weight": "it orders qkv_proj by head, as DiffSynth-Studio does"}


class MiniMax(Model):
    options_type = MiniMaxOptions
    options: MiniMaxOptions
    request_type = MiniMaxRequest
    trainable_type = MiniMaxTrainable
    cache_signals = (dit.SIGNAL,)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.index.get("_class_name") in ("MiniMaxH3ModularPipeline", "MiniMaxH3Pipeline")

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        with suppress(VcoreError):  # The quantisers may not be installed.
            for name in ("fp8", "int8"):
                if make_transform(name).fast(runtime) is not None:
                    return {"decoder_precision": name}
        return None

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        self.spec = Spec.read(checkpoint, self.options)

    @property
    def size_rule(self) -> SizeRule:
        return presets.Canvas(self.spec.side, CLIP_FRAMES, CLIP_FRAMES + LAST_FRAMES)

    @property
    def takes_image(self) -> Literal["optionally"]:
        return "optionally"

    def presets(self) -> Sequence[Preset]:
        return [presets.fitting(self.spec)]

    def checkpoint_settings(self) -> Mapping[str, Any]:
        return dict(zip(("flow_shift", "audio_flow_shift"), self.spec.shifts, strict=True))

    def checkpoint_attention(self) -> str | None:
        if self.spec.contract and self.spec.contract.sparse:
            return "vsa"
        return self.checkpoint.trained_attention(self.spec.dit_folder)

    def check(self, request: Request) -> Iterator[Problem]:
        own = cast(MiniMaxRequest, request)
        if own.fps != FPS:
            yield Problem("fps", f"{FPS}, or the sound would be out of step", f"{own.fps:g}")
        if own.sampler == "scheduler":
            yield Problem("sampler", "euler, which is what this model's scheduler does, or another", "scheduler")
        if self.spec.task == "fl2va" and own.references:
            yield Problem("references", "none, unless the model is loaded with model.task=ref2va", "some")
        if self.spec.task == "ref2va":
            for name in ("image", "last_image"):
                if getattr(own, name):
                    yield Problem(name, "none, since the DiT for ref2va takes references instead", "an image")
            if not own.references:
                yield Problem("references", "a picture or a clip, since this is the DiT for ref2va", "none")
            yield from references.problems(own.references or ())

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        vae, frames = self.spec.vae, latent_frames(request.num_frames)
        return 1, vae.latent_channels, frames, request.height // vae.stride, request.width // vae.stride

    def latent_shapes(self, request: Request) -> Mapping[str, tuple[int, ...]]:
        sound = 1, 2, audio_length(request.num_frames), self.spec.audio.latent_channels
        return {VIDEO: self.latent_shape(request), AUDIO: sound}

    def flow_shifts(self, request: Request) -> Mapping[str, float]:
        return {VIDEO: request.flow_shift or 1, AUDIO: cast(MiniMaxRequest, request).audio_flow_shift}

    def geometry(self, request: Request) -> Geometry:
        """With a text of the usual length. The denoiser puts in each prompt's own."""
        (*_, frames, height, width), config = self.latent_shape(request), self.spec.dit
        given, shown = inputs.token_counts(cast(MiniMaxRequest, request), self.spec.side)
        segments = given, 2 * audio_length(request.num_frames), shown + _USUAL_TEXT_TOKENS
        sizes = config.num_layers, config.num_attention_heads, config.attention_head_dim
        return Geometry((frames, height // PATCH, width // PATCH), *sizes, text_length=sum(segments), segments=segments)

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        geometry, config, itemsize = self.geometry(request), self.spec.dit, runtime.dtype.itemsize
        # The first float32 stream and a block's own two, its modulated input, and the wider of its branches:
        # qkv, two normed tensors, VSA's gate and the result, or the feed-forward layer's two halves and their product.
        widest = max(7 * geometry.heads * geometry.head_dim, 3 * config.ffn_dim)
        token = config.hidden_size * (3 * 4 + itemsize) + widest * itemsize
        blocks = (math.prod(geometry.grid) + geometry.text_length) * token
        frames = request.num_frames if self.spec.task == "ref2va" or request.video else 1
        # A clip's pixels twice, and six tensors of the first level for one tile.
        encoding = 2 * 3 * frames * presets.MOST_PIXELS
        encoding += 6 * self.spec.vae.block_out_channels[0] * min(frames + 2, CLIP_FRAMES + 2) * TILE**2
        sizes = {
            "text_encoder": geometry.segments[2] * 24 * config.text_dim * itemsize,
            "encoder": 4 * encoding if geometry.segments[0] or request.video else 0,
            "dit": max(blocks, 2 * 18 * config.hidden_size * config.time_embed_dim * 4),
            "decoder": decoder.working_memory(self.spec.vae, request, self.options.decoder_dtype(runtime)),
        }
        return {name: int(_SPARE_MEMORY * size) for name, size in sizes.items()}

    def _dit(self) -> Weights:
        spec, kind = self.spec, cast(Callable[..., Weights], Weights)
        if spec.is_original and spec.dit_folder not in self.checkpoint.single_files:
            kind = functools.partial(original.InterleavedWeights, heads=spec.dit.num_attention_heads)
        return kind(
            spec.dit_folder,
            dit.MiniMaxDiT(spec.dit, spec.curve),
            names.DIT,
            # A pruned file's few features each carry much, and cost nothing to keep exact.
            float32=(*dit.FLOAT32, *(dit.ON_DEMAND if spec.curve else ())),
            other_names={"comfyui": names.COMFYUI_DIT},
            on_demand=dit.ON_DEMAND,
            refused_loras=_INTERLEAVED_LORA,
        )

    def _vae(self, runtime: Runtime) -> dict[str, Weights]:
        config, vit = self.spec.vae, decoder.MiniMaxDecoder(self.spec.vae)
        folder, maps = "vae", (names.ENCODER, names.DECODER)
        theirs = names.ORIGINAL_ENCODER, names.ORIGINAL_DECODER
        if self.spec.is_original and folder not in self.checkpoint.single_files:
            folder, maps = original.VAE_FOLDER, theirs
        encoding, decoding = ({"comfyui": naming} for naming in theirs)
        kind = functools.partial(original.InterleavedWeights, heads=config.decoder_num_attention_heads)
        blocks: dict[str, Any] = {"blocks": list(vit.blocks), "transform": self.options.decoder_precision}
        dtype, finish = self.options.decoder_dtype(runtime), decoder.MiniMaxDecoder.finish
        return {
            "encoder": Weights(
                folder, encoder.build(config), maps[0], self.options.encoder_dtype(), other_names=encoding
            ),
            "decoder": kind(folder, vit, maps[1], dtype, decoder.FLOAT32, finish, decoding, **blocks),
        }

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        checkpoint, spec = self.checkpoint, self.spec
        hears = {"audio_encoder": audio.weights(checkpoint, spec.audio, encodes=True)} if spec.task == "ref2va" else {}
        return {
            "tokenizer": encoders.tokenizer(),
            "processor": Files("processor", encoders.Processor, ("*.json",)),
            "text_encoder": encoders.qwen(checkpoint, spec.dit.text_dim),
            "dit": self._dit(),
            **self._vae(runtime),
            "audio_decoder": audio.weights(checkpoint, spec.audio, encodes=False),
            **hears,
        }

    def stages(self) -> list[Stage]:
        conditions = EncodeConditions(with_sound=self.spec.task == "ref2va")
        source = EncodeVideo(encoder.encode_video, ["encoder"], denoise := DenoiseBoth())
        return [EncodePrompts(), conditions, Noise(), source, denoise, audio.DecodeSound(), Decode()]
