"""MiniMax-H3's data and its forward pass, for trainers. Both streams are stored normalised, as FastVideo has them."""

import json
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pydantic
import torch
from torch import Tensor

from vcore.errors import Problem, VcoreError
from vcore.latents import VIDEO, ByStream, Latents, shift_sigma
from vcore.media.sound import Sound
from vcore.options import Options
from vcore.parts import Part
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.trainable import LATENT, AttentionFor, Encoders, Row, Shapes, Trainable, expect_shapes
from vcore_minimax import encoders as text_encoders
from vcore_minimax.layout import lay_out
from vcore_minimax.spec import AUDIO, CONTRACT, FPS, Spec, audio_length, spec_of
from vcore_minimax.vae import audio, encoder

TEXT, AUDIO_LATENT = "text_embedding", "audio_latent"


class Conditioning(Options):
    """The flow shifts to train at and to export, if not the checkpoint's."""

    flow_shift: pydantic.PositiveFloat | None = None
    audio_flow_shift: pydantic.PositiveFloat | None = None


def _base_step(sigma: float, shift: float) -> float:
    """FastVideo lists a student's levels before their shift, as whole numbers."""
    step = 1000 * shift_sigma(sigma, 1 / shift)
    return round(step) if abs(step - round(step)) < 0.05 else round(step, 3)


class MiniMaxTrainable(Trainable):
    options_type = Conditioning
    options: Conditioning
    text_parts = ("tokenizer", "text_encoder")
    video_parts = ("encoder", "audio_encoder")
    stream_columns = {AUDIO: AUDIO_LATENT}
    takes_sound, renoises = True, False

    @property
    def spec(self) -> Spec:
        return spec_of(self.model)

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        if self.spec.task == "ref2va":
            raise VcoreError("the DiT for ref2va cannot be trained, since training rows hold no references")
        hears = audio.weights(self.model.checkpoint, self.spec.audio, encodes=True)
        return {**self.model.parts(runtime), "audio_encoder": hears}

    def encode_text(self, text: str, encoders: Encoders) -> Row:
        tokenizer, qwen = (encoders.parts[name] for name in self.text_parts)
        return {TEXT: text_encoders.encode([text], tokenizer, qwen, encoders.runtime.device).text[0]}

    def encode_video(self, pixels: Tensor, encoders: Encoders) -> Tensor:
        return encoder.encode_pixels(encoders.parts["encoder"], pixels, encoders.runtime)[0]

    def encode_image(self, pixels: Tensor, encoders: Encoders) -> Row:
        raise VcoreError("MiniMax-H3 trains on text alone, so leave out --i2v")

    def encode_sound(self, sound: Sound, frames: int, fps: float, encoders: Encoders) -> Row:
        if fps != FPS:
            raise VcoreError(f"MiniMax-H3 keeps sound in step only at {FPS} frames a second, so leave out --fps")
        latents = audio.encode(encoders.parts["audio_encoder"], sound, frames / FPS, encoders.runtime.device)
        return {AUDIO_LATENT: latents[:, : audio_length(frames)].mT}

    def normalise_stream(self, name: str, latents: Tensor) -> Tensor:
        return latents.mT.contiguous()

    def shifts(self, request: Request) -> Mapping[str, float]:
        usual = super().shifts(request)
        return {VIDEO: self.options.flow_shift or usual[VIDEO], AUDIO: self.options.audio_flow_shift or usual[AUDIO]}

    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        sound = {AUDIO_LATENT: (2, self.spec.audio.latent_channels, None)} if LATENT in shapes else {}
        return expect_shapes(shapes, {TEXT: (None, self.spec.dit.text_dim), **sound})

    def velocities(
        self, dit: Any, latents: Latents, timesteps: ByStream[Tensor], rows: Sequence[Row], attention: AttentionFor
    ) -> Latents:
        """A call for each sample, since each has its own number of text tokens."""
        device, length, levels = latents[VIDEO].device, latents[AUDIO].shape[2], (timesteps / 1000).map(Tensor.tolist)
        schedule = [levels.map(operator.getitem, number) for number in range(len(rows))]
        dit.modulation.forget()
        dit.modulation.prepare(schedule, lambda name: operator.attrgetter(name)(dit.modulation).to(device), device)
        velocities = []
        for number, (row, sigmas) in enumerate(zip(rows, schedule, strict=True)):
            words = len(row[TEXT])
            handle = attention(2 * length + words, (0, 2 * length, words))
            layout = lay_out(handle.plan.case.geometry.grid, length, torch.zeros(words, dtype=torch.bool), ())
            context = dit.context(row[TEXT][None], (), layout, handle)
            velocities.append(dit(latents.map(Tensor.narrow, 0, number, 1), sigmas, context, handle))
        dit.modulation.forget()  # The tables hold this pass's graph.
        return ByStream((name, torch.cat([own[name] for own in velocities])) for name in latents)

    def exported_settings(self, timesteps: Sequence[float] | None) -> Mapping[str, Any]:
        shifts = self.options.model_dump(exclude_none=True)
        if not timesteps:
            return shifts
        steps = {"sigmas": [timestep / 1000 for timestep in timesteps], "num_inference_steps": len(timesteps)}
        return {**shifts, **steps, "sampler": "euler", "guidance_scale": 1}

    def exported_files(self, settings: Mapping[str, Any]) -> Mapping[str, bytes]:
        """A few-step student's contract with FastVideo, if that can run its attention."""
        if not settings.get("sigmas") or settings["attention"] not in ("dense", "vsa"):
            return {}
        sparsity = settings["attention_options"].get("sparsity")
        sparse = {"attention_backend": "VIDEO_SPARSE_ATTN_H3", "vsa_tile_size": 64, "vsa_sparsity": sparsity}
        contract = {
            "schema_version": "fasth3-inference-contract-v1",
            "dmd_denoising_steps": [_base_step(sigma, settings["flow_shift"]) for sigma in settings["sigmas"]],
            **(sparse if settings["attention"] == "vsa" else {}),
            "video_scheduler_shift": settings["flow_shift"],
            "audio_scheduler_shift": settings["audio_flow_shift"],
        }
        return {CONTRACT: (json.dumps(contract, indent=2) + "\n").encode()}
