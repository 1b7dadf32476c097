"""Finds the Parquet files of a set, and reads single rows from them."""

import json
import os
import re
import threading
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vcore.errors import VcoreError
from vcore.files import LFS_ADVICE, LFS_POINTER
from vcore_train.data.manifest import MANIFEST, SHARD_KEY, Manifest, shard_name

CACHE_BYTES = 1 << 30
# FastVideo writes these beside the training rows.
_NOT_FOR_TRAINING = ("validation_parquet_dataset", "validation_dataset", "map_style_cache")


@dataclass(frozen=True)
class Shard:
    """`manifest` is None in FastVideo's sets. `mark` is the stamp and the number that the footer must have."""

    path: Path
    manifest: Manifest | None = None
    mark: tuple[str, int] | None = None


def natural(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts 2 before 10."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"([0-9]{1,18})", name))], name


@contextmanager
def open_parquet(path: Path) -> Iterator[Any]:
    """Whatever goes wrong while the file is open is reported as damage to it."""
    try:
        # Given a name, pyarrow would take it for a URL if no such file exists.
        with pa.OSFile(os.fsencode(path)) as file:
            if file.read(len(LFS_POINTER)) == LFS_POINTER:
                raise VcoreError(f"{path} {LFS_ADVICE}")
            yield pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True)
    except FileNotFoundError:
        raise VcoreError(f"{path} is missing") from None
    except (OSError, ValueError, pa.ArrowException) as error:
        raise VcoreError(f"{path} is damaged or is not Parquet: {error}") from None


def footer(file: Any) -> dict[str, Any]:
    """What `vcore prepare` noted in a shard. Empty for other files."""
    notes = json.loads((file.metadata.metadata or {}).get(SHARD_KEY, "{}"))
    return notes if isinstance(notes, dict) else {}


def _ours(folder: Path) -> Iterator[Shard]:
    manifest = Manifest.read(folder)
    if manifest.shards is None:
        raise VcoreError(f"{folder} is unfinished. Run the same `vcore prepare` again to complete it")
    stamp = manifest.stamp
    return (Shard(folder / shard_name(n), manifest, (stamp, n)) for n, rows in enumerate(manifest.shards) if rows)


def find_shards(path: Path, above: Sequence[Path] = ()) -> Iterator[Shard]:
    """Those of one file, of a set, or of all the sets under a folder."""
    try:
        if not path.is_dir():
            yield Shard(path)
        elif (path / MANIFEST).exists():
            yield from _ours(path)
        elif (real := path.resolve()) not in above:
            for entry in sorted(path.iterdir(), key=lambda entry: natural(entry.name)):
                wanted = entry.name not in _NOT_FOR_TRAINING if entry.is_dir() else entry.suffix.lower() == ".parquet"
                if wanted and not entry.name.startswith("."):
                    yield from find_shards(entry, (*above, real))
    except OSError as error:
        raise VcoreError(f"cannot read {path}: {error.strerror}") from None


@dataclass(frozen=True, slots=True)
class Group:
    """A row group. `size` is roughly its bytes in memory."""

    shard: Shard
    columns: list[str]
    number: int
    rows: int
    size: int


class RowReader:
    """Thread-safe. Parquet cannot skip to a row within a group, so the latest groups of many rows are kept."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._kept: OrderedDict[tuple[Path, int], Any] = OrderedDict()

    def cells(self, group: Group, row: int) -> dict[str, Any]:
        if group.rows == 1:
            return self._read(group).to_pylist()[0]
        with self._lock:  # One large group at a time, however many threads ask.
            if group.size > CACHE_BYTES:
                return self._stream(group, row)
            if (key := (group.shard.path, group.number)) not in self._kept:
                room = CACHE_BYTES - group.size - sum(size for _, size in self._kept.values())
                while room < 0:
                    room += self._kept.popitem(last=False)[1][1]
                self._kept[key] = self._read(group), group.size
            self._kept.move_to_end(key)
            table, _ = self._kept[key]
        return table.slice(row, 1).to_pylist()[0]

    def _read(self, group: Group) -> Any:
        with open_parquet(group.shard.path) as file:
            return file.read_row_group(group.number, group.columns, use_threads=False)

    def _stream(self, group: Group, row: int) -> dict[str, Any]:
        with open_parquet(group.shard.path) as file:
            for number, batch in enumerate(file.iter_batches(1, [group.number], group.columns, use_threads=False)):
                if number == row:
                    return batch.to_pylist()[0]
            raise ValueError("it has fewer rows than its footer says")
