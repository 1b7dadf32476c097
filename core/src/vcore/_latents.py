"""Latents that wait to be decoded: their file, and the stage that brings them back into a pipeline."""

import json
import logging
import os
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from vcore._describing import without_paths
from vcore.errors import OutOfMemory, VcoreError
from vcore.files import check_version, parse_json, user_path
from vcore.model import Model
from vcore.request import Request
from vcore.stage import LATENTS, Run, Stage, State
from vcore.tensorfile import read_header, read_metadata
from vcore.weights import read_tensor, write_tensors

log = logging.getLogger("vcore")

VERSION = 2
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
    if record.get("version") == 1:
        record |= {"version": VERSION, "settings": without_paths(record.get("settings"))}
    check_version(record.get("version"), VERSION, path)
    if not isinstance(record.get("source"), str) or not isinstance(record.get("settings"), dict):
        raise VcoreError(f"{path} has a damaged record of its settings")
    return record


def later_stages(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The options, by name, of the stages that were to follow decoding."""
    stages = settings.get("stages")
    names = list(stages) if isinstance(stages, dict) else []
    return {name: settings["stages"][name] for name in names[names.index("decode") + 1 :]} if "decode" in names else {}


def open_latents(given: object, family: str) -> tuple[Tensor, dict[str, Any], Path | None]:
    """From a tensor or a file: the latents, the settings that came with them, and the file."""
    latents, settings, file = given, {}, None
    if isinstance(given, str | os.PathLike):
        settings = read_record(file := user_path(given))["settings"]
        latents = read_tensor(read_header(file)["latents"])
    if not isinstance(latents, Tensor):
        raise VcoreError(f"latents are a tensor or a file's name, not {type(latents).__name__}")
    if (found := settings.get("family", family)) != family:
        raise VcoreError(f"{file} holds latents of the family {found!s:.40}, which {family} cannot decode")
    if not latents.is_floating_point():
        raise VcoreError(f"latents are floats, not {latents.dtype}")
    return latents, settings, file


def finished_settings(
    saved: Mapping[str, Any], model: Model, request: Request, stages: Mapping[str, Any], file: Path | None
) -> dict[str, Any]:
    """The metadata of a video that one run denoised and another decodes, with `stages`."""
    later = later_stages(saved)
    if absent := [name for name in later if name not in stages]:
        log.warning(f"the run that saved {file} had further stages, which this one lacks: {', '.join(absent)}")
    earlier, options = (x if isinstance(x := saved.get(n), dict) else {} for n in ("stages", "model_options"))
    return {
        **model.checkpoint.describe(),
        **saved,
        "model_options": options | model.options.model_dump(mode="json", exclude_unset=True),
        "stages": {**{name: own for name, own in earlier.items() if name not in later}, **stages},
        **request.model_dump(include={"height", "width", "num_frames", "fps"}),
    }


class Given(Stage):
    name = "latents"
    provides = (LATENTS,)

    def __init__(self, latents: Tensor) -> None:
        super().__init__()
        self.latents = latents

    def run(self, state: State, run: Run) -> None:
        state[LATENTS] = iter([self.latents.detach().to(run.runtime.device).float()])
