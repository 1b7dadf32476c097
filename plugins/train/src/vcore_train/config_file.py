"""Reads a config with its parents and overrides, and writes the result."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from vcore.commands import read_config
from vcore.errors import VcoreError
from vcore.files import atomic_write, user_path
from vcore_train.config import VERSION, Config

MAX_DEPTH = 16
# `attention: vsa` names a backend, and `attention.sparsity: 0.8` sets its option.
_NAMED = ("model", "method", "attention")


def _assign(values: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key, merging into what is there. None brings back the default."""
    if isinstance(value, Mapping) and value:
        for inner, item in value.items():
            _assign(values, f"{key}.{inner}", item)
        return
    *groups, last = (part.strip().replace("-", "_") for part in key.split("."))
    for group in (f"{group}_options" if group in _NAMED else group for group in groups):
        if not isinstance(values.get(group), dict):
            if value is None:
                return
            values[group] = {}
        values = values[group]
    if last in _NAMED[1:] and values.get(last) not in (None, value):
        values.pop(f"{last}_options", None)  # They were another component's.
    if not (value == {} and isinstance(values.get(last), dict)):
        values[last] = value


def _merge(values: dict[str, Any], path: Path, children: Sequence[Path]) -> None:
    if path.resolve() in children or len(children) >= MAX_DEPTH:
        raise VcoreError(f"{path} extends itself, or more than {MAX_DEPTH} files extend one another")
    stored = read_config(path, VERSION)
    parents = stored.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        _merge(values, path.parent / user_path(str(parent).replace("\\", "/")), [*children, path.resolve()])
    before = _validation_file(values)
    # A component's name comes first, since it clears the options of the one that it replaces.
    for key in sorted(stored, key=lambda key: key not in _NAMED):
        _assign(values, key, stored[key])
    if (file := _validation_file(values)) and file != before and os.path.lexists(beside := path.parent / file):
        values["validation"]["file"] = str(beside)


def _validation_file(values: Mapping[str, Any]) -> str | None:
    file = values["validation"].get("file") if isinstance(values.get("validation"), dict) else None
    return file if isinstance(file, str) else None


def _without_blanks(values: Mapping[str, Any], known: Any) -> dict[str, Any]:
    """A blank under a misspelt name is kept, so that it is noticed."""
    kept = {name: value for name, value in values.items() if value is not None or (known and name not in known)}
    return {name: _without_blanks(value, None) if isinstance(value, dict) else value for name, value in kept.items()}


def _value(key: str, text: str) -> Any:
    """Lists and mappings are written as YAML. Other values stay text, for the option that owns them to read."""
    try:
        return (
            yaml.load(text, yaml.BaseLoader) if text.startswith(("[", "{")) else None if text in ("", "null") else text
        )
    except (yaml.YAMLError, RecursionError):
        raise VcoreError(f"the value of {key} is not a valid list or mapping: {text!r:.80}") from None


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    values: dict[str, Any] = {}
    try:
        _merge(values, user_path(path), [])
    except RecursionError:
        raise VcoreError(f"{path} is nested too deeply") from None
    pairs = [override.partition("=") for override in overrides]
    for key, equals, text in sorted(pairs, key=lambda pair: pair[0] not in _NAMED):
        if not equals or not key.strip():
            raise VcoreError(f"an override is NAME=VALUE, not {key + equals + text!r}")
        _assign(values, key, text if key.endswith("prompt") else _value(key, text))
    return Config.parse(_without_blanks(values, Config.model_fields), str(path))


def save_config(config: Config, path: Path) -> None:
    values = {"version": VERSION, **config.model_dump(mode="json", exclude={"resume", "overwrite", "num_gpus"})}
    with atomic_write(path, overwrite=True) as partial:
        partial.write_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), encoding="utf-8")
