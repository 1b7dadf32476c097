"""Reads the records of a list that people wrote: text, CSV, JSON or JSON Lines."""

import csv
import io
import logging
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from vcore.cli.spelling import setting_name
from vcore.errors import VcoreError, listing
from vcore.files import parse_json, read_text

log = logging.getLogger("vcore")

_DELIMITERS = ",;\t|"
_PROSE = ("prompt", "negative_prompt")
_NUMBER = re.compile(r"-?[\d.,]+")
_FILE_NAME = re.compile(r".+\.([A-Za-z]\w{1,3}|safetensors(:[-\d.]+)?(@\d+)?)")

Records = Iterator[tuple[str, Any]]
Naming = Callable[[object], str]


def _lines(text: str, path: Path) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith("# "):
            log.warning(f"{path} has lines that begin with #. They are taken as prompts, not as comments")
        if line.strip():
            yield f"line {number}", line


def _json_lines(text: str, path: Path) -> Records:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            yield f"line {number}", parse_json(line, path, number)


def _json(text: str, path: Path) -> Records:
    rows, shared = parse_json(text, path), {}
    if isinstance(rows, dict):
        rows, shared = rows.pop("data", None), rows
    if not isinstance(rows, list):
        raise VcoreError(f'{path} must hold a list of rows, or {{"data": [rows]}}')
    for number, row in enumerate(rows, 1):
        row = {"prompt": row} if isinstance(row, str) else row
        if isinstance(row, dict):  # What stands beside the list holds for the rows that do not say otherwise.
            own = {setting_name(key) for key, value in row.items() if value is not None}
            row = row | {key: value for key, value in shared.items() if setting_name(key) not in own}
        yield f"row {number}", row


def _delimiter(heading: str, path: Path, naming: Naming) -> str | None:
    """The one that gives a header's line a prompt column."""
    # A lone heading shows no delimiter, so the file's name decides.
    for delimiter in _DELIMITERS if path.suffix.lower() == ".csv" else f"\t{_DELIMITERS}":
        if "prompt" in map(naming, next(csv.reader([heading], delimiter=delimiter, skipinitialspace=True), [])):
            return delimiter
    return None


def _cell(name: str, text: str, delimiter: str, where: str) -> str:
    if name in ("seed", "height", "width") and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", text):
        raise VcoreError(f"{where}: write the {name} {text} without a point, which may or may not mark thousands")
    # Where commas are decimal marks, spreadsheets separate columns with something else.
    decimal = delimiter != "," and name not in (*_PROSE, "image") and re.fullmatch(r"\d+,(\d{1,2}|\d{4,})", text)
    return text.replace(",", ".") if decimal else text


def _check_cells(cells: list[str], header: list[str], line: str, heading: str, delimiter: str, where: str) -> None:
    """Refuse a row in which a prompt's own comma or semicolon may have been taken for the end of its cell."""
    if any(cells[len(header) :]):
        advice = f"Put double quotes around text that holds {delimiter!r}"
        raise VcoreError(f"{where} has {len(cells)} cells under {len(header)} headings. {advice}")
    for name, next_name, text, after in zip(header, header[1:], cells, cells[1:], strict=False):
        if delimiter not in ",;" or name not in _PROSE or not text or not after or _FILE_NAME.fullmatch(after):
            continue
        # A quote between the two cells, or no space after the delimiter, shows that they are meant as two.
        joined = re.sub(r"\s+", " ", f"{text}{delimiter} {after}")
        reads_as_one = joined in re.sub(r"\s+", " ", line).replace(f" {delimiter}", delimiter)
        if _NUMBER.fullmatch(after):
            doubtful = reads_as_one and f"{delimiter} " not in heading
        else:
            doubtful = reads_as_one or (len(cells) > len(header) and f"{text}{delimiter}{after}" in line)
        if doubtful:
            raise VcoreError(
                f"{where}: {after[:40]!r} may be the rest of {text[-40:]!r}, or belong under {next_name!r}. "
                "Put double quotes around the whole text of each cell"
            )


def _table(text: str, path: Path, naming: Naming = setting_name) -> Records:
    lines = text.split("\n")
    done = start = next((number for number, line in enumerate(lines) if line.strip(f" {_DELIMITERS}")), 0)
    try:
        if (delimiter := _delimiter(lines[start], path, naming)) is None:
            raise VcoreError(
                f"{path} needs a header row with a column named prompt or caption, and line {start + 1} has none. "
                "Remove what stands above the header. For bare prompts, use .txt"
            )
        table = io.StringIO("\n".join(lines[start:]))
        reader = csv.reader(table, delimiter=delimiter, skipinitialspace=True, strict=True)
        header = [naming(cell) for cell in next(reader)]
        if twice := {name for name in header if name and header.count(name) > 1}:
            raise VcoreError(f"{path} has more than one column for {listing(sorted(twice))}")
        done = start + reader.line_num
        for cells in reader:
            line, done = "\n".join(lines[done : start + reader.line_num]), start + reader.line_num
            where, cells = f"{path}, line {done}", [cell.strip() for cell in cells]
            if list(map(naming, cells)) == header:
                raise VcoreError(f"{where} repeats the header. Remove it")
            _check_cells(cells, header, line, lines[start], delimiter, where)
            if filled := [(name, cell) for name, cell in zip(header, cells, strict=False) if cell]:
                yield f"line {done}", {name: _cell(name, cell, delimiter, where) for name, cell in filled}
    except csv.Error as error:
        raise VcoreError(
            f"{path} is not valid CSV from line {done + 1} on ({error}). Check its double quotes"
        ) from None


_READERS = {".txt": _lines, "": _lines, ".csv": _table, ".tsv": _table, ".json": _json, ".jsonl": _json_lines}
SUFFIXES = tuple(filter(None, _READERS))


def read_records(path: Path, naming: Naming = setting_name) -> Records:
    """Each row as it stands, after its place. `naming` renames a table's headings, and one must become "prompt"."""
    if (reader := _READERS.get(path.suffix.lower())) is None:
        raise VcoreError(f"{path}: a prompts file ends in {', '.join(SUFFIXES)}. Save a spreadsheet as CSV")
    text = read_text(path)
    if text.startswith("```"):
        raise VcoreError(f"{path}, line 1: remove the lines of backticks around the text")
    # Spreadsheets save "Unicode text" as a table with tabs, under the name .txt.
    headings = text.lstrip().partition("\n")[0].split("\t")
    if reader is _lines and len(headings) > 1 and "prompt" in map(naming, headings):
        reader = _table
    return _table(text, path, naming) if reader is _table else reader(text, path)
