"""Runs a game in the worker, at the pace at which its player sees it.

A message's first byte says what follows: `J` a note in JSON, `F` a frame as a JPEG, and `A`, at the end, the actions as
an .npy file.
"""

import io
import json
import math
import time
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Annotated, Any, TypeVar

import numpy as np
import pydantic
from PIL import Image

from vcore import Pipeline
from vcore.errors import VcoreError
from vcore.live import Live
from vcore.options import Options
from vcore.parallel.groups import Group
from vcore.stage import Frames
from vcore.video import Stream
from vcore_serve.errors import without_paths

PATIENCE, IDLE_SECONDS = 10.0, 300.0
"""A game ends after so many seconds in which the page has no room for a block, or the player touches nothing."""
STOP = b'{"stop": true}'
# For the network and the page, and for a block that is slower than those before it.
_MARGIN_SECONDS, _BLOCKS_REMEMBERED = 0.03, 8
_MOST_TURNS, _MOST_MOVES_AT_ONCE = 2, 256

Kind = TypeVar("Kind", bound=Options)
_Turn = Annotated[float, pydantic.Field(ge=-1e6, le=1e6)]


class Move(Options):
    """`keys` are those held. `mouse` is the move since the last, in frames of a usual turn. `shown` counts frames.

    `at` is the page's own time of a change, which comes back before the first frame that follows from it.
    """

    keys: list[str] | None = None
    mouse: tuple[_Turn, _Turn] = (0, 0)
    at: float | None = None
    shown: pydantic.NonNegativeInt = 0
    stop: bool = False


def parsed(kind: type[Kind], message: bytes) -> Kind:
    try:
        return kind.parse(json.loads(message), "the page's message")
    except (ValueError, RecursionError):
        raise VcoreError("the page's message is not JSON") from None


def note(**values: Any) -> bytes:
    return b"J" + json.dumps(values).encode()


def is_playable(pipe: Pipeline) -> bool:
    return bool((live := pipe.model.live()) and live.keys)


class Pace:
    """When to start a block: as late as leaves none of its frames late, so that it reads the newest keys."""

    def __init__(self, fps: float) -> None:
        self._fps, self._played_until = fps, 0.0
        self._leads: deque[float] = deque(maxlen=_BLOCKS_REMEMBERED)

    @property
    def next_start(self) -> float:
        return self._played_until - max(self._leads, default=0) - _MARGIN_SECONDS

    def add(self, start: float, arrivals: list[float], remembered: bool = True) -> None:
        """A block that began at `start`, by the times at which its frames were ready."""
        ready = max(arrival - number / self._fps for number, arrival in enumerate(arrivals))
        self._played_until = max(self._played_until, ready) + len(arrivals) / self._fps
        self._leads.extend([ready - start] * remembered)


