"""Reads the configuration files that other programs wrote into a checkpoint."""

from collections.abc import Callable
from typing import Any, Self

import pydantic

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.options import Options

__all__ = ["Config", "build_from"]


class Config(Options):
    """The fields of a file that decide the architecture. Its others are ignored."""

    model_config = pydantic.ConfigDict(extra="ignore")

    @classmethod
    def read(cls, checkpoint: Checkpoint, file: str) -> Self:
        return cls.parse(checkpoint.config(file), str(checkpoint.folder / file))


def build_from(checkpoint: Checkpoint, folder: str, build: Callable[[dict[str, Any]], Any]) -> Any:
    """A library's model, made by `build` from a folder's config.json."""
    config = checkpoint.config(file := f"{folder}/config.json")
    try:
        return build(config)
    except Exception as error:  # A wrong value fails wherever the library first uses it.
        raise VcoreError(f"{checkpoint.folder / file} describes no model: {type(error).__name__}: {error}") from error
