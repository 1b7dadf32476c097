"""Latents that wait to be decoded: their file, and the stage that brings them back into a pipeline."""

import json
import os
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from vcore._engine.metadata import from_version_1
from vcore.errors import OutOfMemory, VcoreError
from vcore.files import check_version, parse_json, user_path
from vcore.latents import VIDEO
from vcore.sampling import latents_field
from vcore.stage import LATENTS, Run, Stage, State
from vcore.tensorfile import read_header, read_metadata
from vcore.weights import read_tensor, write_tensors

VERSION = 2
SUFFIX = ".latents.safetensors"


@dataclass
class Undecoded:
    """By stream. `source` opens the checkpoint, and `later` names the added stages that were still to run."""

    latents: dict[str, Tensor]
    source: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    later: list[str] = field(default_factory=list)
    file: Path | None = None

    def save(self, failure: OutOfMemory, stem: Path) -> OutOfMemory:
        """Write them under a new name unless they came from a file, and return the error that says so."""
        name = stem.name[:100]
        taken = os.path.lexists(stem.with_name(name + SUFFIX))
        path = self.file or stem.with_name(f"{name}-{secrets.token_hex(3)}{SUFFIX}" if taken else name + SUFFIX)
        record = {"version": VERSION, "source": self.source, "settings": self.settings, "later": self.later}
        try:
            if not self.file:
                write_tensors(path, self.latents, {"vcore": json.dumps(record)})
            error = OutOfMemory(f"{failure}. The latents are saved in {path}. `vcore decode` makes the video from them")
            error.file = path
        except VcoreError as reason:
            error = OutOfMemory(f"{failure}, and the latents were not saved: {reason}")
        error.latents = self.latents if len(self.latents) > 1 else self.latents[VIDEO]
        return error


def read_latents(path: Path) -> Undecoded:
    record, tensors = parse_json(read_metadata(path).get("vcore", "null"), path), read_header(path)
    if not isinstance(record, dict) or not tensors.keys() & {VIDEO, "latents"}:
        raise VcoreError(f"{path} does not hold latents that vcore saved")
    if record.get("version") == 1 and isinstance(settings := record.get("settings"), dict):
        stages = list(settings["stages"]) if isinstance(settings.get("stages"), dict) else []
        later = stages[stages.index("decode") + 1 :] if "decode" in stages else []
        record |= {"version": VERSION, "settings": from_version_1(settings), "later": later}
        tensors = {VIDEO: next(iter(tensors.values()))}
    check_version(record.get("version"), VERSION, path)
    if [type(record.get(name)) for name in ("source", "settings", "later")] != [str, dict, list]:
        raise VcoreError(f"{path} has a damaged record of its settings")
    latents = {name: read_tensor(tensor) for name, tensor in tensors.items()}
    return Undecoded(latents, record["source"], record["settings"], record["later"], path)


def open_latents(given: Any, family: str) -> Undecoded:
    """From a tensor, a mapping of streams or a file."""
    if isinstance(given, str | os.PathLike):
        found = read_latents(user_path(given))
    else:
        found = Undecoded(dict(given) if isinstance(given, Mapping) and VIDEO in given else {VIDEO: given})
    if (other := found.settings.get("family", family)) != family:
        raise VcoreError(f"{found.file} holds latents of the family {other!s:.40}, which {family} cannot decode")
    for latents in found.latents.values():
        if not isinstance(latents, Tensor):
            raise VcoreError(f"latents are a tensor or a file's name, not {type(latents).__name__}")
        if not latents.is_floating_point():
            raise VcoreError(f"latents are floats, not {latents.dtype}")
    return found


class Given(Stage):
    name = "latents"

    def __init__(self, latents: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.latents = latents
        self.provides = [LATENTS if name == VIDEO else latents_field(name) for name in latents]

    def run(self, state: State, run: Run) -> None:
        for key, stored in zip(self.provides, self.latents.values(), strict=True):
            latents = stored.detach().to(run.runtime.device).float()
            state[key] = iter([latents]) if key.streamed else latents
