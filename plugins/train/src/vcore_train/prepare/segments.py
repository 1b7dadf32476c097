"""The part of a video that a table's row names."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vcore.errors import VcoreError

# By preference: the headings of a start and an end, and how many of their units make a second. None counts frames.
_COLUMNS = (
    ("start", "end", 1),
    ("start_time", "end_time", 1),
    ("start_timestamp", "end_timestamp", 1),
    ("timestamp_start", "timestamp_end", 1),
    ("start_s", "end_s", 1),
    ("start_sec", "end_sec", 1),
    ("start_seconds", "end_seconds", 1),
    ("start_ms", "end_ms", 1000),
    ("start_frame", "end_frame", None),
)
_NUMBER = re.compile(r"(\d{1,12}(\.\d*)?|\.\d+)([eE][+-]?0*\d)?")
_CLOCK = re.compile(r"(?:([0-9]{1,4}):)?([0-9]{1,4}):([0-5][0-9](?:[.,][0-9]+)?)")


@dataclass(frozen=True, slots=True)
class Segment:
    """In seconds, or with `in_frames` in the source's frames, counted from 0. The end is left out."""

    start: float = 0
    end: float = math.inf
    in_frames: bool = False

    def __str__(self) -> str:
        end = "" if self.end == math.inf else f"{self.end:.12g}"
        return f"{self.start:.12g}-{end}{'f' if self.in_frames else 's'}"


WHOLE = Segment()


def _position(column: str, value: Any, per_second: int | None) -> float:
    text = f"{value:.6f}" if isinstance(value, float) else str(value).strip()
    if per_second == 1:
        if clock := _CLOCK.fullmatch(text):
            return int(clock[1] or 0) * 3600 + int(clock[2]) * 60 + float(clock[3].replace(",", "."))
        text = text.removesuffix("s").rstrip()
    if not _NUMBER.fullmatch(text) or not (per_second or float(text).is_integer()):
        expected = {1: "seconds or a time such as 1:02.5", 1000: "milliseconds", None: "a frame's number"}[per_second]
        raise VcoreError(f"its {column} must be {expected}, not {value!r:.40}")
    return float(text) / (per_second or 1)


def read_segment(row: Mapping[str, Any]) -> Segment:
    """A blank start or end is the video's own, unless the start is in seconds and has a `duration` beside it."""
    # Dataframes write a blank number as NaN.
    cells = {
        name.replace("_(", "_").removesuffix(")"): value
        for name, value in row.items()
        if str(value).strip().lower() not in ("", "nan")
    }
    for first, last, per_second in _COLUMNS:
        if first in cells or last in cells:
            start, end = _position(first, cells.get(first, 0), per_second), math.inf
            if last in cells:
                end = _position(last, cells[last], per_second)
            elif "duration" in cells and per_second == 1:
                end = start + _position("duration", cells["duration"], per_second)
            if end <= start:
                raise VcoreError(f"its {last} must come after its {first}")
            return Segment(start, end, per_second is None)
    return WHOLE
