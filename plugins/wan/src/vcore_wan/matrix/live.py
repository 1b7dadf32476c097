"""A game that is being played: what a player can send, and the record of it."""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import pydantic
import torch
from numpy.typing import NDArray
from torch import Tensor

from vcore.options import Options
from vcore.request import Request
from vcore_wan.causal.live import Blockwise
from vcore_wan.matrix.actions import MAX_VALUE
from vcore_wan.matrix.controls import TURN, Controls
from vcore_wan.matrix.spec import GameSpec

_Move = Annotated[float, pydantic.Field(ge=-MAX_VALUE, le=MAX_VALUE)]


class _Sent(Options):
    keys: list[str] | str = []
    mouse: tuple[_Move, _Move] = (0, 0)


class GameLive(Blockwise):
    def __init__(self, spec: GameSpec) -> None:
        assert spec.blocks
        super().__init__(spec.blocks, spec.vae.time_stride)
        self._controls = Controls.of(spec.actions)
        self.keys, self.mouse = self._controls.keyboard, TURN if self._controls.has_mouse else None

    def endless(self, request: Request) -> Request:
        return super().endless(request).model_copy(update={"noise": "block"})

    def parse(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        sent = _Sent.parse(inputs, "send")
        words = sent.keys.replace("+", " ").split() if isinstance(sent.keys, str) else sent.keys
        parsed = {"keys": [self._controls.key(word) for word in words], "mouse": sent.mouse}
        self._controls.row(mouse=sent.mouse)
        return {name: parsed[name] for name in inputs}


class Tape:
    """The actions of a game so far, as an array of [frames, columns]. It grows only when they change.

    They are those of the `script` until something is sent. What is sent is held until it is sent again.
    """

    def __init__(self, controls: Controls, script: Tensor | None) -> None:
        self._controls, self._script, self._frames = controls, script, 0
        self._held: dict[str, Any] = {}
        self._changes: list[tuple[int, list[float]]] = []

    def __len__(self) -> int:
        return self._frames

    def extend(self, frames: int, sent: Mapping[str, Any]) -> None:
        """Up to so many frames in all."""
        self._held |= sent
        row = self._controls.row(**self._held)
        if sent and (not self._changes or row != self._changes[-1][1]):
            self._changes.append((self._frames, row))
        self._frames = frames

    def rows(self, frames: range) -> Tensor:
        rows, end = self._controls.padded(self._script, frames), len(frames)
        for first, row in reversed(self._changes):
            rows[(start := max(first - frames.start, 0)) : end] = torch.tensor(row)
            if not (end := start):
                break
        return rows

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.rows(range(len(self))).numpy(), dtype)
