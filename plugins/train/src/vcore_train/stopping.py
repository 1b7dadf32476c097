"""Reasons for which a run saves and stops at the end of its step, instead of dying in the middle of it."""

import errno
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO

from vcore.errors import VcoreError

Stop = int | VcoreError
"""A signal's number, or a failure beside the training itself."""
Stops = list[Stop]
_SIGPIPE = 13  # Windows has no name for it.


@contextmanager
def stopping_on_error(stops: Stops) -> Iterator[None]:
    try:
        yield
    except VcoreError as error:
        stops.append(error)


class _Stream:
    """Stands in for stdout or stderr, so that no message, warning or progress bar can fail."""

    def __init__(self, stream: TextIO, name: str, stops: Stops) -> None:
        self._stream, self._name, self._stops = stream, name, stops

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._surviving():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._surviving():
            self._stream.flush()

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if isinstance(error, BrokenPipeError):
                self._stops.append(_SIGPIPE)
            elif error.errno != errno.EIO:  # If a terminal has gone, its SIGHUP decides, which may be ignored.
                self._stops.append(VcoreError(f"cannot write to {self._name}: {error.strerror}"))
            # What is left in the buffer would fail again as the process ends.
            with suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def surviving_lost_output(stops: Stops) -> Iterator[None]:
    """A closed pipe or a full disk behind stdout or stderr is noted in `stops`, and the text is dropped."""
    with redirect_stdout(_Stream(sys.stdout, "stdout", stops)), redirect_stderr(_Stream(sys.stderr, "stderr", stops)):
        yield
