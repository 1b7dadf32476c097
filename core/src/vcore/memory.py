"""What a trainer needs to fit a DiT on a device: how much room there is, and ways to hold frozen weights in less."""

from typing import Protocol, runtime_checkable

from vcore._engine.loading import footprint
from vcore._engine.memory import gib, host_room, limited, overhead, parse_size, room
from vcore._engine.offloading import HostMemory, Offloaded
from vcore._engine.registry import make
from vcore.errors import VcoreError
from vcore.transform import Transform

__all__ = [
    "HostMemory",
    "Offloaded",
    "Packs",
    "footprint",
    "gib",
    "host_room",
    "limited",
    "overhead",
    "packer",
    "parse_size",
    "room",
]


@runtime_checkable
class Packs(Protocol):
    """A quantiser that can also hold the frozen base of a LoRA in training."""

    def weights_only(self) -> Transform:
        """It leaves `Adaptable` layers, whose `weight` is widened at each reading. It runs on any device."""


def packer(name: str) -> Transform:
    """The installed quantiser of that name, for weights alone."""
    if not isinstance(quantiser := make("transform", name, None), Packs):
        raise VcoreError(f"the transform {name} cannot hold a frozen base for training")
    return quantiser.weights_only()
