"""Turns the records of a prompts file into each video's settings."""

import difflib
import logging
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vcore.cli.records import read_records
from vcore.cli.spelling import setting_name
from vcore.errors import VcoreError, listing
from vcore.files import beside, unique_keys
from vcore.lora import Lora, parse_loras
from vcore.request import Request

log = logging.getLogger("vcore")

MAX_ROWS = 100_000


@dataclass(frozen=True)
class Row:
    where: str
    settings: dict[str, Any]


@contextmanager
def about(where: str) -> Iterator[None]:
    """Begin an error's message with the row's place, if it has one."""
    try:
        yield
    except VcoreError as error:
        if not where:
            raise
        raise VcoreError(f"{where}: {error}") from error


def _settings(record: Any, where: str, folder: Path, inputs: Collection[str]) -> dict[str, Any]:
    record = {"prompt": record} if isinstance(record, str) else record
    if not isinstance(record, dict):
        raise VcoreError(f"{where} must be a prompt or an object, not {type(record).__name__}")
    settings = unique_keys(((setting_name(key), value) for key, value in record.items() if value is not None), where)
    if not isinstance(prompt := settings.get("prompt"), str) or not prompt.strip():
        raise VcoreError(f"{where} has no text under prompt or caption")
    settings["prompt"] = prompt.strip()
    if "lora" in settings:
        with about(where):
            settings["lora"] = _loras(settings["lora"], folder)
    files = {name: settings.pop(name) for name in inputs if name in settings}
    return settings | {name: _input(value, folder) for name, value in files.items() if hasattr(value, "shape") or value}


def _loras(cell: Any, folder: Path) -> tuple[Lora, ...]:
    """A table's cell holds several between bars. Each is looked for beside the file first."""
    given = [text.strip() for text in cell.split("|") if text.strip()] if isinstance(cell, str) else cell
    nearby = ((lora, beside(folder, lora.file)) for lora in parse_loras(given))
    return tuple(replace(lora, file=str(path)) if os.path.lexists(path) else lora for lora, path in nearby)


def _input(value: Any, folder: Path) -> Any:
    if isinstance(value, list):
        return [_input(item, folder) if isinstance(item, str) else item for item in value]
    return value if hasattr(value, "shape") else beside(folder, value)


def _row(record: Any, where: str, folder: Path, kind: type[Request], own: Collection[str], others: set[str]) -> Row:
    settings, known = _settings(record, where, folder, kind.inputs()), {*kind.model_fields, *own}
    for name in settings.keys() - known - others:
        near = difflib.get_close_matches(name, known, 1, 0.75)
        # `prompt_id` and `weight` are columns of their own, not slips.
        if near and not name.startswith(f"{near[0]}_") and name != "weight":
            raise VcoreError(f"{where}: unknown setting {name!r}. Did you mean {near[0]!r}?")
        others.add(name)
    return Row(where, {name: value for name, value in settings.items() if name in known})


def rows_of(
    records: Iterable[tuple[str, Any]],
    path: Path,
    kind: type[Request],
    adapt: Callable[[Any], Any] = dict,
    own: Collection[str] = (),
) -> Iterator[Row | VcoreError]:
    """Each record as a row once `adapt` has changed it, or as what is wrong with it."""
    others: set[str] = set()
    count = 0
    for count, (place, record) in enumerate(records, 1):
        if count > MAX_ROWS:
            raise VcoreError(f"{path} has more than {MAX_ROWS:,} rows, which is the limit")
        try:
            with about(where := f"{path}, {place}"):
                adapted = adapt(record) if isinstance(record, dict) else record
            yield _row(adapted, where, path.parent, kind, own, others)
        except VcoreError as error:
            yield error
    if not count:
        raise VcoreError(f"{path} holds no prompts")
    if others:
        log.warning(f"{path}: these columns are not settings, and are not used: {listing(map(repr, sorted(others)))}")


def read_prompts(path: Path, kind: type[Request], own: Collection[str] = ()) -> list[Row]:
    """Each row's settings and `own` columns. Other columns get a warning, or an error if they look mistyped."""
    rows = []
    for row in rows_of(read_records(path), path, kind, own=own):
        if isinstance(row, VcoreError):
            raise row
        rows.append(row)
    return rows
