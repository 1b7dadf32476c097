"""Gathers `vcore run`'s settings from a config file, flags and --set, which override one another in that order."""

import json
import re
import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from vcore.errors import VcoreError
from vcore.files import parse_json, read_text

# Other names that people and other programs use for the same settings.
_ALIASES = {
    "caption": "prompt",
    "text": "prompt",
    "steps": "num_inference_steps",
    "image_path": "image",
    "model_path": "model",
    "output_path": "output",
    "sp_size": "num_gpus",
}
# `attention: vsa` names a backend and `attention.sparsity: 0.8` sets its option; likewise for the model.
_GROUPS = {"attention": "attention_options", "model": "model_options"}


def setting_name(key: object) -> str:
    """The setting that a key or a column heading means."""
    name = re.sub(r"[\s_-]+", "_", str(key).strip().lower()).strip("_")
    return _ALIASES.get(name, name)


def _value(text: str) -> Any:
    """Lists and objects are written as JSON. Other values stay text, for the option that owns them to read."""
    if text.startswith(("[", "{")):
        try:
            return json.loads(text)
        except ValueError:
            pass
    return text


def assign(values: dict[str, Any], key: object, value: Any) -> None:
    """Set a dotted key, merging into what is there."""
    if isinstance(value, Mapping) and value:
        for inner, item in value.items():
            assign(values, f"{key}.{inner}", item)
        return
    head, *rest = str(key).split(".")
    head = setting_name(head)
    *groups, last = [_GROUPS.get(head, head) if rest else head, *rest]
    for group in groups:
        found = values.get(group)
        if not isinstance(found, dict):
            values[group] = {str(name): {} for name in found} if isinstance(found, list) else {}
        values = values[group]
    if value is not None:
        values[last] = value


def _read(path: Path) -> Any:
    import yaml

    text, suffix = read_text(path), path.suffix.lower()
    if suffix == ".json":
        return parse_json(text, path)
    try:
        return tomllib.loads(text) if suffix == ".toml" else yaml.safe_load(text)
    except (tomllib.TOMLDecodeError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise VcoreError(f"{path} is not valid {'TOML' if suffix == '.toml' else 'YAML'}: {error}") from None


def gather(config: Path | None, flags: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    if config:
        if not isinstance(stored := _read(config), dict):
            raise VcoreError(f"{config} must hold `name: value` pairs")
        try:
            for key, value in stored.items():
                assign(values, key, value)
        except RecursionError:
            raise VcoreError(f"{config} refers to itself") from None
    for key, value in flags.items():
        assign(values, key, value)
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not key.strip():
            raise VcoreError(f"--set takes NAME=VALUE, not {assignment!r}")
        assign(values, key.strip(), text if setting_name(key).endswith("prompt") else _value(text))
    return values
