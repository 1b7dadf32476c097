"""The model interface: one family of checkpoints."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from vcore.attention import AttentionBackend, Geometry
from vcore.checkpoint import Checkpoint
from vcore.errors import Problem, VcoreError
from vcore.latents import VIDEO
from vcore.live import Live
from vcore.media.product import Product
from vcore.options import Configurable, Options
from vcore.parts import Part
from vcore.request import Request
from vcore.runtime import Runtime
from vcore.stage import Stage
from vcore.trainable import Trainable

__all__ = ["Model", "Preset", "SizeRule"]


@dataclass(frozen=True)
class SizeRule:
    """Sides are multiples of `side`, and frame counts are `first_frames` plus a multiple of `frames`."""

    side: int
    frames: int
    first_frames: int = 1

    def check(self, request: Request) -> Iterator[Problem]:
        for name, least, step in (
            ("height", self.side, self.side),
            ("width", self.side, self.side),
            ("num_frames", self.first_frames, self.frames),
        ):
            value = getattr(request, name)
            below = value - (value - least) % step
            if value != below or value < least:
                nearest = f"{below} or {below + step}" if below >= least else str(least)
                rule = f"a multiple of {step}" if least == step else f"{least} plus a multiple of {step}"
                yield Problem(name, f"{rule} (the nearest: {nearest})", str(value))

    def nearest_frames(self, count: float) -> int:
        return self.first_frames + self.frames * max(round((count - self.first_frames) / self.frames), 0)

    def fit(self, area: int, aspect: float) -> tuple[int, int]:
        """The valid height and width nearest to `area` pixels at `aspect`, which is width over height."""
        height, width = (max(round(math.sqrt(area * ratio) / self.side), 1) for ratio in (1 / aspect, aspect))
        return height * self.side, width * self.side


@dataclass(frozen=True)
class Preset:
    """What a checkpoint's publisher recommends. `settings` holds defaults for the request.

    `attention_options` holds defaults by backend, and `cache_options` published sets by step cache, the usual first.
    A preset that is `only_by_name` is taken for its hub ids and on request, and never guessed for a folder.
    """

    name: str
    settings: Mapping[str, Any]
    hub_ids: tuple[str, ...] = ()
    attention_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    cache_options: Mapping[str, Sequence[Mapping[str, Any]]] = field(default_factory=dict)
    only_by_name: bool = False


class Model(Configurable, ABC):
    """Made from a checkpoint's configuration files alone; no weights are read until its parts load."""

    request_type: ClassVar[type[Request]] = Request
    cache_signals: ClassVar[tuple[str, ...]] = ()
    """The names of the signals that the DiT passes to `Attention.through`."""
    trainable_type: ClassVar[type[Trainable] | None] = None
    product_type: ClassVar[type[Product] | None] = None
    """What it makes, if its frames only show that."""
    crops_image: ClassVar[bool] = False
    """Whether an image is cropped to the default size. Otherwise the size follows the image's shape."""

    def __init__(self, checkpoint: Checkpoint, options: Options | None = None) -> None:
        super().__init__(options)
        self.checkpoint = checkpoint

    @classmethod
    @abstractmethod
    def recognises(cls, checkpoint: Checkpoint) -> bool:
        """Judge by the files, never by the folder's name."""

    @property
    @abstractmethod
    def size_rule(self) -> SizeRule: ...

    @property
    def takes_image(self) -> Literal["never", "optionally", "always"]:
        return "never"

    @property
    def follows_video(self) -> bool:
        """Whether `video` is an input of the network, so that sampling starts from it only if `strength` is given."""
        return False

    @abstractmethod
    def presets(self) -> Sequence[Preset]:
        """The presets that fit this checkpoint, the base one first."""

    def checkpoint_settings(self) -> Mapping[str, Any]:
        """Defaults that the checkpoint's own files give, such as its scheduler's shift."""
        return {}

    def default_sampler(self) -> str:
        """The sampler that the checkpoint's own files call for."""
        return "euler"

    def scheduler_sigmas(self, steps: int) -> Sequence[float] | None:
        """The noise levels that its pipeline hands to a diffusers scheduler, or None to leave them to that."""
        return None

    def sampler_settings(self, sampler: str) -> Mapping[str, Any]:
        """The defaults that come with a sampler, such as a few-step one's timesteps."""
        return {}

    def checkpoint_attention(self) -> str | None:
        """The backend that the checkpoint was trained for, if its tensors show one."""
        return None

    def required_attention(self) -> str | None:
        """The backend without which its sampler cannot work. It outranks the one in vcore.json."""
        return None

    def use_attention(self, backend: AttentionBackend) -> None:
        """Told once which backend was chosen. Refuse one that the sampler cannot work with."""

    def merge_settings(self, layers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        """Combine settings from the lowest default up to the user's. Override where one setting implies another."""
        return {name: value for layer in layers for name, value in layer.items()}

    def check(self, request: Request) -> Iterable[Problem]:
        """What is wrong with a request, beyond its size and image."""
        return ()

    @abstractmethod
    def latent_shape(self, request: Request) -> tuple[int, ...]:
        """The shape of `video.latents`."""

    def latent_shapes(self, request: Request) -> Mapping[str, tuple[int, ...]]:
        """By stream. A model with sound adds its "audio"."""
        return {VIDEO: self.latent_shape(request)}

    def flow_shifts(self, request: Request) -> Mapping[str, float]:
        """By stream."""
        return dict.fromkeys(self.latent_shapes(request), request.flow_shift or 1)

    @abstractmethod
    def geometry(self, request: Request) -> Geometry: ...

    def request_for(self, shape: Sequence[int], usual: Request) -> Request:
        """The usual request at the size whose latents have this shape."""
        own, shape = self.latent_shape(usual), tuple(shape)
        if len(shape) != 5 or shape[:2] != own[:2] or not all(shape):
            raise VcoreError(f"this model's latents are floats of [1, {own[1]}, frames, height, width], not {[*shape]}")
        sides = {"height": usual.height // own[3] * shape[3], "width": usual.width // own[4] * shape[4]}
        for frames in range(1, 32 * shape[2]):
            request = usual.model_copy(update={**sides, "num_frames": frames})
            if not any(self.size_rule.check(request)) and self.latent_shape(request) == shape:
                return request
        raise VcoreError(f"no video of this model has latents of the shape {list(shape)}")

    def live(self) -> Live | None:
        """None unless it makes a clip block by block."""
        return None

    def trainable(self, options: Mapping[str, Any] | None = None) -> Trainable:
        if self.trainable_type is None:
            raise VcoreError(f"the plugin that runs {self.checkpoint.name} does not support training")
        return self.trainable_type(self, self.trainable_type.options_type.parse(options, "conditioning"))

    def working_memory(self, request: Request, runtime: Runtime) -> Mapping[str, int]:
        """Roughly the most bytes that each part needs on the device beside its weights, while it runs on fused kernels.

        Placement rests on these. A DiT that is not listed is estimated from its geometry, and other parts as small.
        """
        return {}

    @abstractmethod
    def parts(self, runtime: Runtime) -> Mapping[str, Part]:
        """Fresh parts, by the names that stages use. This is called under the meta device."""

    @abstractmethod
    def stages(self) -> list[Stage]:
        """From the request to `FRAMES`, usually through `vcore.sampling.Denoise`."""
