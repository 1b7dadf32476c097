"""Prints messages, which may hold a user's text, as text."""

import logging
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TextIO

from vcore import parallel

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(message: str, file: TextIO | None = None, on_every_rank: bool = False) -> None:
    """Write to stderr by default, spelling out control characters and whatever the terminal cannot encode."""
    if parallel.rank() and not on_every_rank:
        return
    file = file or sys.stderr
    message = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], message)
    encoding = getattr(file, "encoding", None) or "utf-8"
    print(message.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)


def show(message: str) -> None:
    """A command's result, on stdout."""
    say(message, sys.stdout)


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # A prompts file would repeat one warning for every row.
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            say(f"warning: {message}")


@contextmanager
def showing_log() -> Iterator[None]:
    log, handler = logging.getLogger("vcore"), _Handler()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
