"""From a command's gathered settings to a pipeline and checked requests."""

import logging
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from vcore.cli.config import FromConfig
from vcore.cli.prompts import Row, read_prompts
from vcore.errors import VcoreError, listing, suggest
from vcore.files import user_path
from vcore.pipeline import LoadOptions, Pipeline
from vcore.request import Request

log = logging.getLogger("vcore")

# A command decides how its ranks are used.
_LOAD_OPTIONS = LoadOptions.model_fields.keys() - {"num_gpus", "sp_size", "tp_size", "dp_size"}


def among(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names and value is not None}


def _located(value: Any) -> Any:
    if isinstance(value, list):
        return [_located(item) for item in value]
    return value.as_file() if isinstance(value, FromConfig) else value


def make_pipeline(
    values: Mapping[str, Any], own: Collection[str] = (), **fixed: Any
) -> tuple[Pipeline, dict[str, Any]]:
    """The pipeline, and the settings for its requests. `own` names the values that the command takes itself."""
    pipe = Pipeline(**{**among(values, _LOAD_OPTIONS), **fixed})
    if (options := pipe._engine.components.options).allow_unmatched and values.get("prompt") and not options.lora:
        raise VcoreError("--allow-unmatched goes with --lora")
    kind = pipe.request_type
    known = {*kind.model_fields, *_LOAD_OPTIONS, *own}
    if unknown := sorted(values.keys() - known):
        raise VcoreError(f"unknown option {unknown[0]!r}. {suggest(unknown[0], known)}")
    settings = among(values, kind.model_fields.keys() - {"lora"})
    return pipe, {name: _located(value) if name in kind.inputs() else value for name, value in settings.items()}


def prompt_rows(file: str, pipe: Pipeline, settings: Mapping[str, Any], own: Collection[str] = ()) -> list[Row]:
    rows = read_prompts(user_path(file), pipe.request_type, own)
    if both := settings.keys() & {name for row in rows for name in row.settings}:
        log.warning(f"rows of {file} have their own {listing(sorted(both))}, which outranks the command's")
    return rows


def requests_of(
    pipe: Pipeline, rows: Iterable[Row | VcoreError], settings: Mapping[str, Any]
) -> Iterator[tuple[Row, Request]]:
    """Each row's request, up to the first bad row. All bad rows are then reported together."""
    mistakes = []
    for row in rows:
        if isinstance(row, VcoreError):
            mistakes.append(str(row))
            continue
        try:
            request = pipe.request(**{**settings, **row.settings})
        except VcoreError as error:
            mistakes.append(f"{row.where}: {error}")
        if not mistakes:
            yield row, request
    if mistakes := list(dict.fromkeys(mistakes)):  # A row comes once for each seed.
        more = [f"and {len(mistakes) - 10} more rows"] if len(mistakes) > 10 else []
        raise VcoreError("\n".join(mistakes[:10] + more))
