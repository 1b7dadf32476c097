"""Finds a LoRA's file, and reads the record that vcore's trainer leaves in its header. Imports no torch."""

import functools
import glob
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import pydantic

from vcore._engine.registry import hints
from vcore.checkpoint import _hub
from vcore.errors import VcoreError, listing, suggest
from vcore.files import parse_json, user_path
from vcore.tensorfile import read_header, read_metadata

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
RECORD_KEY, RECORD_VERSION = "vcore", 1
_HUB_FILE = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>\w[\w.-]*))?(/(?P<inside>.+))?", re.ASCII)


class Record(pydantic.BaseModel, strict=True, frozen=True):
    """The expert that a LoRA was trained on, counted from 1, and the settings of the run's `vcore.json`."""

    version: pydantic.PositiveInt
    expert: pydantic.PositiveInt | None = None
    settings: dict[str, Any] = {}


def _only(files: Sequence[str], where: object) -> str:
    if len(chosen := [file for file in files if PurePath(file).name == PEFT_WEIGHTS] or files) != 1:
        found = f"several: {listing(files)}. Name one" if files else "none"
        raise VcoreError(f"a LoRA's folder must hold one .safetensors file, and {where} has {found}")
    return chosen[0]


@functools.cache
def _fetch(repo: str, revision: str | None, inside: str) -> tuple[Path, str]:
    """The snapshot's folder, and the LoRA's file in it."""
    commit, names = _hub.files(repo, revision)
    weights = [name for name in names if name.endswith(".safetensors")]
    if inside and not (wanted := [name for name in weights if PurePath(name).is_relative_to(inside)]):
        raise VcoreError(f"{repo} has no LoRA named {inside!r}. {suggest(inside, weights)}")
    file = _only(wanted if inside else weights, f"{repo}/{inside}".rstrip("/"))
    # With only this file fetched, a configuration that is another's would pass for its own.
    path, folders = PurePosixPath(file), [PurePosixPath(name).parent for name in weights]
    config = [str(path.with_name(PEFT_CONFIG))] if path.name == PEFT_WEIGHTS or folders.count(path.parent) == 1 else []
    return _hub.fetch(repo, [glob.escape(name) for name in (file, *config)], commit), file


def _on_hub(file: str | os.PathLike[str]) -> tuple[str, Path, str] | None:
    """The repository, its snapshot and the file in that. What begins with a folder's name is a path."""
    if not isinstance(file, str) or not (hub := _HUB_FILE.fullmatch(file)) or os.path.lexists(file.partition("/")[0]):
        return None
    if hub["repo"].endswith(".safetensors"):
        return None
    return hub["repo"], *_fetch(hub["repo"], hub["revision"], hub["inside"] or "")


def pinned(file: str | os.PathLike[str]) -> str | None:
    """What names this very file of a hub again, or None for a local one."""
    return f"{hub[0]}@{hub[1].name}/{hub[2]}" if (hub := _on_hub(file)) else None


def locate(file: str | os.PathLike[str]) -> Path:
    """The safetensors file, which a folder or a hub id may stand for."""
    if hub := _on_hub(file):
        return hub[1] / hub[2]
    if not os.path.isdir(path := user_path(file)):  # noqa: PTH112 (pathlib's raises for a long name)
        return path
    return path / _only(sorted(file.name for file in path.glob("*.safetensors")), path)


def header_object(path: Path, key: str) -> dict[str, Any] | None:
    """The JSON object that a safetensors header holds under `key`."""
    if not (text := read_metadata(path).get(key)):
        return None
    if not isinstance(value := parse_json(text, path), dict):
        raise VcoreError(f"{path}: {key} in the header must be a JSON object")
    return value


def read_record(path: Path) -> Record | None:
    if (values := header_object(path, RECORD_KEY)) is None:
        return None
    if isinstance(version := values.get("version"), int) and version > RECORD_VERSION:
        raise VcoreError(
            f"{path} was written by a newer vcore: its record has version {version}, and this one reads up to "
            f"{RECORD_VERSION}. Upgrade vcore"
        )
    try:
        return Record.model_validate(values)
    except pydantic.ValidationError as error:
        first = error.errors()[0]
        raise VcoreError(f"{path} has a damaged vcore record: {first['loc'][0]}: {first['msg']}") from None


def trained_attention(path: Path) -> str | None:
    """The attention backend that the record names, or else the one whose own weights are in the file."""
    if (record := read_record(path)) and isinstance(backend := record.settings.get("attention"), str):
        return backend
    keys, marks = read_header(path), hints()["tensors of attention backends"]
    return next((backend for backend, mark in marks.items() if any(mark in key for key in keys)), None)
