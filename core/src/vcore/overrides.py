"""Lays one source of settings, such as a config or a command line, over the others. It imports no torch."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from vcore.errors import VcoreError
from vcore.files import unique_keys

__all__ = ["Key", "leaves", "override"]

Key = tuple[str, ...]


def leaves(pairs: Iterable[tuple[str, Any]], key_of: Callable[[str], Key]) -> Iterator[tuple[Key, Any]]:
    """Each single setting under its full name, however it was nested. `key_of` reads a dotted name."""
    for name, value in pairs:
        if isinstance(value, Mapping) and value:
            yield from leaves(((f"{name}.{inner}", item) for inner, item in value.items()), key_of)
        else:
            yield key_of(name), value


def _check(settings: Sequence[tuple[Key, Any]], source: object) -> None:
    """None may undo another. A group may be switched on beside its options, or be cleared before them."""
    unique_keys(((".".join(key), value) for key, value in settings), source)
    options = {key[:end]: (at, key) for at, (key, _) in reversed([*enumerate(settings)]) for end in range(1, len(key))}
    for at, (key, value) in enumerate(settings):
        switches_on = isinstance(value, list | dict) or str(value).lower() in ("true", "yes", "on", "1")
        if key in options and not switches_on and (value is not None or at > options[key][0]):
            raise VcoreError(f"{source} gives both {'.'.join(key)}={value} and {'.'.join(options[key][1])}. Keep one")


def _assign(values: dict[str, Any], key: Key, value: Any, components: Collection[str]) -> None:
    *groups, last = key
    for group in groups:
        if not isinstance(found := values.get(group), dict):
            if value is None:
                return
            values[group] = {str(name): {} for name in found} if isinstance(found, list) else {}
        values = values[group]
    if last in components and values.get(last) not in (None, value):
        values.pop(f"{last}_options", None)  # They were another component's.
    # Switching a group on keeps the options that it has.
    if not (isinstance(values.get(last), dict) and (value is True or value == {})):
        values[last] = value


def override(
    values: dict[str, Any], settings: Sequence[tuple[Key, Any]], source: object, components: Collection[str]
) -> None:
    """Merge `settings` into `values`. None clears one. Naming another of `components` clears its `NAME_options`."""
    _check(settings, source)
    groups = {key[:end] for key, _ in settings for end in range(1, len(key))}
    # A group or a component's name may clear options, so it goes first. The rest keep their order, as stages must.
    leading = [(key, value) for key, value in settings if key in groups or key[-1] in components]
    rest = [(key, value) for key, value in settings if key not in groups and key[-1] not in components]
    for key, value in [*sorted(leading, key=lambda setting: len(setting[0])), *rest]:
        _assign(values, key, value, components)
