"""What a model family adds so that any trainer can prepare its data and train its DiT."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor

from vcore.attention import Attention
from vcore.errors import Problem, VcoreError
from vcore.options import Configurable, Options
from vcore.parts import Part
from vcore.runtime import Runtime

if TYPE_CHECKING:
    from vcore.model import Model

__all__ = [
    "LATENT",
    "STATES",
    "STATE_TIMESTEPS",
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
Row = Mapping[str, Tensor]
"""One sample's tensors by column, with no batch dimension. Columns take FastVideo's names where it has any."""
Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Encoders:
    """Loaded parts by name, and the device that they are on."""

    parts: Mapping[str, Any]
    runtime: Runtime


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
    """The parts that `encode_text`, `encode_video` and `encode_image` take."""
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

    def encode_actions(self, file: Path, frames: Sequence[int], fps: float) -> Row:
        """What a player did in a clip. `frames` are its frames' numbers in their video, which has `fps` a second."""
        raise VcoreError("this model takes no actions")

    def normalise(self, latents: Tensor) -> Tensor:
        """From the result of `encode_video`, with or without a batch dimension, to what the DiT works on."""
        return latents

    @abstractmethod
    def check_row(self, shapes: Shapes) -> Iterator[Problem]:
        """What is wrong with a row's text and image columns. `LATENT` is among the shapes if the row has a clip."""

    @abstractmethod
    def velocity(
        self, dit: Any, latents: Tensor, timesteps: Tensor, rows: Sequence[Row], attention: Callable[[int], Attention]
    ) -> Tensor:
        """The prediction at float32 [batch, channels, t, h, w] and [batch]. The rows are on the device.

        `attention` gives a fresh handle for a number of joint text tokens. How often the DiT is called may depend on
        the batch's size alone, since ranks that share its weights must keep in step.
        """

    def causality(self) -> Causality | None:
        """None unless the model, with the backend that it was given, can go block by block."""
        return None

    def exported_settings(self, timesteps: Sequence[float] | None) -> Mapping[str, Any]:
        """What a trained model's vcore.json needs. `timesteps` are a few-step student's, which adds noise between."""
        if timesteps:
            raise VcoreError("this model has no few-step sampler, so it could not run a distilled student")
        return {}
