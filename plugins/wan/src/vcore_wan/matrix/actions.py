"""Reads actions: a script of keys and how long they are held, a table with a row for each frame, or an array."""

import math
import os
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from torch import Tensor

from vcore.errors import VcoreError, listing
from vcore.files import read_text, user_path
from vcore.options import Options
from vcore.request import Media
from vcore.tensorfile import read_header
from vcore.weights import read_tensor
from vcore_wan.matrix.controls import NONE, TURN, Controls, plain
from vcore_wan.matrix.spec import MOUSE

MAX_FRAMES, MAX_BYTES, MAX_VALUE = 1_000_000, 64 << 20, 1000
_NUMBER = r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?"
_DURATION = re.compile(rf"(?:^|[\s,;:])({_NUMBER})\s*(s|sec|seconds?|f|frames?)?$")
_MOVE = re.compile(rf"\bmouse[\s,;]+({_NUMBER})[\s,;]+({_NUMBER})")
_COMMENT = re.compile(r"#(?!n/a|div/0!|value!|ref!|name\?|num!|null!).*")  # But not a spreadsheet's error.
_LOOKS = {"look-up": (TURN, 0), "look-down": (-TURN, 0), "look-left": (0, -TURN), "look-right": (0, TURN)}
_TRUTHS = {"true": 1.0, "false": 0.0, "": 0.0}
Lines = Sequence[tuple[int, str]]


def _step(line: str, controls: Controls) -> tuple[list[float], float, bool]:
    """A script's line: its row, how long that lasts, and whether that is in seconds."""
    moves = [(float(pitch), float(yaw)) for pitch, yaw in _MOVE.findall(line)]
    line = _MOVE.sub(" ", line).rstrip(",; \t")
    if re.search(r"\d,\d", line):
        raise VcoreError("write a fraction with a point, as in 1.5s")
    if not (duration := _DURATION.search(line)):
        raise VcoreError("a line ends with how long it lasts, as in `forward 2s` or `forward 50` for frames")
    amount, in_seconds = float(duration[1]), (duration[2] or "").startswith("s")
    if not 0 < amount <= MAX_FRAMES or not (in_seconds or amount.is_integer()):
        raise VcoreError(f"{duration[1]} is not a whole number of frames up to {MAX_FRAMES:,}, or seconds as in 1.5s")
    words = [plain(word) for word in re.findall(r"[^\s,;:+]+", line[: duration.start()])]
    moves += [_LOOKS[word] for word in words if word in _LOOKS]
    keys = [controls.key(word) for word in words if word not in (*_LOOKS, "wait", NONE)]
    if NONE in controls.keys and len(set(keys)) > 1:
        raise VcoreError("this model takes one key at a time")
    return controls.row(keys, [sum(move[axis] for move in moves) for axis in range(MOUSE)]), amount, in_seconds


def _script(lines: Lines, controls: Controls, fps: float) -> Tensor:
    rows, ends = [], [0.0]
    for number, line in lines:
        try:
            row, amount, in_seconds = _step(line, controls)
        except VcoreError as error:
            raise VcoreError(f"line {number}: {error}") from None
        rows.append(row)
        ends.append(ends[-1] + amount * (fps if in_seconds else 1))
    if ends[-1] > MAX_FRAMES:
        raise VcoreError(f"it lasts more than {MAX_FRAMES:,} frames, the limit")
    # Rounding the times, and not the lengths, keeps the whole as long as it says.
    return torch.tensor(rows).repeat_interleave(torch.tensor([round(end) for end in ends]).diff(), 0)


def _cells(line: str) -> list[str]:
    """Where commas do not part the cells, they are decimal ones."""
    mark = next((mark for mark in ";\t," if mark in line), None)
    return [cell.strip().replace(",", ".") for cell in line.replace('"', "").split(mark)]


def _is_value(cell: str) -> bool:
    return cell in _TRUTHS or re.fullmatch(_NUMBER, cell) is not None


