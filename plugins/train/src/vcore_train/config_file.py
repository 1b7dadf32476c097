"""Reads a config with its parents and overrides, and writes the result."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from vcore.commands import read_config
from vcore.errors import VcoreError
from vcore.files import atomic_write, user_path
from vcore.overrides import Key, leaves, override
from vcore_train.config import VERSION, Config, listed

MAX_DEPTH = 16
# `attention: vsa` names a backend, and `attention.sparsity: 0.8` sets its option.
_NAMED = ("model", "method", "attention")
# Where one of these is given several times, all its values count.
_LISTS = (("data",), ("validation", "prompts"), ("lora", "targets"), ("lora", "start"))
# Giving one of a pair undoes the other.
_ALTERNATIVES = (("steps", "epochs"), ("repeats", "weights"))


def key_of(name: str) -> Key:
    *groups, last = (part.strip().replace("-", "_") for part in name.split("."))
    return *(f"{group}_options" if group in _NAMED else group for group in groups), last


def _apply(values: dict[str, Any], pairs: Iterable[tuple[str, Any]], where: str) -> None:
    """None brings back the default."""
    settings = list(leaves(pairs, key_of))
    for name in _LISTS:
        given = [value for key, value in settings if key == name]
        if all(given) and any(value != given[0] for value in given):
            joined = [item for value in given for item in listed(value)]
            settings = [(key, joined if key == name else value) for key, value in settings]
    for one, other in (*_ALTERNATIVES, *(pair[::-1] for pair in _ALTERNATIVES)):
        if any(key == (one,) and value for key, value in settings):
            values.pop(other, None)
    override(values, settings, where, _NAMED[1:])


def _merge(values: dict[str, Any], path: Path, children: Sequence[Path]) -> None:
    if path.resolve() in children or len(children) >= MAX_DEPTH:
        raise VcoreError(f"{path} extends itself, or more than {MAX_DEPTH} files extend one another")
    stored = read_config(path, VERSION)
    parents = stored.pop("extends", None) or []
    for parent in parents if isinstance(parents, list) else [parents]:
        _merge(values, path.parent / user_path(str(parent).replace("\\", "/")), [*children, path.resolve()])
    before = _validation_file(values)
    _apply(values, stored.items(), str(path))
    if (file := _validation_file(values)) and file != before and os.path.lexists(beside := path.parent / file):
        values["validation"]["file"] = str(beside)


def _validation_file(values: Mapping[str, Any]) -> str | None:
    file = values["validation"].get("file") if isinstance(values.get("validation"), dict) else None
    return file if isinstance(file, str) else None


def _without_blanks(values: Mapping[str, Any], known: Any) -> dict[str, Any]:
    """A blank under a misspelt name is kept, so that it is noticed."""
    kept = {name: value for name, value in values.items() if value is not None or (known and name not in known)}
    return {name: _without_blanks(value, None) if isinstance(value, dict) else value for name, value in kept.items()}


class _Loader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping = super().construct_mapping(node, deep)
        if len(mapping) < len(node.value):
            [(name, _)] = Counter(key.value for key, _ in node.value).most_common(1)
            raise VcoreError(f"the command line: {name} is given twice in one mapping")
        return mapping


def _assignment(assignment: str) -> tuple[str, Any]:
    """Lists and mappings are written as YAML. Other values stay text, for the option that owns them to read."""
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise VcoreError(f"an override is NAME=VALUE, not {assignment!r}")
    if key.endswith("prompt"):
        return key, text
    if not text.startswith(("[", "{")):
        return key, None if text in ("", "null") else text
    try:
        return key, yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError):
        raise VcoreError(f"the value of {key} is not a valid list or mapping: {text!r:.80}") from None


def load_config(
    path: Path | None, overrides: Sequence[str] = (), flags: Mapping[str, Any] = {}, defaults: Mapping[str, Any] = {}
) -> Config:
    values: dict[str, Any] = {}
    _apply(values, defaults.items(), "the defaults")
    try:
        if path:
            _merge(values, user_path(path), [])
    except RecursionError:
        raise VcoreError(f"{path} is nested too deeply") from None
    _apply(values, [*flags.items(), *map(_assignment, overrides)], "the command line")
    return Config.parse(_without_blanks(values, Config.model_fields), str(path or "the command line"))


def save_config(config: Config, path: Path) -> None:
    values = {"version": VERSION, **config.model_dump(mode="json", exclude={"resume", "overwrite", "num_gpus"})}
    with atomic_write(path, overwrite=True) as partial:
        partial.write_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), encoding="utf-8")
