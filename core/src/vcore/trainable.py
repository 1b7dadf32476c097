"""What a model family adds so that any trainer can prepare its data and train its DiT."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor

from vcore.attention import Attention
from vcore.errors import Problem, VcoreError
from vcore.latents import VIDEO, ByStream, Latents
from vcore.options import Configurable, Options
from vcore.parts import Part
from vcore.request import Request
from vcore.runtime import Runtime

if TYPE_CHECKING:
    from vcore.media.sound import Sound
    from vcore.model import Model

__all__ = [
    "LATENT",
    "STATES",
    "STATE_TIMESTEPS",
    "THUMBNAILS",
    "AttentionFor",
    "Causality",
    "Encoders",
    "Row",
    "Shapes",
    "Trainable",
    "expect_shapes",
]

LATENT = "vae_latent"
STATES, STATE_TIMESTEPS = "trajectory_latents", "trajectory_timesteps"
"""A teacher's normalised latents on its way from noise, [states, channels, t, h, w], and their timesteps down to 0."""
THUMBNAILS = "thumbnails"
"""Frames of the clip at any size, evenly spaced from its first to its last, as uint8 [frames, height, width, 3]."""
Row = Mapping[str, Tensor]
"""One sample's tensors by column, with no batch dimension. Columns take FastVideo's names where it has any."""
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Encoders:
    """Loaded parts by name, and the device that they are on."""

    parts: Mapping[str, Any]
    runtime: Runtime


class AttentionFor(Protocol):
    def __call__(self, text_length: int, segments: tuple[int, ...] = (), /) -> Attention:
        """A fresh handle for a number of tokens beside the video's. `segments` are those of `Geometry`."""


class Causality(Protocol):
    """How a model makes a clip block by block, each seeing only earlier ones. `frames` counts latent frames."""

    def blocks(self, frames: int) -> Sequence[range]: ...

    def rollout_state(self) -> dict[Any, Any]:
        """A fresh state for the attention, under which it acts as `vcore.training.Rollout` says."""

    def exported_settings(self, frames: int) -> Mapping[str, Any]:
        """What a vcore.json needs further to sample in that way."""


def expect_shapes(found: Shapes, wanted: Mapping[str, Sequence[int | None]]) -> Iterator[Problem]:
    """For `Trainable.check_row`. None stands for any size."""
    for column, sizes in wanted.items():
        shape = found.get(column, ())
        if len(shape) != len(sizes) or not all(n and size in (None, n) for size, n in zip(sizes, shape, strict=True)):
            expected = ", ".join("any" if size is None else str(size) for size in sizes)
            yield Problem(column, f"the shape [{expected}]", str(list(shape)) if shape else "none")


