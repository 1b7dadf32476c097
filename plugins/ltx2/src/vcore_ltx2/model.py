"""LTX-2 as a vcore model: which checkpoints it takes, and the parts and stages that they need."""

import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, cast

import torch
from pydantic import TypeAdapter, ValidationError

from vcore.attention import Geometry
from vcore.checkpoint import Checkpoint
from vcore.decoding import Decode
from vcore.errors import Problem
from vcore.latents import VIDEO
from vcore.model import Model, Preset, SizeRule
from vcore.options import Options
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.sampling import EncodeText, Noise
from vcore.stage import Stage
from vcore_ltx2 import guidance, names, presets, text
from vcore_ltx2.conditioning import EncodeImages, encode_video
from vcore_ltx2.dit import FLOAT32, SIGNAL, LTX2DiT
from vcore_ltx2.refiner import Refiner
from vcore_ltx2.sampling import EncodeForFirstStage, FirstStage, SecondStage, first_noise
from vcore_ltx2.spec import AUDIO, UPSCALE, LTX2Options, LTX2Request, Spec
from vcore_ltx2.training import LTX2Trainable
from vcore_ltx2.vae import sound, video

log = logging.getLogger("vcore")

_PIPELINES = ("LTX2Pipeline", "LTX2ImageToVideoPipeline", "LTX2ConditionPipeline")
_SPARE_MEMORY = 1.2
_SWITCH = TypeAdapter(bool)


@dataclass(frozen=True)
class _Halvable(SizeRule):
    """A size that follows an image's shape must suit two stages."""

    def fit(self, area: int, aspect: float) -> tuple[int, int]:
        return SizeRule(UPSCALE * self.side, self.frames).fit(area, aspect)


def _is_own(choice: Any) -> bool:
    return choice == presets.GUIDANCE or isinstance(choice, guidance.Multimodal)


