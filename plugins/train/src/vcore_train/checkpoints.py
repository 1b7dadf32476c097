"""Checkpoints to resume from: a folder of torch.distributed.checkpoint's files, and a record of the run."""

import hashlib
import io
import json
import logging
import os
import pickle
import re
import warnings
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from vcore.errors import VcoreError
from vcore.files import check_version, read_json
from vcore.parallel.groups import Group
from vcore_train import folders, migration

log = logging.getLogger("vcore")

VERSION = 2
RECORD, _INDEX = "state.json", ".metadata"
_PACKAGE = "torch.distributed.checkpoint"
_HARMLESS = {
    "torch": {"Size", "float32", "uint8"},
    "torch.serialization": {"_get_layout"},
    f"{_PACKAGE}.filesystem": {"_StorageInfo"},
    f"{_PACKAGE}.metadata": {"Metadata", "MetadataIndex", "StorageMeta", "_MEM_FORMAT_ENCODING"}
    | {"ChunkStorageMetadata", "TensorProperties", "TensorStorageMetadata"},
}


class _IndexReader(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("pathlib") and name in ("PosixPath", "WindowsPath"):
            return PurePosixPath
        if name not in _HARMLESS.get(module, ()):
            raise pickle.UnpicklingError(f"its index names {module}.{name}, which a checkpoint has no use for")
        return super().find_class(module, name)


class _Reader(FileSystemReader):
    """PyTorch's own reader would run whatever the index's pickle asks for."""

    def read_metadata(self, *_: Any, **__: Any) -> Metadata:
        index = _IndexReader(io.BytesIO(Path(self.path, _INDEX).read_bytes())).load()
        if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
            raise ValueError("it holds something other than tensors")
        for stored in index.storage_data.values():
            file = Path(self.path, stored.relative_path)
            if file.name != stored.relative_path or file.stat().st_size < stored.offset + stored.length:
                raise ValueError(f"{file.name} is cut short")
        return index


class _Writer(FileSystemWriter):
    def write_data(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return super().write_data(*arguments, **keywords)
        except RuntimeError as error:
            # After a write has failed, torch.save fails again in closing its archive, and so hides the cause.
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


class Damaged(VcoreError):
    """The checkpoint is not as it was written."""


@dataclass(frozen=True)
class Saved:
    """A checkpoint that has been verified. `run` is its job's identity, and `settings` are those of its last step."""

    path: Path
    version: int
    step: int
    run: dict[str, Any]
    settings: dict[str, Any] | None


def own_files(path: Path) -> list[Path]:
    """A checkpoint's files, without any that a user has put beside them."""
    return folders.matching(path, RECORD, _INDEX, "__*_*.distcp")


def step_folders(folder: Path) -> list[Path]:
    """Those named step-N, the newest last."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def saved_in(folder: Path) -> list[Path]:
    """The checkpoints in a folder, whole or not, the newest last."""
    return [path for path in step_folders(folder) if own_files(path)]


def _checksums(files: Iterable[Path]) -> dict[str, str]:
    """Read anew each time, since a failing disk changes a file without changing its times."""

    def checksum(path: Path) -> tuple[str, str]:
        with path.open("rb") as file:
            return path.name, hashlib.file_digest(file, "sha256").hexdigest()

    with ThreadPoolExecutor(8) as pool:
        return dict(pool.map(checksum, files))


def _record_checksum(record: Mapping[str, Any]) -> str:
    rest = {name: value for name, value in record.items() if name != "checksum"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def _verify(path: Path, record: Mapping[str, Any]) -> None:
    if not all(isinstance(record.get(name), kind) for name, kind in (("version", int), ("step", int), ("run", dict))):
        raise ValueError(f"{RECORD} is incomplete")
    index = _Reader(path).read_metadata()
    if record["version"] == 1:
        migration.check_tensors(path, index)
        return
    if record.get("checksum") != _record_checksum(record):
        raise ValueError(f"{RECORD} does not match its checksum")
    names = {_INDEX, *(stored.relative_path for stored in index.storage_data.values())}
    found = _checksums(path / name for name in sorted(names))
    if changed := [name for name, checksum in found.items() if checksum != record["files"].get(name)]:
        raise ValueError(f"{changed[0]} does not match its checksum")


def read(path: Path) -> Saved:
    """Checks every byte."""
    if not own_files(path):
        raise VcoreError(f"{path} is not a checkpoint of `vcore train`: it has no {RECORD}")
    try:
        record = read_json(path / RECORD)
    except VcoreError as error:
        raise Damaged(f"the checkpoint {path} is damaged: {error}") from None
    if (version := record.get("version", 1)) != 1:
        check_version(version, VERSION, path)
    try:
        _verify(path, record)
    except Exception as error:  # A damaged pickle can raise anything.
        raise Damaged(f"the checkpoint {path} is damaged: {error}") from None
    settings = migration.training_settings(path) if version == 1 else record["settings"]
    return Saved(path, version, record["step"], record["run"], settings)


def latest(folder: Path) -> Saved | None:
    """The newest whole checkpoint, or None if there has never been one."""
    found = saved_in(folder)
    for path in reversed(found):
        try:
            return read(path)
        except Damaged as error:
            if path == found[0]:
                raise
            log.warning(f"{error}. Going back to the one before")
    return None


def _reason(error: CheckpointException) -> str:
    cause = next(iter(error.failures.values()))[0]
    return getattr(cause, "strerror", None) or str(cause)


def save(
    folder: Path,
    step: int,
    tensors: Mapping[str, Tensor],
    run: Mapping[str, Any],
    settings: Mapping[str, Any],
    world: Group,
) -> Path:
    """Each rank writes its own shards, and sums them."""
    path = folder / f"step-{step:06d}"
    with ExitStack() as stack, warnings.catch_warnings(action="ignore", category=UserWarning):
        partial = world.by_first(lambda: stack.enter_context(folders.replacing(path, own_files)))
        if not all(world.collect(partial.is_dir())):
            raise VcoreError(f"{folder} must be on a file system that all the machines share")
        try:
            state_dict_saver.save(dict(tensors), storage_writer=_Writer(partial), no_dist=world.size == 1)
        except CheckpointException as error:
            raise VcoreError(f"cannot write {path}: {_reason(error)}") from None
        by_rank = world.collect(_checksums(partial.glob(f"__{world.rank}_*.distcp")))
        if world.first:
            files = _checksums([partial / _INDEX]) | {name: x for own in by_rank for name, x in own.items()}
            record = {"version": VERSION, "step": step, "run": run, "settings": settings, "files": files}
            (partial / RECORD).write_text(json.dumps({**record, "checksum": _record_checksum(record)}, indent=2))
    return path


def rotate(newest: Path, keep: int) -> None:
    """Remove the checkpoints before `newest`, but for so many with it."""
    earlier = saved_in(newest.parent)
    for old in earlier[: earlier.index(newest) + 1][:-keep]:
        folders.remove(own_files(old))


def load(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Each rank reads what its own shards need, however many ranks wrote them."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning), torch.no_grad():
            state_dict_loader.load(dict(tensors), storage_reader=_Reader(os.fspath(path)), no_dist=True)
    except CheckpointException as error:
        raise VcoreError(f"cannot read the checkpoint {path}: {_reason(error)}") from None
