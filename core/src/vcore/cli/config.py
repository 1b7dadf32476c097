"""Gathers `vcore run`'s settings from config files, flags and --set, which override one another in that order."""

import json
import os
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import typer

from vcore.cli.spelling import setting_name
from vcore.errors import VcoreError
from vcore.files import beside, parse_json, read_text, unique_keys, user_path
from vcore.media.comment import SUFFIXES as _VIDEOS
from vcore.overrides import Key, leaves, override

VERSION = 1
# `attention: vsa` names a backend and `attention.sparsity: 0.8` sets its option; likewise for the others.
_GROUPS = {name: f"{name}_options" for name in ("attention", "model", "sampler", "guidance", "cache", "quantize")}
# Giving one of these takes the place of the others, where they come from a lower source.
_DISPLACES = {
    "sigmas": ("timesteps", "num_inference_steps"),
    "timesteps": ("sigmas", "num_inference_steps"),
    "seconds": ("num_frames",),
    "num_frames": ("seconds",),
    "boundary_ratio": ("switch_step",),
    "switch_step": ("boundary_ratio",),
    "teacache": ("cache", "cache_options"),
    "cache": ("teacache",),
}
_FILES = (
    "prompts",
    "model",
    "transformer",
    "transformer_2",
    "text_encoder",
    "text_encoder_2",
    "image_encoder",
    "vae",
    "audio_vae",
    "decoder",
    "preview_decoder",
)


class FromConfig(str):
    """A config's text. Whether it names a file is known only once the model is."""

    folder: Path

    def as_file(self) -> str:
        return str(path) if os.path.isfile(path := beside(self.folder, self)) else self  # noqa: PTH113


def flag(*names: str, help: str, metavar: str | None = None) -> Any:
    """A Typer option, for use in `Annotated`."""
    return typer.Option(*names, help=help, metavar=metavar, show_default=False)


def _value(text: str) -> Any:
    """Lists and objects are written as JSON. Other values stay text, for the option that owns them to read."""
    if text.startswith(("[", "{")):
        try:
            return json.loads(text, object_pairs_hook=lambda pairs: unique_keys(pairs, "--set"))
        except (ValueError, RecursionError):
            pass
    return text


def _key(name: str) -> Key:
    head, *rest = name.split(".")
    head = setting_name(head)
    return _GROUPS.get(head, head) if rest else head, *rest


def _override(values: dict[str, Any], pairs: Iterable[tuple[str, Any]], source: object) -> None:
    """A blank sets nothing, but is kept at the top level so that a misspelt name is noticed. A blank stage is added."""
    settings = [(key, {} if x is None and key[:-1] == ("stages",) else x) for key, x in leaves(pairs, _key)]
    given = {key[0]: value for key, value in settings if value is not None}
    displaced = [other for name in given for other in _DISPLACES.get(name, ())]
    if "sampler" in given and values.get("sampler") not in (None, given["sampler"]):
        displaced.append("timesteps")
    for name in displaced:
        values.pop(name, None)
    override(values, [(key, value) for key, value in settings if value is not None], source, _GROUPS.keys() - {"model"})
    values |= {key[0]: values.get(key[0]) for key, _ in settings if len(key) == 1}


def _parse(path: Path) -> Any:
    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json":
        return parse_json(text, path)
    if suffix != ".toml":
        from vcore.cli.yaml_text import parse_yaml

        return parse_yaml(text, path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise VcoreError(f"{path} is not valid TOML: {error}") from None


def read_config(path: Path, version: int) -> dict[str, Any]:
    """JSON or TOML by its suffix, and otherwise YAML, whose values all stay text. It need not state its version."""
    if not isinstance(stored := _parse(path), dict):
        raise VcoreError(f"{path} must hold `name: value` pairs")
    if str(found := stored.pop("version", version)) != str(version):
        raise VcoreError(f"{path} is of version {found!r:.20}, and this vcore reads version {version}")
    return stored


def _beside(folder: Path, key: str, value: Any) -> Any:
    """An input file that lies beside the config, by its full name. Any other value as it is."""
    if isinstance(value, dict):
        return {inner: _beside(folder, f"{key}.{inner}", item) for inner, item in value.items()}
    name = setting_name(key)
    if isinstance(value, list):
        return [_beside(folder, name, item) for item in value]
    if name in ("lora", "lora.file") and isinstance(value, str):
        from vcore.lora import split_suffixes

        nearby = str(folder / user_path(value))
        return nearby if value and os.path.lexists(split_suffixes(nearby)["file"]) else value
    if not isinstance(value, str):
        return value
    text = FromConfig(value)
    text.folder = folder
    is_option = "." in name and not name.startswith(("model", "validators"))
    return text.as_file() if is_option or name in _FILES else text


def _merge(values: dict[str, Any], path: Path) -> None:
    if path.suffix.lower() in _VIDEOS:
        from vcore.cli.rerun import settings_of

        return _override(values, settings_of(path).items(), path)
    stored = read_config(path, VERSION)
    if all(isinstance(stored.get(section), dict) for section in ("generator", "request")):
        raise VcoreError(f"{path} is nested as FastVideo's are. Put model_path, prompt and the rest at the top level")
    return _override(values, ((key, _beside(path.parent, key, value)) for key, value in stored.items()), path)


def _assignment(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise VcoreError(f"--set takes NAME=VALUE, not {assignment!r}")
    return key.strip(), text if setting_name(key).endswith("prompt") else _value(text)


def gather(configs: Iterable[Path], flags: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    """A value of None is one that was left blank."""
    values: dict[str, Any] = {}
    for config in (configs := list(configs)):
        try:
            _merge(values, user_path(config))
        except RecursionError:
            raise VcoreError(f"{config} is nested too deeply") from None
    if flags.get("prompt") is not None or flags.get("prompts") is not None:
        values = {name: value for name, value in values.items() if name not in ("prompt", "prompts")}
    _override(values, ((key, value) for key, value in flags.items() if value is not None), "the command")
    _override(values, map(_assignment, assignments), "--set")
    if videos := [config for config in configs if config.suffix.lower() in _VIDEOS]:
        from vcore.cli.rerun import find_files

        return find_files(values, videos[-1])
    return values