class LTX2(Model):
    options_type = LTX2Options
    options: LTX2Options
    request_type = LTX2Request
    trainable_type = LTX2Trainable
    cache_signals = (SIGNAL,)

    @classmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        return checkpoint.index.get("_class_name") in _PIPELINES

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(checkpoint, options)
        self.spec = Spec.read(checkpoint, self.options)
        if (file := checkpoint.single_files.get("transformer")) and not self.options.variant:
            kind, other = ("distilled", "full") if self.spec.distilled else ("full", "distilled")
            log.warning(f"{file.name} is run as a {kind} model. If it is not, set model_options.variant={other}")

    @property
    def size_rule(self) -> SizeRule:
        frames, side, _ = self.spec.dit.vae_scale_factors
        return (_Halvable if self.spec.upsamples else SizeRule)(side, frames)

    @property
    def takes_image(self) -> Literal["optionally"]:
        return "optionally"

    def presets(self) -> Sequence[Preset]:
        return [presets.fitting(self.spec)]

    def checkpoint_attention(self) -> str | None:
        return self.checkpoint.trained_attention(self.spec.dit_folder)

    def merge_settings(self, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Another guidance takes the place of all the defaults of LTX-2's own. The default size follows `refine`."""
        merged: dict[str, Any] = {}
        for layer in layers:
            if "guidance" in layer and not _is_own(layer["guidance"]):
                merged = {name: value for name, value in merged.items() if name not in guidance.SETTINGS}
            merged |= layer
        scale = 1
        with suppress(ValidationError):  # The request reports it.
            scale = UPSCALE if _SWITCH.validate_python(merged.get("refine")) else 1
        return {side: scale * size for side, size in presets.FIRST_STAGE_SIZE.items()} | merged

    def check(self, request: Request) -> Iterator[Problem]:
        request = cast(LTX2Request, request)
        if request.max_sequence_length % (registers := self.spec.connectors.registers):
            yield Problem("max_sequence_length", f"a multiple of {registers}", str(request.max_sequence_length))
        if request.last_image and request.num_frames == 1:
            yield Problem("num_frames", "more than 1, for a last image", "1")
        for name in () if _is_own(request.guidance) else guidance.SETTINGS:
            if (value := getattr(request, name)) is not None:
                yield Problem(name, f"none, since only the guidance {presets.GUIDANCE} reads it", str(value))
        if request.refine:
            yield from self._refining_problems(request)

    def _refining_problems(self, request: LTX2Request) -> Iterator[Problem]:
        if not self.spec.upsamples:
            yield Problem("refine", "false, since this checkpoint has no folder latent_upsampler", "true")
        elif not self.spec.refines:
            needed = "its distilled LoRA as model_options.refiner_lora, or distilled weights as transformer_2"
            yield Problem("refine", f"false, unless the full model is given {needed}", "true")
        if request.latents is not None:
            yield Problem("latents", "none, or else refine=False", "some")
        side = UPSCALE * self.size_rule.side
        for name, size in (("height", request.height), ("width", request.width)):
            if size % side:
                yield Problem(name, f"a multiple of {side}, or else refine=False", str(size))

    def latent_shape(self, request: Request) -> tuple[int, ...]:
        return self.spec.video_shape(request)

    def latent_shapes(self, request: Request) -> Mapping[str, tuple[int, ...]]:
        return {VIDEO: self.spec.video_shape(request), AUDIO: self.spec.audio_shape(request)}

    def flow_shifts(self, request: Request) -> Mapping[str, float]:
        shift = request.flow_shift or self.spec.scheduler.shift(math.prod(self.geometry(request).grid))
        return {VIDEO: shift, AUDIO: shift}

    def geometry(self, request: Request) -> Geometry:
        dit = self.spec.dit
        return Geometry(self.spec.grid(cast(LTX2Request, request)), dit.num_layers, dit.video.heads, dit.video.head_dim)

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        spec, size, request = self.spec, runtime.dtype.itemsize, cast(LTX2Request, request)
        # Estimates. The DiT holds four float32 streams, its rotary tables perhaps in two orders, and a feed-forward.
        dit = math.prod(spec.grid(request)) * spec.dit.video.width * (4 * 4 + 2 * 3 + 10 * size)
        states = request.max_sequence_length * spec.connectors.caption_channels * spec.connectors.text_proj_in_factor
        sizes = {
            "dit": dit,
            "refiner": dit,
            "connectors": 6 * states * size,
            "decoder": video.decoding_memory(
                spec.vae, request, self.options.vae_tiling, self.options.decoder_dtype(runtime)
            ),
        }
        if request.video:  # The encoder is taken to mirror the decoder.
            tiling, dtype = self.options.vae_tiling, self.options.encoder_dtype()
            sizes["encoder"] = video.decoding_memory(spec.vae, request, tiling, dtype)
        return {name: int(_SPARE_MEMORY * value) for name, value in sizes.items()}

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        checkpoint, spec, options = self.checkpoint, self.spec, self.options
        naming: dict[str, Any] = {"names": names.DIT, "float32": FLOAT32, "other_names": names.OTHER_DITS}
        encoder, decoder = video.Encoder(checkpoint, options.vae_tiling), video.Decoder(checkpoint, options.vae_tiling)
        of_encoder, of_decoder, of_statistics = names.video_vae(checkpoint)
        parts = {
            **text.parts(checkpoint, spec.connectors, runtime),
            "encoder": Weights("vae", encoder, of_encoder, options.encoder_dtype(), video.FLOAT32),
            "dit": Weights(spec.dit_folder, LTX2DiT(spec.dit), **naming),
            "decoder": Weights("vae", decoder, of_decoder, options.decoder_dtype(runtime), video.FLOAT32),
            **sound.parts(checkpoint),
        }
        if spec.refines:
            statistics = video.Statistics(spec.vae.latent_channels)
            parts["statistics"] = Weights("vae", statistics, of_statistics, torch.float32)
            parts["upsampler"] = Weights("latent_upsampler", video.upsampler(checkpoint))
        if spec.refines and (source := spec.refiner_folder):
            dit = LTX2DiT(spec.dit)
            parts["refiner"] = Refiner("transformer_2", dit, source=source, lora=options.refiner_lora, **naming)
        return parts

    def stages(self) -> list[Stage]:
        prepare = [EncodeText(text.encode_prompts, text.TEXT_PARTS), EncodeImages(), Noise(draw=first_noise)]
        refine = [SecondStage("refiner" if self.spec.refiner_folder else "dit")] if self.spec.refines else []
        source = EncodeForFirstStage(encode_video, ["encoder"], first := FirstStage())
        return [*prepare, source, first, *refine, sound.DecodeSound(), Decode()]
