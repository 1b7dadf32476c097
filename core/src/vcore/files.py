"""Reads text as people save it, and writes files whole or not at all."""

import gzip
import json
import os
import re
import secrets
import shutil
import tempfile
import unicodedata
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from vcore.errors import VcoreError

__all__ = [
    "LFS_ADVICE",
    "LFS_POINTER",
    "atomic_folder",
    "atomic_write",
    "cache_folder",
    "check_version",
    "check_writable",
    "read_json",
    "read_text",
    "user_path",
]

MAX_TEXT_BYTES = 64 << 20
LFS_POINTER = b"version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository"
_NEWLINE = re.compile(r"\r\r\n|\r\n?|\n")


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. `~name` stays as it is unless there is such a user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (pathlib's raises)


def beside(folder: Path, name: object) -> Path:
    """The file that a text names, perhaps with Windows' backslashes, or with accents stored as another system does."""
    slashed = str(name).replace("\\", "/")
    spellings = str(name), slashed, unicodedata.normalize("NFC", slashed), unicodedata.normalize("NFD", slashed)
    files = [folder / user_path(spelling) for spelling in spellings]
    return next(filter(os.path.lexists, files), files[1])


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "vcore")
    return Path(os.environ.get("VCORE_CACHE_DIR") or home)


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32 text, gzipped or not, without byte-order marks and with `\\n` newlines."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if data.startswith(b"\x1f\x8b"):
            with gzip.open(path) as unpacked:
                data = unpacked.read(MAX_TEXT_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise VcoreError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_TEXT_BYTES:
        raise VcoreError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for text files")
    if data.startswith(LFS_POINTER):
        raise VcoreError(f"{path} {LFS_ADVICE}")
    try:
        text = _NEWLINE.sub("\n", data.decode(json.detect_encoding(data)))
    except UnicodeDecodeError as error:
        line = len(_NEWLINE.split(error.object[: error.start].decode(error.encoding)))
        found = f"the byte 0x{error.object[error.start]:02X} is not {error.encoding.upper()}"
        raise VcoreError(f"{path}, line {line}: {found}. Save the file as UTF-8") from None
    # One stray NUL at the start would make UTF-8 pass for UTF-16.
    if "\0" in text or (0 in data[:2] and data.count(0) == 1):
        line = text.count("\n", 0, max(text.find("\0"), 0)) + 1
        raise VcoreError(f"{path}: line {line} holds a NUL character. Save the file as UTF-8 text")
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def unique_keys(pairs: Iterable[tuple[str, Any]], where: object) -> dict[str, Any]:
    """As `dict`, but refuses a key with two different values."""
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values and repr(values[key]) != repr(value):
            raise VcoreError(f"{where} gives {key} twice, as {values[key]!r:.40} and {value!r:.40}. Keep one")
        values[key] = value
    return values


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    where = path if "\n" in text else f"{path}, line {first_line}"
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: unique_keys(pairs, where))
    except json.JSONDecodeError as error:
        raise VcoreError(f"{path}, line {first_line + error.lineno - 1}: not valid JSON: {error.msg}") from None
    except (RecursionError, ValueError) as error:
        raise VcoreError(f"{path}: not valid JSON: {error}") from None


def read_json(path: Path) -> dict[str, Any]:
    """A file that holds one JSON object."""
    if not isinstance(value := parse_json(read_text(path), path), dict):
        raise VcoreError(f"{path} must hold a JSON object, not {type(value).__name__}")
    return value


def check_version(found: object, version: object, path: Path) -> None:
    """Refuse a stored format of another version."""
    if found != version:
        raise VcoreError(f"{path} is of version {found!r:.20}, and this vcore reads version {version}")


def _exists(path: Path) -> VcoreError:
    return VcoreError(f"{path} already exists. Choose another name, or pass --overwrite (overwrite=True)")


def check_writable(path: Path, overwrite: bool = False) -> None:
    """Fail now if `atomic_write` would fail later. Leaves nothing behind."""
    try:
        if path.exists() and not path.is_file():
            raise VcoreError(f"cannot write {path}: it is not a regular file")
        if os.path.lexists(path) and not overwrite:
            raise _exists(path)
        with tempfile.TemporaryFile(dir=next(folder for folder in path.absolute().parents if folder.exists())):
            pass
    except OSError as error:
        raise VcoreError(f"cannot write {path}: {error.strerror}") from None


@contextmanager
def atomic_write(path: Path, overwrite: bool = False) -> Iterator[Path]:
    """Yield a temporary path that becomes `path` if the block succeeds, and vanishes otherwise."""
    check_writable(path, overwrite)
    partial = path.with_name(f".vcore-{secrets.token_hex(6)}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        if os.path.lexists(path) and not overwrite:
            kept = partial.replace(path.with_name(f"{path.stem[:100]}-{secrets.token_hex(3)}{path.suffix}"))
            raise VcoreError(f"{path} appeared while it was being written. The new file is {kept}")
        partial.replace(path)
    except OSError as error:
        raise VcoreError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        partial.unlink(missing_ok=True)


def check_replaceable(folder: Path, overwrite: bool, ours: Collection[str] | None = None) -> bool:
    """Whether a folder has contents. Fails if `atomic_folder` would not replace them."""
    try:
        names = [entry.name for entry in folder.iterdir()] if os.path.lexists(folder) else []
    except OSError as error:
        raise VcoreError(f"cannot write {folder}: {error.strerror or error}") from error
    if names and not overwrite:
        raise _exists(folder)
    if ours is not None and (others := sorted(set(names) - set(ours))):
        raise VcoreError(f"{folder} holds other files, such as {others[0]}, and is not replaced. Choose another name")
    return bool(names)


@contextmanager
def atomic_folder(path: Path, overwrite: bool = False, ours: Collection[str] | None = None) -> Iterator[Path]:
    """As `atomic_write`, for a folder. One that holds anything but the names in `ours` is never replaced."""
    path = path.absolute()
    partial, old = (path.with_name(f".vcore-{secrets.token_hex(6)}.{state}") for state in ("partial", "old"))
    filled = check_replaceable(path, overwrite, ours)
    try:
        partial.mkdir(parents=True)
        yield partial
        for file in filter(Path.is_file, partial.rglob("*")):
            with file.open("rb") as opened:
                os.fsync(opened.fileno())
        if filled:
            path.rename(old)
        partial.replace(path)
        shutil.rmtree(old, ignore_errors=True)
    except OSError as error:
        raise VcoreError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
