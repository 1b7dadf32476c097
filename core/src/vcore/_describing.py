"""Options as a video's metadata holds them: a file by its name and digest, and never by where it lies."""

import hashlib
import os
from collections.abc import Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

import pydantic
from PIL import Image

from vcore.digests import file_digest
from vcore.files import user_path
from vcore.lora import Lora
from vcore.lora._files import locate


def describe_file(path: str | os.PathLike[str]) -> dict[str, str]:
    path = user_path(path)
    return {"name": path.name, **({"sha256": file_digest(path)} if os.path.isfile(path) else {})}  # noqa: PTH113


def describe_image(image: Image.Image) -> dict[str, str]:
    return {"sha256": hashlib.sha256(repr((image.size, image.mode)).encode() + image.tobytes()).hexdigest()}


def describe_lora(lora: Lora) -> dict[str, Any]:
    file = {**describe_file(locate(lora.file)), "name": user_path(lora.file).resolve().name}
    return {"file": file, "strength": lora.strength, **({"expert": lora.expert} if lora.expert else {})}


def _described(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _described(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [_described(item) for item in value]
    is_path = isinstance(value, Path) or (isinstance(value, str) and user_path(value).is_absolute())
    return describe_file(value) if is_path else value


def describe_options(options: pydantic.BaseModel) -> dict[str, Any]:
    return pydantic.TypeAdapter(Any).dump_python(_described(options.model_dump(exclude_none=True)), mode="json")


def without_paths(settings: Any) -> Any:
    """Version 1's settings held whole paths. Prompts are left as they are."""
    if isinstance(settings, dict):
        return {name: x if name.endswith("prompt") else without_paths(x) for name, x in settings.items()}
    if isinstance(settings, list):
        return [without_paths(item) for item in settings]
    paths = [kind(settings) for kind in (PurePosixPath, PureWindowsPath)] if isinstance(settings, str) else []
    return next((path.name for path in paths if path.is_absolute()), settings)
