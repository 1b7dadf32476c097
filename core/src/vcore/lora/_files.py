"""Finds a LoRA's file, and reads the record that vcore's trainer leaves in its header. Imports no torch."""

import os
from pathlib import Path
from typing import Any

import pydantic

from vcore._engine.registry import hints
from vcore.errors import VcoreError, listing
from vcore.files import parse_json, user_path
from vcore.tensorfile import read_header, read_metadata

PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"
RECORD_KEY, RECORD_VERSION = "vcore", 1


class Record(pydantic.BaseModel, strict=True, frozen=True):
    """The expert that a LoRA was trained on, counted from 1, and the settings of the run's `vcore.json`."""

    version: pydantic.PositiveInt
    expert: pydantic.PositiveInt | None = None
    settings: dict[str, Any] = {}


def locate(file: str | os.PathLike[str]) -> Path:
    """The safetensors file, which a folder may stand for."""
    if not os.path.isdir(path := user_path(file)):  # noqa: PTH112 (pathlib's raises for a long name)
        return path
    files = sorted(path.glob("*.safetensors"))
    if len(chosen := [file for file in files if file.name == PEFT_WEIGHTS] or files) != 1:
        found = f"several: {listing(file.name for file in files)}. Name one" if files else "none"
        raise VcoreError(f"a LoRA's folder must hold one .safetensors file, and {path} has {found}")
    return chosen[0]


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
