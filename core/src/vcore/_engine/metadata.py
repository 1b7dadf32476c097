"""Settings as a video's metadata holds them: a file by its name and digest, and never by where it lies."""

import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import pydantic

from vcore.digests import file_digest
from vcore.files import user_path
from vcore.media.inputs import content_digest
from vcore.request import Request

_VERSION_1_STAGES = ("text", "image", "draw", "noise", "denoise", "decode", "latents")


def describe_file(path: str | os.PathLike[str]) -> dict[str, str]:
    path = user_path(path)
    return {"name": path.name, **({"sha256": file_digest(path)} if os.path.isfile(path) else {})}  # noqa: PTH113


def _describe_input(value: Any, read: Any = None, files: Any = None) -> Any:
    if files and read is value:
        return [files] if isinstance(value, tuple) and not isinstance(files, list) else files
    return list(map(_describe_input, value)) if isinstance(value, tuple) else {"sha256": content_digest(value)}


def describe_inputs(request: Request) -> dict[str, Any]:
    values = {name: getattr(request, name) for name in request.inputs()}
    derived = [name for name, (read, files) in request._files.items() if files is False and read is values[name]]
    values = {name: x for name, x in values.items() if x is not None and (not isinstance(x, tuple) or x)}
    return {
        name: _describe_input(x, *request._files.get(name, ())) for name, x in values.items() if name not in derived
    }


def _described(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _described(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    is_path = isinstance(value, Path) or (isinstance(value, str) and user_path(value).is_absolute())
    return describe_file(value) if is_path else value


def describe_options(options: pydantic.BaseModel) -> dict[str, Any]:
    return pydantic.TypeAdapter(Any).dump_python(_described(options.model_dump(exclude_none=True)), mode="json")


def _without_paths(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: x if name.endswith("prompt") else _without_paths(x) for name, x in value.items()}
    if isinstance(value, list):
        return [_without_paths(item) for item in value]
    paths = [kind(value) for kind in (PurePosixPath, PureWindowsPath)] if isinstance(value, str) else []
    return next(({"name": path.name} for path in paths if path.is_absolute()), value)


def from_version_1(settings: dict[str, Any]) -> dict[str, Any]:
    """Version 1 held whole paths, and listed the model's own stages among the added ones."""
    settings = _without_paths(settings)
    if isinstance(model := settings.get("model"), dict):
        settings["model"] = model.get("name")
    if isinstance(stages := settings.get("stages"), dict):
        settings["stages"] = {name: own for name, own in stages.items() if name not in _VERSION_1_STAGES}
    return settings
