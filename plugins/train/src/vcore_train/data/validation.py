"""Turns FastVideo's validation files, and our prompts files, into requests."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import pyarrow as pa

from vcore import Pipeline
from vcore.commands import beside, read_records, requests_for, setting_name
from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.media.read import read_frames
from vcore.request import Request
from vcore_train.data.shards import open_parquet

log = logging.getLogger("vcore")

MAX_ROWS = 10_000
MAX_ARROW_BYTES = 1 << 30
# FastVideo's rows name these for comparison or for other kinds of model.
_UNUSED = ("ref_video", "control_image_path", "control_video_path")


def _table(path: Path) -> Any:
    if path.suffix.lower() == ".parquet":
        with open_parquet(path) as file:
            _check_count(path, file.metadata.num_rows)
            return file.read([name for name in file.schema_arrow.names if not name.endswith("_bytes")])
    try:
        if path.stat().st_size > MAX_ARROW_BYTES:
            raise VcoreError(f"{path} is larger than {MAX_ARROW_BYTES >> 30} GiB, the limit for Arrow files")
        data = path.read_bytes()
        table = (pa.ipc.open_file if data.startswith(b"ARROW1") else pa.ipc.open_stream)(data).read_all()
        table.validate(full=True)
    except (OSError, pa.ArrowException) as error:
        raise VcoreError(f"cannot read {path} as Arrow: {getattr(error, 'strerror', None) or error}") from None
    _check_count(path, len(table))
    return table


def _check_count(path: Path, rows: int) -> None:
    if rows > MAX_ROWS:
        raise VcoreError(f"{path} has more than {MAX_ROWS:,} rows, the limit for validation")


def _records(path: Path) -> Iterator[tuple[str, Any]]:
    if path.suffix.lower() not in (".parquet", ".arrow", ".feather"):
        yield from read_records(path)
        return
    rows = _table(path).to_pylist()
    if rows and "text_embedding_shape" in rows[0]:
        # FastVideo once encoded its validation prompts in advance, behind the negative prompt and with dummy sizes.
        negative, *captions = (row.get("caption") for row in rows)
        rows = [{"prompt": caption, "negative_prompt": negative} for caption in captions]
    for number, row in enumerate(rows, 1):
        # Dataframes hold a blank number as NaN.
        yield f"row {number}", {name: value for name, value in row.items() if value == value and value != ""}


def _with_image(record: dict[str, Any], file: Path, takes_image: str) -> dict[str, Any]:
    """As in FastVideo, one file serves models that take an image and models that do not."""
    names = {key: setting_name(key) for key in record}
    media = {names[key]: value for key, value in record.items() if names[key] in ("image", "video_path") and value}
    record = {key: value for key, value in record.items() if names[key] not in ("image", "video_path", *_UNUSED)}
    record = {"actions" if names[key] == "action_path" else key: value for key, value in record.items()}
    if image := media.get("image"):
        if takes_image == "never":
            log.warning(f"{file}: the rows' images are not used, since this model makes video from text alone")
        elif takes_image == "always" or os.path.lexists(beside(file.parent, image)):
            record["image"] = image
        else:
            log.warning(f"{file}: the image {image} is missing, so its row is made from text alone")
    elif takes_image == "always" and (video := media.get("video_path")):
        with closing(read_frames(beside(file.parent, video))) as frames:
            record["image"] = next(frames, None)
    return record


def validation_requests(file: Path, pipe: Pipeline, settings: Mapping[str, Any]) -> list[Request]:
    """A checked request for each row. What a row says outranks `settings`, and the seed is 0 unless one says."""
    file = user_path(file)
    records = list(_records(file))
    _check_count(file, len(records))
    given = {"seed": 0} | {name: value for name, value in settings.items() if value is not None}
    few_steps = getattr(pipe.defaults(**given), "timesteps", None)

    def adapt(record: dict[str, Any]) -> dict[str, Any]:
        names = {setting_name(key): key for key, value in record.items() if value is not None}
        # A student is usually validated on its teacher's file.
        if few_steps and "num_inference_steps" in names and "timesteps" not in names:
            log.warning(f"{file}: the rows' steps are not used, since this model has {len(few_steps)} of its own")
            del record[names["num_inference_steps"]]
        return _with_image(record, file, pipe.model.takes_image)

    return requests_for(pipe, file, records, given, adapt)
