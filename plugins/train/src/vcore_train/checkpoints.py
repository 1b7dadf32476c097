"""Checkpoints to resume from: a folder of torch.distributed.checkpoint's files, and a record of the run."""

import io
import json
import logging
import os
import pickle
import re
import secrets
import shutil
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, TensorStorageMetadata

from vcore.errors import VcoreError, listing
from vcore.files import atomic_folder, check_version, read_json
from vcore.parallel.groups import Group

log = logging.getLogger("vcore")

VERSION = 1
RECORD = "state.json"
_PACKAGE = "torch.distributed.checkpoint"
_HARMLESS = {
    "torch": {"Size", "float32"},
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
        index = _IndexReader(io.BytesIO(Path(self.path, ".metadata").read_bytes())).load()
        if not all(isinstance(entry, TensorStorageMetadata) for entry in index.state_dict_metadata.values()):
            raise ValueError("it holds something other than tensors")
        for stored in index.storage_data.values():
            file = Path(self.path, stored.relative_path)
            if file.name != stored.relative_path or file.stat().st_size < stored.offset + stored.length:
                raise ValueError(f"{file.name} is cut short")
        return index


def saved_in(folder: Path) -> list[Path]:
    """The checkpoints in a folder, the newest last."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def read_record(path: Path) -> dict[str, Any]:
    if not (path / RECORD).is_file():
        raise VcoreError(f"{path} is not a checkpoint of `vcore train`: it has no {RECORD}")
    record = read_json(path / RECORD)
    if not isinstance(record.get("step"), int) or not isinstance(record.get("run"), dict):
        raise VcoreError(f"{path / RECORD} is damaged")
    try:
        _Reader(path).read_metadata()
    except Exception as error:  # A damaged pickle can raise anything.
        raise VcoreError(f"the checkpoint {path} is damaged: {error}") from None
    return record


def latest(folder: Path) -> Path | None:
    """The newest whole checkpoint, or None if there has never been one."""
    found = saved_in(folder)
    for path in reversed(found):
        try:
            read_record(path)
            return path
        except VcoreError as error:
            if path == found[0]:
                raise
            log.warning(f"{error}. Going back to the one before")
    return None


def check_resumable(path: Path, run: Mapping[str, Any]) -> int:
    """The checkpoint's step, if it belongs to a run like this one."""
    record = read_record(path)
    check_version(record.get("version"), VERSION, path)
    if changed := [name for name, value in run.items() if record["run"].get(name) != value]:
        was = ", ".join(f"{name} was {record['run'].get(name)!r:.60}" for name in changed)
        raise VcoreError(
            f"{path} comes from a run with another {listing(changed)} ({was}), so this one cannot resume it"
        )
    return int(record["step"])


def save(
    folder: Path, step: int, tensors: Mapping[str, Tensor], run: Mapping[str, Any], keep: int, world: Group
) -> Path:
    """Each rank writes its own shards. Older checkpoints go only once this one is whole."""
    path = folder / f"step-{step:06d}"
    with ExitStack() as stack, warnings.catch_warnings(action="ignore", category=UserWarning):
        partial = world.by_first(lambda: stack.enter_context(atomic_folder(path, overwrite=True)))
        if not all(world.collect(partial.is_dir())):
            raise VcoreError(f"{folder} must be on a file system that all the machines share")
        try:
            state_dict_saver.save(dict(tensors), storage_writer=FileSystemWriter(partial), no_dist=world.size == 1)
        except CheckpointException as error:
            raise VcoreError(f"cannot write {path}: {next(iter(error.failures.values()))[0]}") from None
        if world.first:
            (partial / RECORD).write_text(json.dumps({"version": VERSION, "step": step, "run": run}, indent=2))

    def rotate() -> None:
        earlier = saved_in(folder)
        for old in earlier[: earlier.index(path) + 1][:-keep]:
            # Renamed first, so that a kill leaves no half of it under a checkpoint's name.
            shutil.rmtree(old.rename(old.with_name(f".vcore-{secrets.token_hex(6)}.old")), ignore_errors=True)

    world.by_first(rotate)
    return path


def load(path: Path, tensors: Mapping[str, Tensor]) -> None:
    """Each rank reads what its own shards need, however many ranks wrote them."""
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning), torch.no_grad():
            state_dict_loader.load(dict(tensors), storage_reader=_Reader(os.fspath(path)), no_dist=True)
    except CheckpointException as error:
        raise VcoreError(f"cannot read the checkpoint {path}: {next(iter(error.failures.values()))[0]}") from None
