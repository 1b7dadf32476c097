"""Latents that wait to be decoded: their file, and the stage that brings them back into a pipeline."""

import json
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from vcore.errors import OutOfMemory, VcoreError
from vcore.files import parse_json
from vcore.stage import LATENTS, Run, Stage, State
from vcore.tensorfile import read_header, read_metadata
from vcore.weights import read_tensor, write_tensors

VERSION = 1
SUFFIX = ".latents.safetensors"


class Undecoded(OutOfMemory):
    """Decoding ran out of memory. The pipeline fills in what a later attempt needs."""

    latents: Tensor
    record: Mapping[str, Any]

    def saved(self, stem: Path) -> OutOfMemory:
        """Write the latents under a new name unless they came from a file, and return the error that says so."""
        taken = os.path.lexists(stem.with_name(stem.name + SUFFIX))
        path = self.file or stem.with_name(stem.name[:100] + f"-{secrets.token_hex(3)}" * taken + SUFFIX)
        metadata = {"vcore": json.dumps({"version": VERSION, **self.record})}
        try:
            if not self.file:
                write_tensors(path, {"latents": self.latents}, metadata)
            error = OutOfMemory(f"{self}. The latents are saved in {path}. `vcore decode` makes the video from them")
            error.file = path
        except VcoreError as failure:
            error = OutOfMemory(f"{self}, and the latents were not saved: {failure}")
        error.latents = self.latents
        return error


def read_record(path: Path) -> dict[str, Any]:
    """`source` is the checkpoint's hub id or folder, and `settings` what the video's metadata would have held."""
    record = parse_json(read_metadata(path).get("vcore", "null"), path)
    if not isinstance(record, dict) or "latents" not in read_header(path):
        raise VcoreError(f"{path} does not hold latents that vcore saved")
    if record.get("version") != VERSION:
        raise VcoreError(f"{path} is of version {record.get('version')!r:.20}, and this vcore reads version {VERSION}")
    if not isinstance(record.get("source"), str) or not isinstance(record.get("settings"), dict):
        raise VcoreError(f"{path} has a damaged record of its settings")
    return record


def later_stages(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options, by name, of the stages that were to follow decoding."""
    stages = settings.get("stages")
    names = list(stages) if isinstance(stages, dict) else []
    return {name: settings["stages"][name] for name in names[names.index("decode") + 1 :]} if "decode" in names else {}


def read_latents(path: Path) -> tuple[Tensor, dict[str, Any]]:
    settings = read_record(path)["settings"]
    return read_tensor(read_header(path)["latents"]), settings


class Given(Stage):
    name = "latents"
    provides = (LATENTS,)

    def __init__(self, latents: Tensor) -> None:
        super().__init__()
        self.latents = latents

    def run(self, state: State, run: Run) -> None:
        state[LATENTS] = iter([self.latents.detach().to(run.runtime.device).float()])
