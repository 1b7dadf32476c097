"""Prints messages, which may hold a user's text, as text."""

import errno
import logging
import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

from vcore import parallel
from vcore.errors import VcoreError

_CONTROLS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def say(message: str, file: TextIO | None = None, on_every_rank: bool = False) -> None:
    """Write to stderr by default, spelling out control characters and whatever the terminal cannot encode."""
    if parallel.rank() and not on_every_rank:
        return
    file = file or sys.stderr
    message = _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], message)
    encoding = getattr(file, "encoding", None) or "utf-8"
    try:
        print(message.encode(encoding, "backslashreplace").decode(encoding), file=file, flush=True)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise VcoreError(f"cannot write to {'stdout' if file is sys.stdout else 'stderr'}: {error.strerror}") from error


def show(message: str) -> None:
    """A command's result, on stdout."""
    say(message, sys.stdout)


def try_to_say(message: str, on_every_rank: bool = False) -> None:
    """For a line that is not worth ending the work for, or that reports its end."""
    with suppress(VcoreError, BrokenPipeError):
        say(message, on_every_rank=on_every_rank)


def plain_message(error: Exception) -> str | None:
    """What to tell the user, or None for a bug, which needs its traceback."""
    # Help texts and plugins write without `say`.
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
        return f"cannot write {error.filename or 'the output'}: {error.strerror}"
    return str(error) if isinstance(error, VcoreError) else None


def drop_unwritable_output() -> None:
    """Python flushes stdout and stderr as it exits, and would report a failure again with a traceback."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class _Handler(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._said: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        # A prompts file would repeat one warning for every row.
        if (message := record.getMessage()) not in self._said:
            self._said.add(message)
            try_to_say(f"warning: {message}")


@contextmanager
def showing_log() -> Iterator[None]:
    log, handler = logging.getLogger("vcore"), _Handler()
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
