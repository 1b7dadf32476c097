"""Wan's data and its forward pass, for trainers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from vcore.attention import Attention
from vcore.decoding import to_uint8
from vcore.errors import Problem, VcoreError
from vcore.few_steps import few_step_settings
from vcore.parts import Part
from vcore.runtime import Runtime
from vcore.trainable import LATENT, Causality, Encoders, Row, Shapes, Trainable, expect_shapes
from vcore_wan.causal.attention import ROLLOUT, CausalOptions
from vcore_wan.conditioning import TEXT_PARTS, encode_first_frame, with_channels
from vcore_wan.dit import TEXT_TOKENS
from vcore_wan.encoders import encode_text
from vcore_wan.spec import Spec, spec_of
from vcore_wan.vae.encoder import encode_pixels, normalise, vae_encoder

TEXT, CLIP, FIRST_FRAME = "text_embedding", "clip_feature", "first_frame_latent"


@dataclass(frozen=True)
class WanCausality:
    options: CausalOptions

    def blocks(self, frames: int) -> Sequence[range]:
        return self.options.blocks(frames)

    def rollout_state(self) -> dict[Any, Any]:
        return {ROLLOUT: True}

    def exported_settings(self, frames: int) -> Mapping[str, Any]:
        """Without a window, a student has still seen no further back than its clips were long."""
        own = self.options
        window = own.window or max(frames, own.frames_per_block, own.first_block or 0)
        options = own.model_dump(exclude={"kernel"}, exclude_none=True)
        return {"sampler": "causal", "attention_options": {**options, "window": window}}


class WanTrainable(Trainable):
    text_parts = TEXT_PARTS
    timesteps_by_frame = True

    @property
    def spec(self) -> Spec:
        return spec_of(self.model)

    @property
    def image_parts(self) -> Sequence[str]:  # type: ignore[override]
        return self.spec.image_parts

    @property
    def image_columns(self) -> Sequence[str]:  # type: ignore[override]
        return () if self.spec.task == "t2v" else (FIRST_FRAME, CLIP)

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        return {**self.model.parts(runtime), "vae_encoder": vae_encoder(self.spec, runtime)}

    def experts(self) -> Mapping[str, tuple[float, float]]:
        if self.spec.boundary_ratio is None:
            return super().experts()
        boundary = 1000 * self.spec.boundary_ratio
        return dict(zip(self.spec.experts, [(boundary, 1000), (0, boundary)], strict=True))

    def encode_text(self, text: str, encoders: Encoders) -> Row:
        parts = (encoders.parts[name] for name in self.text_parts)
        return {TEXT: encode_text(text, "prompt", next(parts), next(parts), encoders.runtime.device)[0]}

    def encode_video(self, pixels: Tensor, encoders: Encoders) -> Tensor:
        return encode_pixels(encoders.parts["vae_encoder"], pixels, pixels.shape[1], encoders.runtime)

    def encode_image(self, pixels: Tensor, encoders: Encoders) -> Row:
        if self.spec.task == "t2v":
            raise VcoreError("a causal model's first frame needs no columns of its own, so leave out --i2v")
        image = Image.fromarray(to_uint8(pixels[:, 0]).movedim(0, -1).cpu().numpy())
        first = encode_first_frame(
            image, pixels[:, 0], pixels.shape[1], self.spec, encoders.parts.__getitem__, encoders.runtime
        )
        return {name: x[0] for name, x in ((FIRST_FRAME, first.latents), (CLIP, first.clip)) if x is not None}

    def without_image(self, row: Row) -> Row:
        """TI2V then makes video from text. I2V's channels and CLIP's tokens are zeros."""
        if self.spec.task == "ti2v":
            return {name: x for name, x in row.items() if name != FIRST_FRAME}
        return super().without_image(row)

    def normalise(self, latents: Tensor) -> Tensor:
        return normalise(latents, self.spec.vae)

    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        spec, size = self.spec, shapes.get(LATENT, (None,) * 4)[1:]
        wanted: dict[str, Sequence[int | None]] = {TEXT: (None, spec.dit.text_dim)}
        if spec.task == "i2v":
            wanted[FIRST_FRAME] = spec.vae.z_dim, *size
        elif spec.task == "ti2v" and FIRST_FRAME in shapes:
            wanted[FIRST_FRAME] = spec.vae.z_dim, None, *size[1:]
        if spec.dit.image_dim:
            wanted[CLIP] = None, spec.dit.image_dim
        return expect_shapes(shapes, wanted)

    def velocity(
        self, dit: Any, latents: Tensor, timesteps: Tensor, rows: Sequence[Row], attention: Callable[[int], Attention]
    ) -> Tensor:
        texts = [row[TEXT][:TEXT_TOKENS] for row in rows]
        # On a GPU the padding costs little, and one shape spares compiled blocks a second compilation.
        length = TEXT_TOKENS if latents.is_cuda else max(map(len, texts))
        text = torch.stack([F.pad(text, (0, 0, 0, length - len(text))) for text in texts])
        context = dit.context(text, torch.stack([row[CLIP] for row in rows]) if self.spec.dit.image_dim else None)
        if self.spec.task == "i2v":
            first = torch.stack([row[FIRST_FRAME][:, : latents.shape[2]] for row in rows]).float()
            channels, latents = latents.shape[1], with_channels(latents, first, self.spec.vae)
            latents[:, channels:] *= first.flatten(1).any(1).view(-1, 1, 1, 1, 1)  # No frame of a dropped one is given.
        if self.spec.task != "ti2v" or not any(FIRST_FRAME in row for row in rows):
            return dit(latents, timesteps, context, attention(0))

        # A given first frame stays clean. Its velocity is the one that leads to it, so that it adds no loss.
        pinned = torch.zeros_like(latents[:, :1, :, :1, :1], dtype=torch.bool)
        pinned[[FIRST_FRAME in row for row in rows], :, 0] = True
        first = torch.stack([row.get(FIRST_FRAME, x)[:, :1].float() for row, x in zip(rows, latents, strict=True)])
        timesteps = timesteps.view(len(rows), 1, -1, 1, 1)
        velocity = dit(first.where(pinned, latents), (timesteps * ~pinned).flatten(1), context, attention(0))
        return torch.where(pinned, (latents - first) * 1000 / timesteps.clamp_min(1e-3), velocity)

    def causality(self) -> Causality | None:
        return WanCausality(self.spec.causal) if self.spec.causal and self.spec.task == "t2v" else None

    def exported_settings(self, timesteps: Sequence[float] | None) -> Mapping[str, Any]:
        if not timesteps:
            return {}
        settings = {**few_step_settings(timesteps), "guidance_scale": 1}
        if self.spec.boundary_ratio is None:
            return settings
        first = sum(timestep >= 1000 * self.spec.boundary_ratio for timestep in timesteps)
        return {**settings, "switch_step": first, "boundary_ratio": None, "guidance_scale_2": None}