def _names_a_column(cell: str, controls: Controls) -> bool:
    return cell == "frame" or plain(cell) in (*controls.columns, *sum(controls.keyboard.values(), ()))


def _headings(first: list[str], above: str, controls: Controls) -> tuple[list[str] | None, bool]:
    """A table's headings, and whether they are its first line.

    NumPy writes them in a comment `above` it, and dataframes number the columns that have no names.
    """
    if not all(map(_is_value, first)):
        return first, True
    numbers = first[not first[0] :]
    fits = len(numbers) > MOUSE and len(numbers) in (len(controls.keys), len(controls.columns))
    if fits and numbers == [str(number) for number in range(len(numbers))]:
        return [*first[: not first[0]], *controls.columns[: len(numbers)]], True
    named = _cells(above.partition("#")[2].lower())
    is_heading = len(named) == len(first) and all(_names_a_column(x, controls) and not _is_value(x) for x in named)
    return named if is_heading else None, False


def _table(lines: Lines, above: str, controls: Controls) -> Tensor:
    first, values = _cells(lines[0][1]), []
    headings, is_first_line = _headings(first, above, controls)
    for number, line in lines[is_first_line:]:
        if len(cells := _cells(line)) != len(first) or not all(map(_is_value, cells)):
            raise VcoreError(f"line {number}: a row of this table is {len(first)} numbers, not {line[:40]!r}")
        values.append([_TRUTHS[cell] if cell in _TRUTHS else float(cell) for cell in cells])
        if headings and "frame" in headings and len(values) > 1:
            before, frame = (row[headings.index("frame")] for row in values[-2:])
            if frame != before + 1:
                raise VcoreError(f"line {number}: frame {frame:g} follows {before:g}, but each frame needs its row")
    if headings is None:
        return torch.tensor(values)
    if not values:
        raise VcoreError("it has no rows. If it is a script, each line ends with how long it lasts, as in `forward 2s`")
    # Dataframes write their index under no heading.
    given = [(name, x) for name, x in zip(headings, torch.tensor(values).T, strict=True) if name not in ("", "frame")]
    named = {name if name in controls.columns else controls.key(name): x for name, x in given}
    if len(named) < len(given):
        raise VcoreError("two of its columns are for the same key")
    return torch.stack([named.get(name, torch.zeros(len(values))) for name in controls.columns], 1)


def _text(text: str, controls: Controls, fps: float) -> Tensor:
    written = re.sub(r"\Asep=.$", "", text, flags=re.MULTILINE).split("\n")  # A hint for spreadsheets.
    numbered = list(enumerate((_COMMENT.sub("", line.lower()).replace("\N{MINUS SIGN}", "-") for line in written), 1))
    if not (lines := [(number, line) for number, line in numbered if line.strip(",; \t")]):
        raise VcoreError("it holds no actions")
    first = _cells(lines[0][1])
    is_table = all(map(_is_value, first)) or not re.search(r"(?<![a-z\d])\.?\d", lines[0][1])
    if is_table and (len(first) > 1 or len(lines) == 1 or all(map(_is_value, _cells(lines[1][1])))):
        if any("" in _cells(line) for _, line in lines[1:]):  # Where a blank is 0, a row of blanks is a frame.
            lines = [(number, line) for number, line in numbered[lines[0][0] - 1 : lines[-1][0]] if line.strip(" ")]
        return _table(lines, ["", *written][lines[0][0] - 1], controls)
    return _script([(number, line.replace('"', "")) for number, line in lines], controls, fps)


class _Array(Options):
    model_config = Options.model_config | {"arbitrary_types_allowed": True}
    array: Annotated[Tensor, Media("array")]


def _matrix(value: Any) -> Tensor:
    array = _Array.parse({"array": value}, "actions").array.detach().cpu()
    array = array[0] if array.ndim == 3 and len(array) == 1 else array
    if array.ndim != 2 or array.is_complex():
        raise VcoreError(f"an array of actions is [frames, columns] of real numbers, not {list(array.shape)}")
    return array.float()


