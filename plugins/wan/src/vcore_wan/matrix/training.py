"""Matrix-Game's data and its forward pass, for trainers."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore.attention import Attention
from vcore.errors import Problem, VcoreError
from vcore.few_steps import few_step_settings
from vcore.trainable import LATENT, Causality, Encoders, Row, Shapes, Trainable, expect_shapes
from vcore_wan.matrix.actions import read_actions
from vcore_wan.matrix.conditioning import clip_states, with_grey, with_picture
from vcore_wan.matrix.controls import Controls, windows
from vcore_wan.matrix.spec import MOUSE, GameSpec, spec_of
from vcore_wan.training import CLIP, FIRST_FRAME, WanCausality
from vcore_wan.vae.encoder import encode_pixels, normalise

KEYBOARD, MOVES = "keyboard_cond", "mouse_cond"


class GameTrainable(Trainable):
    text_parts = ()
    image_parts = ("vae_encoder", "image_encoder")
    image_columns = (FIRST_FRAME, CLIP)
    timesteps_by_frame = takes_actions = True

    @property
    def spec(self) -> GameSpec:
        return spec_of(self.model)

    @property
    def _widths(self) -> dict[str, int]:
        actions = self.spec.actions
        return {KEYBOARD: actions.keyboard_dim_in, **({MOVES: MOUSE} if actions.enable_mouse else {})}

    def encode_text(self, text: str, encoders: Encoders) -> Row:
        return {}

    def encode_video(self, pixels: Tensor, encoders: Encoders) -> Tensor:
        return encode_pixels(encoders.parts["vae_encoder"], pixels, pixels.shape[1], encoders.runtime)

    def encode_image(self, pixels: Tensor, encoders: Encoders) -> Row:
        parts, first = encoders.parts, pixels[:, 0]
        latents = encode_pixels(parts["vae_encoder"], with_grey(first), pixels.shape[1], encoders.runtime)
        return {FIRST_FRAME: self.normalise(latents), CLIP: clip_states(first, parts["image_encoder"])[0]}

    def encode_actions(self, file: Path, frames: Sequence[int], fps: float) -> Row:
        """A frame that stands for several of the source's takes the first one's keys, and all their mouse moves."""
        rows, keys = read_actions(file, Controls.of(self.spec.actions), fps), self.spec.actions.keyboard_dim_in
        if len(rows) <= frames[-1]:
            raise VcoreError(f"the actions in {file} have {len(rows)} rows, and the clip needs {frames[-1] + 1}")
        moves = [rows[start:end, keys:].sum(0) for start, end in itertools.pairwise([*frames, frames[-1] + 1])]
        return dict(zip(self._widths, (rows[list(frames), :keys], torch.stack(moves)), strict=False))

    def normalise(self, latents: Tensor) -> Tensor:
        return normalise(latents, self.spec.vae)

    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        spec, size = self.spec, shapes.get(LATENT, (None,) * 4)[1:]
        wanted = {FIRST_FRAME: (spec.vae.z_dim, *size), CLIP: (None, spec.dit.image_dim)}
        if problems := list(expect_shapes(shapes, {**wanted, **{n: (None, x) for n, x in self._widths.items()}})):
            yield from problems
            return
        frames = spec.vae.time_stride * (shapes[FIRST_FRAME][1] - 1) + 1
        for name in (name for name in self._widths if shapes[name][0] < frames):
            yield Problem(name, f"a row for each of the {frames} frames", str(shapes[name][0]))

    def velocity(
        self, dit: Any, latents: Tensor, timesteps: Tensor, rows: Sequence[Row], attention: Callable[[int], Attention]
    ) -> Tensor:
        handle, stride = attention(0), self.spec.vae.time_stride
        frames = range(first := handle.plan.case.geometry.first_frame, first + latents.shape[2])
        picture = torch.stack([row[FIRST_FRAME][:, frames.start : frames.stop] for row in rows]).float()
        actions = [
            torch.stack([windows(row[name], frames, self.spec.actions) for row in rows]).float()
            for name in self._widths
        ]
        context = dit.context(torch.stack([row[CLIP] for row in rows]))
        inputs = with_picture(latents, picture, first, stride)
        return dit(inputs, timesteps, context, handle, None, torch.cat(actions, -1))

    def causality(self) -> Causality | None:
        return WanCausality(self.spec.causal) if self.spec.causal else None

    def exported_settings(self, timesteps: Sequence[float] | None) -> Mapping[str, Any]:
        return few_step_settings(timesteps) if timesteps else {}
