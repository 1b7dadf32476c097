"""Reads the tables that pair files with captions, in CSV, JSON or JSON Lines, and files of prompts alone."""

import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from vcore.commands import read_records, setting_name
from vcore.errors import VcoreError, listing
from vcore_train.prepare.names import Locator, composed
from vcore_train.prepare.segments import read_segment
from vcore_train.prepare.sources import Input, is_media

# By preference. A video outranks the image that some tables name beside it.
_FILES = ("file_name", "video", "video_path", "path", "file", "filename", "file_path", "media_path", "image", "name")
_CAPTIONS = ("prompt", "cap", "captions", "description")
_ACTIONS = ("actions", "action_path")
_ADVICE = "--caption-column names the column of captions"


def _caption(value: Any, name: str) -> str:
    if isinstance(value, list):
        # FastVideo draws one at random. The name decides here, so that a resumed run draws alike.
        texts = [text for text in value if isinstance(text, str) and text.strip()]
        return texts[zlib.crc32(ascii(composed(name)).encode()) % len(texts)] if texts else ""
    return value if isinstance(value, str) else ""


def _rows(path: Path, caption_column: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """The rows, with their captions under "prompt"."""
    wanted = (str(caption_column).strip().lower(),) if caption_column else ()

    def naming(key: object) -> str:
        name = setting_name(key)
        if str(key).strip().lower() in wanted or (not wanted and name in _CAPTIONS):
            return "prompt"
        return f"unused {key}" if name == "prompt" else name

    try:
        records = list(read_records(path, naming))
    except VcoreError as error:
        if "needs a header row" in str(error):
            column = caption_column or "caption, text or prompt"
            raise VcoreError(
                f"{path} needs a header row with a column named {column}, and no title above it. {_ADVICE}"
            ) from None
        raise VcoreError(f"{error}. {_ADVICE}" if "column for prompt" in str(error) else error) from None
    renamed = path.suffix.lower() in (".csv", ".tsv")
    for place, record in records:
        record = {caption_column or "prompt": record} if isinstance(record, str) else record
        if not isinstance(record, dict):
            raise VcoreError(f"{path}, {place} must be a prompt or an object, not {type(record).__name__}")
        filled = {key: value for key, value in record.items() if value is not None}
        if not renamed and len(keys := [key for key in filled if naming(key) == "prompt"]) > 1:
            raise VcoreError(f"{path}, {place} has more than one caption: {listing(keys)}. {_ADVICE}")
        yield place, filled if renamed else {naming(key): value for key, value in filled.items()}


def _file_column(rows: Sequence[dict[str, Any]]) -> str | None:
    """The known heading whose cells name media, or else any such heading. A list of prompts has none."""
    named = {
        key: None
        for row in rows
        for key, value in row.items()
        if key != "prompt" and isinstance(value, str) and is_media(value.strip())
    }
    present = {key for row in rows for key in row} - {"name"}
    return next((key for key in (*_FILES, *named) if key in named), next((k for k in _FILES if k in present), None))


def _clip(row: dict[str, Any], name: str, locator: Locator) -> Input:
    label, file = locator.label(name), locator.file(name)
    named = (x.strip() for column in _ACTIONS if isinstance(x := row.get(column), str) and x.strip())
    actions = next(map(locator.file, named), None)
    try:
        return Input(label, _caption(row.get("prompt"), label), file, segment=read_segment(row), actions=actions)
    except VcoreError as error:
        return Input(label, file=file, problem=str(error))


def read_table(path: Path, caption_column: str | None, folders: Sequence[Path] = ()) -> Iterator[Input]:
    """Files are looked for in `folders`, then beside the table, then in `videos` there."""
    rows = list(_rows(path, caption_column))
    column = _file_column([row for _, row in rows])
    if rows and not any("prompt" in row for _, row in rows) and (caption_column or not column):
        raise VcoreError(f"{path} has no captions under {caption_column or 'caption, text or prompt'}. {_ADVICE}")
    locator = Locator([*folders, path.parent, path.parent / "videos"])
    for place, row in rows:
        name, where = row.get(column or ""), f"{path.name}, {place}"
        if not column:
            yield Input(where, _caption(row.get("prompt"), where))
        elif not isinstance(name, str) or not (name := name.strip()):
            yield Input(where, problem=f"no file's name under {column}")
        else:
            yield _clip(row, name, locator)
