"""The training-method interface. A method names its networks and turns a batch into losses; a trainer does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol, Self, TypeVar, runtime_checkable

import torch
from torch import Tensor, nn

from vcore._engine.registry import make
from vcore.attention import AttentionBackend
from vcore.errors import VcoreError
from vcore.latents import VIDEO, ByStream, Latents
from vcore.latents import shift_sigma as shifted
from vcore.options import Configurable
from vcore.request import Request

__all__ = [
    "Batch",
    "CausalNetwork",
    "Loss",
    "Network",
    "PartNetwork",
    "Role",
    "Rollout",
    "Simulated",
    "StepwiseBackend",
    "Task",
    "TrainingMethod",
    "make_method",
    "make_simulated",
    "noise_level",
    "shifted",
]

T = TypeVar("T")
Predicted = TypeVar("Predicted", Tensor, Latents)
_THREADS = ThreadPoolExecutor(8)  # They start when they are first needed.


@dataclass(frozen=True)
class Role:
    """One copy of the model's DiT. A trainable role gets its own optimiser. `attention` None means the run's.

    `part` names another of the model's parts to take the DiT's place, such as a VAE. It is a `vcore.parts.DiT` too.
    """

    trainable: bool = True
    exported: bool = False
    attention: str | None = None
    part: str | None = None


@dataclass(frozen=True)
class Task:
    """What a method learns of the model before training.

    `defaults` is its default request, or the first frozen role's if there is one. `timesteps` are the least and the
    most at which the DiT in training is used. `timesteps_by_frame` says whether networks also take timesteps of
    [batch, frames]. If the exported role is a `CausalNetwork`, `blocks` cuts a number of latent frames into its blocks.
    """

    defaults: Request
    timesteps: tuple[float, float] = (0, 1000)
    timesteps_by_frame: bool = False
    blocks: Callable[[int], Sequence[range]] | None = None
    shifts: Mapping[str, float] = field(default_factory=lambda: {VIDEO: 1})
    """The flow shift of each of the model's streams."""
    experts: Mapping[str, Mapping[str, tuple[float, float]]] = field(default_factory=dict)
    """For each role of several DiTs, their networks' names and timesteps, from the noisiest down."""
    renoises: bool = True
    """Whether the model's few-step sampler adds fresh noise to each prediction. If not, it takes Euler steps."""

    def networks_of(self, role: str) -> Mapping[str, tuple[float, float]]:
        """Their names and timesteps. A timestep on a boundary belongs to the noisier network."""
        return self.experts.get(role, {role: self.timesteps})

    def by_stream(self, timesteps: Tensor) -> ByStream[Tensor]:
        """Each stream's timesteps at the moment when the video has these."""
        ratios = ByStream(self.shifts) / self.shifts[VIDEO]
        return ratios.map(lambda ratio: timesteps if ratio == 1 else 1000 * shifted(timesteps / 1000, ratio))


@dataclass(frozen=True)
class Batch:
    """`latents` are the video's, clean and normalised, [batch, channels, frames, height, width], or None for prompts.

    `condition` is in the model's own type, and `negative` is the same with the method's negative prompt. `generators`
    holds one a sample, seeded from the run's seed, the step and the sample's global index, so that a result does not
    depend on how the batch is split. `shared` is seeded from the run's seed and the step alone, for choices that must
    be alike in all its parts. Steps count from 1.
    """

    step: int
    latents: Tensor | None
    condition: Any
    generators: tuple[torch.Generator, ...]
    shared: torch.Generator = field(default_factory=torch.Generator)
    negative: Any = None
    shape: tuple[int, ...] = ()
    """That of one sample's latents, with or without clips."""
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    columns: Sequence[Mapping[str, Tensor]] = ()
    """For each sample, the method's `columns`. They are on the host, since a method may want little of them."""
    others: Mapping[str, Tensor] = field(default_factory=dict)
    """The clean latents of further streams, such as audio."""
    other_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)

    @property
    def streams(self) -> Latents:
        """The clean latents of every stream, for a method that `needs_clips`."""
        assert self.latents is not None
        return ByStream({VIDEO: self.latents, **self.others})

    def noises(self) -> Latents:
        """Fresh noise for every stream."""
        return ByStream({VIDEO: self.noise(), **ByStream(self.other_shapes).map(self._normal)})

    def noise(self) -> Tensor:
        """Fresh noise in the latents' shape. It is drawn on the CPU, and so is the same on every device."""
        return self._normal(self.shape if self.latents is None else self.latents.shape[1:])

    def _normal(self, shape: Sequence[int]) -> Tensor:
        noise = torch.empty(len(self.generators), *shape, pin_memory=self.device.type == "cuda")
        # Samples that share a generator must draw in order.
        apart = self.device.type != "cpu" and len(set(map(id, self.generators))) == len(noise) > 1
        list((_THREADS.map if apart else map)(lambda x, own: x.normal_(generator=own), noise, self.generators))
        return noise.to(self.device, non_blocking=True)

    def uniform(self, *shape: int) -> Tensor:
        """Float64 [batch, *shape] from 0 up to 1, on the CPU."""
        return torch.stack([torch.rand(shape, generator=g, dtype=torch.float64) for g in self.generators])


