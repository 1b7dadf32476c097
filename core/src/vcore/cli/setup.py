"""From a command's gathered settings to a pipeline and checked requests."""

import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from vcore.cli.prompts import Row, read_prompts, rows_of
from vcore.errors import VcoreError, listing, suggest
from vcore.files import user_path
from vcore.lora import parse_loras
from vcore.options import Options
from vcore.pipeline import Pipeline
from vcore.request import Request

log = logging.getLogger("vcore")


class PipelineOptions(Options):
    model: str | None = None
    device: str | None = None
    dtype: str | None = None
    attention: str | None = None
    attention_options: dict[str, Any] = {}
    preset: str | None = None
    model_options: dict[str, Any] = {}
    kernels: str = "auto"
    quantize: str | None = None
    teacache: bool | dict[str, Any] = False
    stages: list[str] | dict[str, dict[str, Any]] = []
    validators: bool | dict[str, bool | dict[str, Any]] = True
    lora: Any = None
    allow_unmatched: bool = False
    transformer: str | None = None
    transformer_2: str | None = None
    max_memory: str | float | None = None
    placement: str = "auto"


def among(values: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names and value is not None}


def _settings_of(pipe: Pipeline) -> set[str]:
    return pipe.model.request_type.model_fields.keys() - {"latents"}


def make_pipeline(
    values: Mapping[str, Any], own: Collection[str] = (), **fixed: Any
) -> tuple[Pipeline, dict[str, Any]]:
    """The pipeline, and the settings for its requests. `own` names the values that the command takes itself."""
    options = PipelineOptions.parse(among(values, PipelineOptions.model_fields), "settings")
    if options.allow_unmatched and not options.lora:
        raise VcoreError("--allow-unmatched goes with --lora")
    loras = [
        replace(lora, allow_unmatched=True) if options.allow_unmatched else lora for lora in parse_loras(options.lora)
    ]
    pipe = Pipeline(**{**options.model_dump(exclude={"allow_unmatched"}), "lora": loras, **fixed})
    known = {*_settings_of(pipe), *PipelineOptions.model_fields, *own}
    if unknown := sorted(values.keys() - known):
        raise VcoreError(f"unknown option {unknown[0]!r}. {suggest(unknown[0], known)}")
    return pipe, among(values, _settings_of(pipe))


def prompt_rows(file: str, pipe: Pipeline, settings: Mapping[str, Any]) -> list[Row]:
    rows = read_prompts(user_path(file), _settings_of(pipe))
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


def adapted_rows(
    pipe: Pipeline, path: Path, records: Iterable[tuple[str, Any]], adapt: Callable[[dict[str, Any]], dict[str, Any]]
) -> Iterator[Row | VcoreError]:
    def adapted(record: Any) -> Any:
        try:
            return adapt(record) if isinstance(record, dict) else record
        except VcoreError as error:
            return error

    return rows_of(((place, adapted(record)) for place, record in records), path, _settings_of(pipe))
