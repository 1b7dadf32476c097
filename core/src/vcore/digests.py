"""SHA-256 digests of whole files, remembered so that an unchanged file is read only once."""

import hashlib
import os
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from vcore.errors import VcoreError
from vcore.files import atomic_write, cache_folder

__all__ = ["file_digest", "file_digests"]

_LEAST_BYTES_TO_REMEMBER = 64 << 10
# Some file systems keep times to two seconds, so a younger file could change again without getting a new time.
_LEAST_AGE_SECONDS = 2


def _stamp(status: os.stat_result) -> str:
    """A program can restore a file's modification time, but not its change time."""
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"


def stamp(path: Path) -> str | None:
    """Changes whenever the file does."""
    return _stamp(path.stat()) if os.path.isfile(path) else None  # noqa: PTH113 (pathlib's raises for a long name)


def _digest(path: Path) -> str:
    status, note = path.stat(), cache_folder() / "digests" / hashlib.sha256(bytes(path)).hexdigest()
    with suppress(OSError, ValueError):
        noted, digest = note.read_text("ascii").split("\n")
        if noted == _stamp(status):
            return digest
    settled = time.time() - status.st_ctime > _LEAST_AGE_SECONDS
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    if settled and status.st_size >= _LEAST_BYTES_TO_REMEMBER:
        with suppress(VcoreError), atomic_write(note, overwrite=True) as partial:
            partial.write_text(f"{_stamp(status)}\n{digest}", "ascii")
    return digest


def file_digest(path: Path) -> str:
    """What `sha256sum` prints."""
    try:
        return _digest(path.resolve())
    except OSError as error:
        raise VcoreError(f"cannot read {path}: {error.strerror}") from None


def file_digests(paths: Iterable[Path]) -> list[str]:
    """The same for many files, several at a time."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(file_digest, paths))
