"""Turns a video's metadata into the settings that make it again, and finds the files that they name."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vcore._engine.metadata import from_version_1
from vcore._engine.registry import registry
from vcore.digests import file_digest
from vcore.errors import VcoreError
from vcore.files import beside, check_version
from vcore.lora._files import locate
from vcore.media.comment import read_settings
from vcore.media.write import METADATA_VERSION

log = logging.getLogger("vcore")

# These describe the run, or belong to the command. A video from elsewhere must not set them.
_NOT_SETTINGS = (
    *("vcore", "family", "device", "attention_kernel", "generated"),
    *("output", "overwrite", "prompts", "format", "validators", "num_gpus", "sp_size"),
)


@dataclass(frozen=True)
class Wanted:
    """A file or a model's folder that a video names. It is looked for unless the command gives another."""

    video: Path
    name: str
    sha256: str | None = None

    def find(self) -> str | None:
        for path in (beside(folder, Path(self.name).name) for folder in (self.video.parent, Path())):
            if self.name and path.exists() and (not self.sha256 or file_digest(locate(path)) == self.sha256):
                return str(path.absolute())
        return None


def marked(value: Any, video: Path) -> Any:
    if isinstance(value, dict) and value and value.keys() <= {"name", "sha256"}:
        return Wanted(video, str(value.get("name", "")), value.get("sha256"))
    if isinstance(value, dict):
        return {name: marked(item, video) for name, item in value.items()}
    return [marked(item, video) for item in value] if isinstance(value, list) else value


def settings_of(video: Path) -> dict[str, Any]:
    if (stored := read_settings(video)) is None:
        raise VcoreError(
            f"{video} holds no settings of vcore's. It is missing, cut short, or was saved by another program"
        )
    if stored["vcore"] == 1:
        if isinstance(stored.get("stages"), dict) and "image" in stored["stages"]:
            log.warning(f"{video} is too old to say whether it began with an image. If it did, pass --image")
        stored = from_version_1(stored)
    else:
        check_version(stored["vcore"], METADATA_VERSION, video)
    stored |= stored["generated"] if isinstance(stored.get("generated"), dict) else {}
    settings = marked({name: value for name, value in stored.items() if name not in _NOT_SETTINGS}, video)
    model, revision = str(settings.get("model")), settings.pop("revision", None)
    if revision:
        settings["model"] = f"{model}@{revision}"
    elif "/" not in model and model not in registry().claims("checkpoint"):
        settings["model"] = Wanted(video, model)
    if settings.get("kernels") != "torch":  # Fused kernels may not run here.
        settings.pop("kernels", None)
    return settings


def _found(value: Any, setting: str, missing: list[str]) -> Any:
    if isinstance(value, list):
        return [_found(item, setting, missing) for item in value]
    if isinstance(value, dict) and setting == "lora":
        suffixes = f":{value.get('strength', 1)}" + (f"@{value['expert']}" if value.get("expert") else "")
        return {**value, "file": _found(value.get("file"), f"--lora PATH{suffixes}", missing)}
    if isinstance(value, dict):
        return {name: _found(item, f"{setting}.{name}".lstrip("."), missing) for name, item in value.items()}
    if isinstance(value, Wanted) and not (path := value.find()):
        how = (
            setting if setting.startswith("--") else f"--set {setting}=PATH" if "." in setting else f"--{setting} PATH"
        )
        digest = f" (SHA-256 {value.sha256!s:.12}...)" if value.sha256 else ""
        missing.append(f"{value.name or 'an input that came from Python'}{digest}: {how}")
    return path if isinstance(value, Wanted) else value


def find_files(values: dict[str, Any], video: Path) -> dict[str, Any]:
    missing: list[str] = []
    values = _found(values, "", missing)
    if missing:
        raise VcoreError("\n  ".join([f"{video} was made with these. Put them beside it, or name them:", *missing]))
    return values