class _Player:
    def __init__(self, connection: Connection, stream: Stream, turn: float | None) -> None:
        self._connection, self._stream, self._turn = connection, stream, turn
        self._pace, self._blocks, self._block, self._sent, self._shown = Pace(stream.settings["fps"]), 0, 1, 0, 0
        self._held: list[str] = []
        self._pressed: dict[str, None] = {}
        self._at: float | None = None
        self._moved, self._touched = np.zeros(2), time.monotonic()
        self.ending: str | None = None

    def tell(self, message: bytes) -> None:
        """A block is finished even if the page has gone, since other ranks are working on it."""
        try:
            self._connection.send_bytes(message)
        except OSError:
            self.ending = "the page has gone"

    def _hear(self, seconds: float) -> bool:
        if not self._connection.poll(max(seconds, 0)):
            return False
        move = parsed(Move, self._connection.recv_bytes())
        if move.keys is not None:
            self._pressed |= dict.fromkeys(key for key in move.keys if key not in self._held)
            self._held = move.keys
            self._stream.send(keys=move.keys)  # An unknown key is refused at once.
        if move.keys or any(move.mouse):
            self._touched = time.monotonic()
        self._moved, self._shown = self._moved + move.mouse, max(self._shown, move.shown)
        self._at = move.at if self._at is None else self._at
        self.ending = "stopped" if move.stop else self.ending
        return True

    def wait(self) -> bool:
        """Until the next block is due and the player has room for it. False once the game is over."""
        while not self.ending and (left := self._pace.next_start - time.monotonic()) > 0:
            self._hear(left)
        deadline, room = time.monotonic() + PATIENCE, self._block + math.ceil(self._stream.settings["fps"] / 2)
        while not self.ending and self._sent - self._shown > room:
            if (left := deadline - time.monotonic()) <= 0:
                self.ending = "the page stopped showing frames"
            self._hear(left)
        for _ in range(_MOST_MOVES_AT_ONCE):
            if not self._hear(0):
                break
        if time.monotonic() - self._touched > IDLE_SECONDS:
            self.ending = f"nothing was touched for {IDLE_SECONDS / 60:g} minutes"
        return not self.ending

    def play_block(self) -> None:
        """A key that was tapped since the last block counts as held, and the mouse's move is spread over the frames."""
        turns = (self._moved / self._block).clip(-_MOST_TURNS, _MOST_TURNS) * (self._turn or 0)
        self._stream.send(keys=[*self._pressed, *self._held], mouse=turns.round(4).tolist())
        self.tell(note(at=self._at))
        self._pressed, self._moved, self._at = {}, np.zeros(2), None
        start, arrivals = time.monotonic(), []
        for frames in _block(self._stream):
            for frame in frames:
                Image.fromarray(frame).save(file := io.BytesIO(), "JPEG", quality=90, subsampling=0)
                self.tell(b"F" + file.getvalue())
                arrivals.append(time.monotonic())
        # The first two blocks load kernels.
        self._pace.add(start, arrivals, remembered=self._blocks >= 2)
        self._blocks, self._block, self._sent = self._blocks + 1, len(arrivals), self._sent + len(arrivals)


def _block(stream: Stream) -> Iterator[Frames]:
    """A block's chunks. The actions grow by a whole block as it begins."""
    done = len(stream.outputs.get("actions", ()))
    for frames in stream:
        yield frames
        if (done := done + len(frames)) >= len(stream.outputs["actions"]):
            return


def _opening(connection: Connection | None) -> dict[str, Any] | None:
    assert connection
    try:
        connection.send_bytes(note())
        if not connection.poll(PATIENCE):
            return None
        return {**json.loads(connection.recv_bytes()), "image": connection.recv_bytes() or None}
    except (EOFError, OSError):
        return None


def _lead(connection: Connection, stream: Stream, live: Live, world: Group) -> None:
    def goes_on() -> bool:
        """The other ranks must learn of the end, whatever brings it."""
        try:
            return player.wait()
        except VcoreError as error:
            player.ending = str(error)
        except (EOFError, OSError):
            player.ending = "the page has gone"
        return False

    player, about = _Player(connection, stream, live.mouse), ("fps", "height", "width", "seed")
    player.tell(note(game={name: stream.settings[name] for name in about} | {"keys": live.keys, "mouse": live.mouse}))
    while world.by_first(goes_on):
        player.play_block()
    if "actions" in stream.outputs:
        np.save(file := io.BytesIO(), np.asarray(stream.outputs["actions"]))
        player.tell(b"A" + file.getvalue())
    player.tell(note(end=player.ending))
    # Closing with moves unread would reset the connection, and lose those last messages.
    with suppress(EOFError, OSError):
        deadline = time.monotonic() + PATIENCE
        while (left := deadline - time.monotonic()) > 0 and connection.poll(left):
            connection.recv_bytes()


def session(pipe: Pipeline, connection: Connection | None, world: Group) -> None:
    """See `vcore_serve.loans`."""
    if not (settings := world.by_first(lambda: _opening(connection))) or not (live := pipe.model.live()):
        return
    try:
        stream = pipe.stream(**settings, endless=True)
    except VcoreError as error:
        if connection:
            connection.send_bytes(note(error=without_paths(str(error))))
        return
    with stream:
        if connection:
            _lead(connection, stream, live, world)
        else:
            while world.by_first(bool):
                deque(_block(stream), maxlen=0)
