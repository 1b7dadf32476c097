"""Compares a run with a set of version 1, which recorded only samples of its sources and its teacher."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress

from vcore.checkpoint import Checkpoint
from vcore_train.data.manifest import Manifest
from vcore_train.prepare.sources import Input

_SAMPLE_BYTES = 4096


def _sources(inputs: Sequence[Input]) -> str:
    digest = hashlib.sha256()
    for item in inputs:
        digest.update(ascii((item.id, item.caption)).encode())
        if item.file:
            with suppress(OSError), item.file.open("rb") as file:
                digest.update(str(size := file.seek(0, os.SEEK_END)).encode())
                for start in (0, size // 2, max(size - _SAMPLE_BYTES, 0)):
                    file.seek(start)
                    digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def _teacher(checkpoint: Checkpoint) -> str:
    if checkpoint.hub_id:
        return checkpoint.folder.name
    digest, patterns = hashlib.sha256(), ("*/*.safetensors", "*/*.json", "*/*/*.bin")
    for path in sorted(path for pattern in patterns for path in checkpoint.folder.glob(pattern)):
        with suppress(OSError), path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            for sample in range(64):
                file.seek(size * sample // 64)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def as_version_1(plan: Manifest, inputs: Sequence[Input], checkpoint: Checkpoint) -> Manifest:
    """The plan with the digests that version 1 would have recorded."""
    settings = {name: value for name, value in plan.settings.items() if name != "tokenizers"}
    if "teacher" in settings:
        settings["teacher"] = _teacher(checkpoint)
    return plan.model_copy(update={"version": 1, "settings": settings, "sources": _sources(inputs)})