def _joined(parts: Mapping[str, Any], controls: Controls) -> Tensor:
    if "keyboard" not in parts or parts.keys() - {"keyboard", "mouse"}:
        raise VcoreError(f"the arrays must be named keyboard and mouse, not {listing(map(str, parts)) or 'nothing'}")
    arrays = [_matrix(parts[name]) for name in ("keyboard", "mouse") if name in parts]
    wanted = [(len(arrays[0]), len(controls.keys)), *[(len(arrays[0]), MOUSE)] * controls.has_mouse]
    if (shapes := [tuple(array.shape) for array in arrays]) != wanted[: len(arrays)]:
        raise VcoreError(f"this model takes arrays of {listing(map(str, wanted))}, not {listing(map(str, shapes))}")
    return torch.cat(arrays, 1)


def _file(path: Path, controls: Controls, fps: float) -> Tensor:
    try:
        with path.open("rb") as file:
            start = file.read(128)
        if path.stat().st_size > MAX_BYTES:
            raise VcoreError(f"it is larger than {MAX_BYTES >> 20} MiB, the limit")
        if start.startswith(b"PK\3\4"):
            with np.load(path) as arrays:
                if sum(member.file_size for member in arrays.zip.infolist()) > MAX_BYTES:
                    raise VcoreError(f"it holds more than {MAX_BYTES >> 20} MiB, the limit")
                if not all(name.endswith(".npy") for name in arrays.zip.namelist()):
                    raise VcoreError("it is not an .npz file. Save a spreadsheet as CSV, or a tensor with np.save")
                return _joined(dict(arrays), controls)
    except OSError as error:
        raise VcoreError(error.strerror or str(error)) from None
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error):
        raise VcoreError("it is not an .npz file of plain arrays") from None
    if start.startswith(b"\x93NUMPY") and b"'|O'" in start:
        raise VcoreError("it is pickled, which vcore does not open. Save it with np.savez(keyboard=..., mouse=...)")
    if path.suffix.lower() == ".safetensors":
        arrays = {name: read_tensor(tensor) for name, tensor in read_header(path).items()}
        return _matrix(*arrays.values()) if len(arrays) == 1 else _joined(arrays, controls)
    return _matrix(path) if start.startswith(b"\x93NUMPY") else _text(read_text(path), controls, fps)


def read_actions(source: Any, controls: Controls, fps: float) -> Tensor:
    """Float32 [frames, columns], from a file, an array, or arrays named keyboard and, if it moves, mouse."""
    is_file, keys = isinstance(source, str | os.PathLike), len(controls.keys)
    try:
        if is_file:
            rows = _file(user_path(source), controls, fps)
        elif isinstance(source, Mapping):
            rows = _joined(source, controls)
        else:
            rows = _matrix(source if isinstance(source, Tensor | list | tuple) else np.asarray(source))
        if rows.shape[1] not in (keys, len(controls.columns)):
            raise VcoreError(f"it has {rows.shape[1]} columns, and this model's are {', '.join(controls.columns)}")
        if not 0 < len(rows) <= MAX_FRAMES:
            raise VcoreError(f"it must have from 1 to {MAX_FRAMES:,} frames, not {len(rows):,}")
        if not math.isfinite(most := rows.abs().max().item()) or most > MAX_VALUE:
            raise VcoreError(f"its numbers must lie between -{MAX_VALUE} and {MAX_VALUE}")
    except VcoreError as error:
        raise VcoreError(f"the actions{f' in {source}' if is_file else ''}: {error}") from None
    rows = torch.nn.functional.pad(rows, (0, len(controls.columns) - rows.shape[1]))
    if NONE in controls.keys:
        rows[~rows[:, :keys].any(1), controls.keys.index(NONE)] = 1
    return rows
