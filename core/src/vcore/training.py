"""The training-method interface. A method names its networks and turns a batch into losses; a trainer does the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import Tensor

from vcore.options import Configurable

__all__ = ["Batch", "Loss", "Network", "Role", "TrainingMethod"]


@dataclass(frozen=True)
class Role:
    """One copy of the model's DiT. A trainable role gets its own optimiser."""

    trainable: bool = True
    exported: bool = False
    attention: str | None = None


@dataclass(frozen=True)
class Batch:
    """`latents` are clean and normalised, [batch, channels, frames, height, width], or None for prompts alone.

    `condition` is in the model's own type. `generators` holds one a sample, seeded from the run's seed, the step and
    the sample's global index, so that a result does not depend on how the batch is split.
    """

    step: int
    latents: Tensor | None
    condition: Any
    generators: tuple[torch.Generator, ...]


class Network(Protocol):
    def __call__(self, latents: Tensor, timesteps: Tensor, condition: Any) -> Tensor:
        """The predicted velocity, shaped as `latents`."""


@dataclass(frozen=True)
class Loss:
    role: str
    value: Tensor
    metrics: Mapping[str, Tensor] = field(default_factory=dict)


class TrainingMethod(Configurable, ABC):
    @abstractmethod
    def roles(self) -> Mapping[str, Role]:
        """The networks by name, such as student, teacher and critic."""

    @abstractmethod
    def losses(self, networks: Mapping[str, Network], batch: Batch) -> Iterator[Loss]:
        """Yield each loss in turn; its backward pass runs before the next is computed."""
