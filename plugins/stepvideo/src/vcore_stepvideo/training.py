"""Step-Video's data and its forward pass, for trainers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from vcore.attention import Attention
from vcore.decoding import encoding_convolutions
from vcore.errors import Problem
from vcore.few_steps import few_step_settings
from vcore.trainable import Encoders, Row, Shapes, Trainable, expect_shapes
from vcore_stepvideo.conditioning import TEXT_PARTS, velocity
from vcore_stepvideo.encoders import CLIP_TOKENS, encode_texts
from vcore_stepvideo.spec import spec_of

LLM, CLIP = "text_embedding", "clip_embedding"


class StepVideoTrainable(Trainable):
    text_parts = TEXT_PARTS

    def encode_text(self, text: str, encoders: Encoders) -> Row:
        """Captions describe their clips, so they get no `positive_magic`."""
        [encoded] = encode_texts([(text, "")], *(encoders.parts[name] for name in self.text_parts))
        return {LLM: encoded.llm[0], CLIP: encoded.clip[0]}

    def encode_video(self, pixels: Tensor, encoders: Encoders) -> Tensor:
        with encoding_convolutions(encoders.runtime):
            return encoders.parts["vae_encoder"].encode(pixels[None])[0]

    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        llm, clip = spec_of(self.model).dit.caption_channels
        return expect_shapes(shapes, {LLM: (None, llm), CLIP: (CLIP_TOKENS, clip)})

    def velocity(
        self, dit: Any, latents: Tensor, timesteps: Tensor, rows: Sequence[Row], attention: Callable[[int], Attention]
    ) -> Tensor:
        llm, clip = [row[LLM] for row in rows], torch.stack([row[CLIP] for row in rows])
        context = dit.context(pad_sequence(llm, batch_first=True), clip, list(map(len, llm)))
        return velocity(dit, latents, timesteps / 1000, context, attention(0), spec_of(self.model).reverse)

    def exported_settings(self, timesteps: Sequence[float] | None) -> Mapping[str, Any]:
        return {**few_step_settings(timesteps), "guidance_scale": 1, "positive_magic": ""} if timesteps else {}
