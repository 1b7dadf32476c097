"""LTX-2's data and its forward pass, for trainers. Both streams are stored normalised."""

import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vcore.attention import Attention
from vcore.decoding import encoding_convolutions
from vcore.errors import Problem
from vcore.latents import VIDEO, ByStream, Latents
from vcore.media.sound import Sound
from vcore.parts import Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.trainable import LATENT, AttentionFor, Encoders, Row, Shapes, Trainable, expect_shapes
from vcore_ltx2 import names
from vcore_ltx2.presets import FPS, GUIDANCE
from vcore_ltx2.rope import Ropes, audio_ropes, video_ropes
from vcore_ltx2.spec import AUDIO, AUDIO_STRIDE, DiTConfig, LTX2Request, Spec, spec_of
from vcore_ltx2.text import TEXT_PARTS, encode_text
from vcore_ltx2.vae.sound_encoder import AudioEncoder

TEXTS = {VIDEO: "text_embedding", AUDIO: "audio_text_embedding"}
AUDIO_LATENT, FIRST_FRAME, FRAME_RATE = "audio_latent", "first_frame_latent", "frame_rate"
_UNGUIDED = {
    "guidance": GUIDANCE,
    **dict.fromkeys(("guidance_scale", "audio_guidance_scale", "modality_scale"), 1),
    **dict.fromkeys(("stg_scale", "guidance_rescale"), 0),
}


@functools.lru_cache(maxsize=2)
def _ropes(
    config: DiTConfig, grid: tuple[int, int, int], length: int, fps: float, device: torch.device
) -> dict[str, Ropes]:
    return {VIDEO: video_ropes(config, grid, fps, False, device), AUDIO: audio_ropes(config, length, device)}


class LTX2Trainable(Trainable):
    text_parts = TEXT_PARTS
    video_parts = ("encoder", "audio_encoder")
    image_parts, image_columns = ("encoder",), (FIRST_FRAME,)
    stream_columns = {AUDIO: AUDIO_LATENT}
    takes_sound, renoises = True, False

    @property
    def spec(self) -> Spec:
        return spec_of(self.model)

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        hears = Weights("audio_vae", AudioEncoder(self.model.checkpoint), names.ENCODER, torch.float32)
        return {**self.model.parts(runtime), "audio_encoder": hears}

    def encode_text(self, text: str, encoders: Encoders) -> Row:
        """At its full length, since the connectors fill the padding with registers of their own."""
        limit = LTX2Request.model_fields["max_sequence_length"].default
        prompt = encode_text(text, "prompt", encoders.parts.__getitem__, limit, encoders.runtime.device)
        return {column: prompt[name][0] for name, column in TEXTS.items()}

    def encode_video(self, pixels: Tensor, encoders: Encoders) -> Tensor:
        with encoding_convolutions(encoders.runtime):
            return encoders.parts["encoder"](pixels)[0]

    def encode_image(self, pixels: Tensor, encoders: Encoders) -> Row:
        return {FIRST_FRAME: self.encode_video(pixels[:, :1], encoders)}

    def without_image(self, row: Row) -> Row:
        return {name: x for name, x in row.items() if name != FIRST_FRAME}

    def encode_sound(self, sound: Sound, frames: int, fps: float, encoders: Encoders) -> Row:
        length = self.spec.audio_shape(Request.model_construct(num_frames=frames, fps=fps))[2]  # type: ignore[call-arg]
        return {AUDIO_LATENT: encoders.parts["audio_encoder"](sound)[:, :length], FRAME_RATE: torch.tensor([fps])}

    def shifts(self, request: Request) -> Mapping[str, float]:
        """Sampling's shift grows without end with the size. This stops at the scheduler's largest."""
        return dict.fromkeys(TEXTS, request.flow_shift or math.exp(self.spec.scheduler.max_shift))

    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        dit, vae = self.spec.dit, self.spec.audio_vae
        widths = [dit.caption_channels if dit.use_prompt_embeddings else x.width for x in (dit.video, dit.audio)]
        wanted: dict[str, Sequence[int | None]] = {x: (None, n) for x, n in zip(TEXTS.values(), widths, strict=True)}
        if LATENT in shapes:
            wanted |= {AUDIO_LATENT: (vae.latent_channels, None, vae.mel_bins // AUDIO_STRIDE), FRAME_RATE: (1,)}
            wanted |= {FIRST_FRAME: (dit.in_channels, 1, *shapes[LATENT][2:])} if FIRST_FRAME in shapes else {}
        return expect_shapes(shapes, wanted)

    def _velocity(self, dit: Any, x: Latents, timesteps: ByStream[Tensor], row: Row, attention: Attention) -> Latents:
        video, grid = x[VIDEO], attention.plan.case.geometry.grid
        ropes = _ropes(self.spec.dit, grid, x[AUDIO].shape[2], float(row.get(FRAME_RATE, FPS)), video.device)
        prompts = [{name: row[column][None] for name, column in TEXTS.items()}]
        if FIRST_FRAME not in row:
            return dit(x, timesteps, prompts, ropes, attention)

        # A given first frame stays clean. Its velocity is the one that leads to it, so that it adds no loss.
        first = row[FIRST_FRAME][None].float()
        clean = (torch.arange(math.prod(grid), device=video.device) < grid[1] * grid[2]).int()
        pinned = ByStream({**x, VIDEO: torch.cat([first, video[:, :, 1:]], 2)})
        velocity = dit(pinned, timesteps, prompts, ropes, attention, clean)
        to_first = (video[:, :, :1] - first) * 1000 / timesteps[VIDEO].clamp_min(1e-3)
        return ByStream({**velocity, VIDEO: torch.cat([to_first, velocity[VIDEO][:, :, 1:]], 2)})

    def velocities(
        self, dit: Any, latents: Latents, timesteps: ByStream[Tensor], rows: Sequence[Row], attention: AttentionFor
    ) -> Latents:
        """A call for each sample, since each has its own frame rate, and may have a first frame."""
        velocities = []
        for number, row in enumerate(rows):
            x, own = (both.map(Tensor.narrow, 0, number, 1) for both in (latents, timesteps))
            velocities.append(self._velocity(dit, x, own, row, attention(0)))
        return ByStream((name, torch.cat([own[name] for own in velocities])) for name in latents)

    def exported_settings(self, timesteps: Sequence[float] | None) -> Mapping[str, Any]:
        """An export has its clips' size, which a first stage of two would halve."""
        if not timesteps:
            return {"refine": False}
        steps = {"sigmas": [timestep / 1000 for timestep in timesteps], "num_inference_steps": len(timesteps)}
        return {**steps, **_UNGUIDED, "sampler": "euler", "refine": False}
