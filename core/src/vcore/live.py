"""What a model that goes block by block adds, so that its streams can be steered and need not end."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from vcore.request import Request

__all__ = ["Live"]


class Live(ABC):
    """Its stages read `Run.endless`, and `Run.received` before each block."""

    keys: Mapping[str, Sequence[str]] = {}
    """If it is a game, the names that `send(keys=[...])` takes, each with the keyboard's keys that stand for it."""
    mouse: float | None = None
    """If it takes `send(mouse=(pitch, yaw))`, the size of a usual turn. Up and right are positive."""

    @abstractmethod
    def endless(self, request: Request) -> Request:
        """The request that a stream without end is planned for. Refuse one that cannot go on for ever."""

    @abstractmethod
    def parse(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """The keywords of `Stream.send`, checked in the sender's thread, as the stages will receive them."""