class Network(Protocol):
    def __call__(self, latents: Predicted, timesteps: Predicted, condition: Any) -> Predicted:
        """The predicted velocity, noise minus clean, shaped as `latents`. Timesteps fall from 1000 at noise to 0.

        Both are given by stream. For a model with video alone they may be plain tensors.
        """


class PartNetwork(Network, Protocol):
    def apply(self, function: Callable[[Any], T]) -> T:
        """The function's result for the role's module, which has the weights of training during the call."""


class Rollout(Protocol):
    def __call__(self, latents: Predicted, timesteps: Predicted, first_frame: int) -> Predicted:
        """The velocity for one block. It sees each earlier block as that block's last call without gradients had it."""


class CausalNetwork(Network, Protocol):
    def rollout(self, condition: Any) -> Rollout:
        """Starts a clip, whose blocks are then given in order."""


@runtime_checkable
class StepwiseBackend(Protocol):
    """An attention backend that may attend differently at each of a sampler's steps. Training has no such steps."""

    def for_training(self) -> AttentionBackend:
        """The backend to train under and to export, which attends alike at every step. Refuse options that cannot."""


@runtime_checkable
class Simulated(Protocol):
    """A quantiser that a DiT can be trained for."""

    def simulate(self, block: nn.Module, groups: Iterable[Sequence[str]]) -> Sequence[str]:
        """Make a block's layers round as they will in use, while gradients pass. Returns those weights' names.

        Each group names parameters that lie in one stored tensor.
        """

    def stored(self, name: str, weight: Tensor, largest: Tensor) -> Mapping[str, Tensor]:
        """What takes such a weight's place in a file. `largest` is the largest magnitude in its group."""


@dataclass(frozen=True)
class Loss:
    """`role` names a network. `value` and `metrics` are means over the batch. `previews` are latents of video."""

    role: str
    value: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)
    previews: Mapping[str, Tensor] = field(default_factory=dict)

    @classmethod
    def summed(cls, role: str, streams: Mapping[str, Tensor], previews: Mapping[str, Tensor]) -> Self:
        """Of each stream's own loss. If there are several, each is also logged."""
        metrics = {f"{name}_loss": value for name, value in streams.items() if len(streams) > 1}
        return cls(role, torch.stack(list(streams.values())).sum(), metrics, previews)


class TrainingMethod(Configurable, ABC):
    """It keeps nothing from one step to the next, so that a run resumes exactly."""

    needs_clips = True
    takes_streams = False
    """Whether it reads `Batch.streams` and `noises`, and so can train a model with sound."""
    takes_experts = False
    """Whether it reads `Task.networks_of`, and so can train all of a model's DiTs in one run."""
    columns: Sequence[str] = ()
    """Further tensors of the data that it reads, such as `vcore.trainable.STATES`."""
    negative_prompt: str | None = None
    """The prompt of `Batch.negative`, if the method needs one."""
    few_steps: Sequence[float] | None = None
    """If the exported role learns to sample in a few steps, their timesteps."""
    block_wise = False
    """Whether it learns to take those steps on one block after another."""

    def prepare(self, task: Task) -> None:
        """Called once, before weights load. Refuse a task that does not suit, and set the attributes above."""

    def check(self, shape: tuple[int, ...], columns: Mapping[str, Tensor]) -> None:
        """Refuse data that does not suit. Called before weights load, on one row of each set and shape."""

    @abstractmethod
    def roles(self) -> Mapping[str, Role]:
        """The networks by name, such as student, teacher and critic. Exactly one is exported."""

    @abstractmethod
    def losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        """Yield each loss in turn; its backward pass and its role's update run before the next is computed.

        A step's batch may come in parts. Which networks are called and which losses are yielded may depend only on
        `batch.step` and `batch.shared`.
        """


def make_method(name: str, options: Mapping[str, Any] | None = None) -> TrainingMethod:
    """The installed method of that name."""
    return make("training method", name, options)


def make_simulated(name: str, options: Mapping[str, Any] | None = None) -> Simulated:
    """The installed quantiser of that name."""
    if not isinstance(made := make("transform", name, options), Simulated):
        raise VcoreError(f"a model cannot be trained for the transform {name}")
    return made


def noise_level(timesteps: Tensor, like: Tensor | None = None) -> Tensor:
    """From [batch] or [batch, frames] to the share of noise, shaped to scale a video's latents, or those `like`."""
    return timesteps.view(len(timesteps), 1, -1, *[1] * (2 if like is None else like.ndim - 3)) / 1000
