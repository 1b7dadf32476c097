"""Reads a config with its parents and overrides, and writes the result."""

import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from vcore.commands import read_config
from vcore.errors import VcoreError
from vcore.files import atomic_write, user_path
from vcore_train.config import VERSION, Config, listed

MAX_DEPTH = 16
# `attention: vsa` names a backend, and `attention.sparsity: 0.8` sets its option.
_NAMED = ("model", "method", "attention")
# Where one of these is given several times, all its values count.
_LISTS = (("data",), ("validation", "prompts"), ("lora", "targets"))

Key = tuple[str, ...]


def leaves(pairs: Iterable[tuple[str, Any]]) -> Iterator[tuple[Key, Any]]:
    """Each single setting under its full name, however it was spelt or nested."""
    for name, value in pairs:
        if isinstance(value, Mapping) and value:
            yield from leaves((f"{name}.{inner}", item) for inner, item in value.items())
        else:
            *groups, last = (part.strip().replace("-", "_") for part in name.split("."))
            yield (*(f"{group}_options" if group in _NAMED else group for group in groups), last), value


def _settings(pairs: Iterable[tuple[str, Any]], where: str) -> dict[Key, Any]:
    """Those of one file or command line, in which none may cancel another."""
    found: dict[Key, Any] = {}
    for key, value in leaves(pairs):
        earlier = found.get(key, value)
        if earlier == value:
            found[key] = value
        elif key in _LISTS and earlier and value:
            found[key] = [*listed(earlier), *listed(value)]
        else:
            raise VcoreError(f"{where}: {'.'.join(key)} is given twice, as {earlier!r:.40} and {value!r:.40}")
    for (first, value), (second, later) in itertools.combinations(found.items(), 2):
        # A group may be switched on beside its options, or be cleared before them.
        cancelled = second[: len(first)] == first and value is not None and not _switches_on(value)
        if cancelled or (first[: len(second)] == second and not _switches_on(later)):
            raise VcoreError(
                f"{where}: {'.'.join(first)} and {'.'.join(second)} are both given, and only one can count"
            )
    return found


def _switches_on(value: Any) -> bool:
    return str(value).lower() in ("true", "{}")


def _assign(values: dict[str, Any], key: Key, value: Any) -> None:
    """Merges into what is there. None brings back the default."""
    *groups, last = key
    for group in groups:
        if not isinstance(values.get(group), dict):
            if value is None:
                return
            values[group] = {}
        values = values[group]
    if last in _NAMED[1:] and values.get(last) not in (None, value):
        values.pop(f"{last}_options", None)  # They were another component's.
    if not (value == {} and isinstance(values.get(last), dict)):
        values[last] = value


def _apply(values: dict[str, Any], pairs: Iterable[tuple[str, Any]], where: str) -> None:
    settings = _settings(pairs, where)
    # A group or a component's name comes before its options, since it may clear those that were there.
    for key in sorted(settings, key=len):
        _assign(values, key, settings[key])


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


def _override(override: str) -> tuple[str, Any]:
    """Lists and mappings are written as YAML. Other values stay text, for the option that owns them to read."""
    key, equals, text = override.partition("=")
    if not equals or not key.strip():
        raise VcoreError(f"an override is NAME=VALUE, not {override!r}")
    if key.endswith("prompt"):
        return key, text
    if not text.startswith(("[", "{")):
        return key, None if text in ("", "null") else text
    try:
        return key, yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError):
        raise VcoreError(f"the value of {key} is not a valid list or mapping: {text!r:.80}") from None


def load_config(path: Path, overrides: Sequence[str] = ()) -> Config:
    values: dict[str, Any] = {}
    try:
        _merge(values, user_path(path), [])
    except RecursionError:
        raise VcoreError(f"{path} is nested too deeply") from None
    _apply(values, map(_override, overrides), "the command line")
    return Config.parse(_without_blanks(values, Config.model_fields), str(path))


def save_config(config: Config, path: Path) -> None:
    values = {"version": VERSION, **config.model_dump(mode="json", exclude={"resume", "overwrite", "num_gpus"})}
    with atomic_write(path, overwrite=True) as partial:
        partial.write_text(yaml.safe_dump(values, sort_keys=False, allow_unicode=True), encoding="utf-8")