class Trainable(Configurable, ABC):
    """Timesteps here run from 1000 at noise to 0 at video, and the velocity is noise minus video, for every model."""

    text_parts: Sequence[str]
    video_parts: Sequence[str] = ("vae_encoder",)
    image_parts: Sequence[str] = ()
    """The parts that `encode_text`, `encode_video` with `encode_sound`, and `encode_image` take."""
    image_columns: Sequence[str] = ()
    """What `encode_image` gives."""
    stream_columns: Mapping[str, str] = {}
    """The column of each stream beside the video."""
    takes_sound = False
    """Whether each clip's sound goes to `encode_sound`."""
    trained_beside_lora: Sequence[str] = ()
    """Globs of the DiT's parameters that are trained in full beside a LoRA."""
    asset_suffixes: Sequence[str] = ()
    """If it trains on files of its own kind in place of clips, such as meshes, the endings of their names."""
    renoises = True
    """Whether its few-step students add fresh noise between steps. If not, they take Euler steps."""
    timesteps_by_frame = False
    """Whether `velocity` also takes timesteps of [batch, t]."""
    takes_actions = False
    """Whether each clip comes with a file for `encode_actions`."""

    def __init__(self, model: "Model", options: Options | None = None) -> None:
        super().__init__(options)
        self.model = model

    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        """As `Model.parts`, with the encoders that only training needs. This is called under the meta device."""
        return self.model.parts(runtime)

    def experts(self) -> Mapping[str, tuple[float, float]]:
        """The parts that are DiTs, in the order in which they denoise, and the least and most timestep of each."""
        return {"dit": (0, 1000)}

    @abstractmethod
    def encode_text(self, text: str, encoders: Encoders) -> Row:
        """A prompt as sampling would encode it, without padding."""

    @abstractmethod
    def encode_video(self, pixels: Tensor, encoders: Encoders) -> Tensor:
        """Float32 [3, frames, height, width] in -1..1 to the VAE's own means, float32 [channels, t, h, w]."""

    def encode_image(self, pixels: Tensor, encoders: Encoders) -> Row:
        """For a model that takes an image, what it reads of the first frame of these pixels."""
        raise VcoreError("this model makes video from text alone")

    def without_image(self, row: Row) -> Row:
        """The row once its picture is dropped."""
        return {name: torch.zeros_like(x) if name in self.image_columns else x for name, x in row.items()}

    def encode_sound(self, sound: "Sound", frames: int, fps: float, encoders: Encoders) -> Row:
        """The columns of what is heard in a clip of that length. The sound lasts as long."""
        raise VcoreError("this model makes no sound")

    def encode_actions(self, file: Path, frames: Sequence[int], fps: float) -> Row:
        """What a player did in a clip. `frames` are its frames' numbers in their video, which has `fps` a second."""
        raise VcoreError("this model takes no actions")

    def encode_asset(self, file: Path, size: tuple[int, int, int], encoders: Encoders) -> Row:
        """All of a row but its text, from `video_parts`. `size` is frames, height and width."""
        raise VcoreError("this model trains on clips")

    def linked_files(self, file: Path) -> Sequence[Path]:
        """The other files that `encode_asset` reads."""
        return ()

    def normalise(self, latents: Tensor) -> Tensor:
        """From the result of `encode_video`, with or without a batch dimension, to what the DiT works on."""
        return latents

    def normalise_stream(self, name: str, latents: Tensor) -> Tensor:
        """The same for a batch of one of the `stream_columns`, to a shape of `Model.latent_shapes`."""
        return latents

    def shifts(self, request: Request) -> Mapping[str, float]:
        """The flow shift that each stream is trained at, given the default request."""
        return self.model.flow_shifts(request)

    @abstractmethod
    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        """What is wrong with a row's text and image columns. `LATENT` is among the shapes if the row has a clip."""

    def velocity(
        self, dit: Any, latents: Tensor, timesteps: Tensor, rows: Sequence[Row], attention: AttentionFor
    ) -> Tensor:
        """The prediction at float32 [batch, channels, t, h, w] and [batch]. The rows are on the device.

        How often the DiT is called may depend on the batch's size alone, since ranks that share its weights must keep
        in step.
        """
        raise NotImplementedError("a Trainable needs `velocity`, or `velocities` if it has several streams")

    def velocities(
        self, dit: Any, latents: Latents, timesteps: ByStream[Tensor], rows: Sequence[Row], attention: AttentionFor
    ) -> Latents:
        """The same by stream. A model with several overrides this one instead."""
        return ByStream({VIDEO: self.velocity(dit, latents[VIDEO], timesteps[VIDEO], rows, attention)})

    def causality(self) -> Causality | None:
        """None unless the model, with the backend that it was given, can go block by block."""
        return None

    def exported_settings(self, timesteps: Sequence[float] | None) -> Mapping[str, Any]:
        """What a trained model's vcore.json needs. `timesteps` are those of a few-step student's video."""
        if timesteps:
            raise VcoreError("this model has no few-step sampler, so it could not run a distilled student")
        return {}

    def exported_files(self, settings: Mapping[str, Any]) -> Mapping[str, bytes]:
        """Files for other programs, by name, to lie beside a vcore.json of these settings."""
        return {}
