"""Turns a video's metadata into the settings that make it again, and finds the files that they name."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any

from vcore._engine.metadata import from_version_1
from vcore._engine.registry import registry
from vcore.checkpoint._tree import Tree
from vcore.cli.spelling import setting_name
from vcore.digests import file_digest
from vcore.errors import VcoreError
from vcore.files import beside, check_version, user_path
from vcore.lora._files import locate
from vcore.media.comment import read_settings
from vcore.media.write import METADATA_VERSION

log = logging.getLogger("vcore")

# These describe the run, or belong to the command. A video from elsewhere must not set them.
_NOT_SETTINGS = (
    *("vcore", "family", "device", "attention_kernel", "generated", "digest"),
    *("output", "overwrite", "prompts", "format", "validators", "num_gpus", "sp_size", "tp_size", "dry_run"),
    *("preview", "preview_decoder"),
)


@dataclass(frozen=True)
class Wanted:
    """A file or a model's folder that a video names. It is looked for unless the command gives another."""

    name: str
    sha256: str = ""

    def find(self, folders: Sequence[Path]) -> str | None:
        """Only directly in these folders, whatever path the name spells."""
        if (name := PurePosixPath(self.name.replace("\\", "/")).name) in ("", ".."):
            return None
        paths = filter(os.path.exists, (beside(folder, f"./{name}") for folder in folders))
        return next(
            (str(x.absolute()) for x in paths if not self.sha256 or file_digest(locate(x)) == self.sha256), None
        )


def _leads_elsewhere(text: str) -> bool:
    path = PureWindowsPath(text)
    in_a_folder = len(path.parts) > 1 and os.path.lexists(text)
    return bool(path.root) or ".." in path.parts or user_path(text) != Path(text) or in_a_folder


def marked(value: Any, levels: int = 0) -> Any:
    """With a `Wanted` for each file. The first `levels` of mappings hold options, even if one is called `name`."""
    if isinstance(value, dict) and levels < 1 and value and value.keys() <= {"name", "sha256"}:
        return Wanted(str(value.get("name", "")), str(value.get("sha256", "")))
    if isinstance(value, dict):
        return {name: marked(item, levels - 1) for name, item in value.items()}
    if isinstance(value, list):
        return [marked(item) for item in value]
    return Wanted(value) if isinstance(value, str) and _leads_elsewhere(value) else value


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
    loras = stored.get("lora", [])
    spelt_as_ours = all(name.isidentifier() and name == setting_name(name) for name in stored)
    if not spelt_as_ours or not isinstance(loras, list) or not all(isinstance(lora, dict) for lora in loras):
        raise VcoreError(f"{video} holds settings that vcore did not write")
    model, revision = str(stored.get("model")), stored.pop("revision", None)
    if revision:
        stored["model"] = f"{model}@{revision}"
    elif "/" not in model and model not in registry().claims("checkpoint"):
        stored["model"] = Wanted(model)
        if isinstance(dit := stored.get("transformer"), dict) and dit.get("name") == model:
            # The model is the DiT's file, which supplies again any other parts that it holds.
            stored = {name: value for name, value in stored.items() if value != dit} | {"model": dit}
    if stored.get("kernels") != "torch":  # Fused kernels may not run here.
        stored.pop("kernels", None)
    settings = {name: value for name, value in stored.items() if name not in _NOT_SETTINGS}
    for name in settings.keys() - {"prompt", "negative_prompt", "then"}:
        levels = 2 if name in ("stages", "transforms") else 1 if name.endswith("_options") else 0
        settings[name] = marked(settings[name], levels)
    return settings


def _wanted(value: Any, setting: str) -> Iterator[tuple[Wanted, str]]:
    """Each file, with the words that name it in a command."""
    if isinstance(value, Wanted):
        yield value, f"--set {setting}=PATH" if "." in setting else f"--{setting.replace('_', '-')} PATH"
    elif isinstance(value, dict) and setting == "lora":
        suffixes = f":{value.get('strength', 1)}" + (f"@{value['expert']}" if value.get("expert") else "")
        yield from ((file, how + suffixes) for file, how in _wanted(value.get("file"), setting))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _wanted(item, f"{setting}.{name}".lstrip("."))
    elif isinstance(value, list):
        files = [file for item in value for file in _wanted(item, setting)]
        yield from ((file, f"{how}, naming all {len(files)}" if len(files) > 1 else how) for file, how in files)


def _with_paths(value: Any, paths: Mapping[Wanted, str | None]) -> Any:
    if isinstance(value, dict):
        return {name: _with_paths(item, paths) for name, item in value.items()}
    if isinstance(value, list):
        return [_with_paths(item, paths) for item in value]
    return paths[value] if isinstance(value, Wanted) else value


def find_files(values: dict[str, Any], video: Path) -> dict[str, Any]:
    """Beside the video, in the current folder, in ComfyUI's, or in the model's, which may hold an STA strategy."""
    folders, model = [video.parent, Path()], values.get("model")
    if isinstance(tree := values.get("models_dir"), str):
        folders += Tree(tree).folders()
    if isinstance(model := model.find(folders) if isinstance(model, Wanted) else model, str):
        folders.append(path.parent if os.path.isfile(path := user_path(model)) else path)  # noqa: PTH113
    wanted = list(_wanted(values, ""))
    paths, missing = {file: file.find(folders) for file, _ in wanted}, []
    for file, how in wanted:
        if not paths[file]:
            digest = f" (SHA-256 {file.sha256!s:.12}...)" if file.sha256 else ""
            changed = ", not the other file of that name" if Wanted(file.name).find(folders) else ""
            missing.append(f"{file.name or 'an input that came from Python'}{digest}{changed}: {how}")
    if missing:
        raise VcoreError("\n  ".join([f"{video} was made with these. Put them beside it, or name them:", *missing]))
    return _with_paths(values, paths)
