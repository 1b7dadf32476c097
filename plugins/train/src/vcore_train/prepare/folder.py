"""The output folder. Shard k holds the k-th run of inputs, so shards can be written in any order and by anyone."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from torch import Tensor

from vcore.errors import VcoreError, listing
from vcore.files import atomic_write
from vcore_train.data.columns import to_cells
from vcore_train.data.manifest import MANIFEST, SHARD_KEY, Manifest, shard_name
from vcore_train.data.shards import footer, open_parquet

SKIPPED = "skipped.jsonl"
_SHARD, _PARTIAL = re.compile(r"shard-([0-9]{5})\.parquet"), re.compile(r"\.vcore-[0-9a-f]{12}\.partial")
_TYPES = {str: pa.string(), int: pa.int64(), float: pa.float64(), bytes: pa.large_binary(), list: pa.list_(pa.int64())}


@dataclass
class Notes:
    """What a shard's footer records: its rows by size, and the inputs that gave none, with the reasons."""

    sizes: Counter[str] = field(default_factory=Counter)
    skips: list[tuple[str, str]] = field(default_factory=list)


def holds_set(folder: Path) -> bool:
    """Refuses a folder that is neither empty nor one of our sets."""
    if (folder / MANIFEST).is_file():
        return True
    for entry in sorted(folder.iterdir()):
        if not entry.name.startswith("."):
            raise VcoreError(f"{folder} holds other files, such as {entry.name}, and no set. Choose another folder")
    return False


def remove_partials(folder: Path) -> None:
    """What a killed run was writing."""
    for entry in folder.glob(".vcore-*"):
        if _PARTIAL.fullmatch(entry.name):
            entry.unlink()


def _manifest(folder: Path) -> Manifest | None:
    with suppress(VcoreError):
        return Manifest.read(folder)
    return None


def _stamp(shard: Path) -> str | None:
    with suppress(VcoreError), open_parquet(shard) as file:
        return footer(file).get("stamp")
    return None


def own_shards(folder: Path) -> dict[int, Path]:
    """The files that the folder's set counts or stamped, by number. A user's file may have such a name too."""
    manifest = _manifest(folder)
    counted, stamp = (len(manifest.shards or ()), manifest.stamp) if manifest else (0, None)

    def is_own(number: int, shard: Path) -> bool:
        if number < counted:
            return True
        found = _stamp(shard)
        return found == stamp if stamp else found is not None

    named = {int(match[1]): file for file in folder.glob("shard-*") if (match := _SHARD.fullmatch(file.name))}
    return {number: shard for number, shard in named.items() if is_own(number, shard)}


def check_free(folder: Path, numbers: Iterable[int]) -> None:
    """Refuses to write these shards over files that are not the set's."""
    own = own_shards(folder)
    if taken := [shard_name(n) for n in numbers if n not in own and os.path.lexists(folder / shard_name(n))]:
        raise VcoreError(f"{folder} holds {listing(taken)}, which its set did not write. Move that elsewhere")


def holds_rows(folder: Path) -> bool:
    """Whether replacing the folder's set could lose any work."""
    if (manifest := _manifest(folder)) is None:
        return True
    return bool(own_shards(folder)) if manifest.shards is None else any(manifest.shards)


def read_notes(folder: Path, number: int, stamp: str) -> Notes | None:
    """None unless the shard is whole and belongs to this set."""
    with suppress(VcoreError), open_parquet(folder / shard_name(number)) as file:
        if ((notes := footer(file)).get("stamp"), notes.get("number")) == (stamp, number):
            return Notes(Counter(notes["sizes"]), [(name, reason) for name, reason in notes["skips"]])
    return None


class ShardWriter:
    """Rows go to the file as they come, each as a row group, so that one can be read without the others."""

    def __init__(self, file: Any) -> None:
        self.notes, self._file = Notes(), file
        self._writer: Any = None

    def _open(self, schema: Any) -> Any:
        plain = {"use_dictionary": False, "write_statistics": False, "store_schema": False}
        return pq.ParquetWriter(self._file, schema, compression="zstd", write_page_checksum=True, **plain)

    def add(self, size: str, labels: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        cells = {column: cell for name, tensor in tensors.items() for column, cell in to_cells(name, tensor).items()}
        digest = hashlib.sha256()
        for name in tensors:
            digest.update(cells[f"{name}_bytes"])
        cells = {**labels, "digest": digest.hexdigest(), **cells}
        self._writer = self._writer or self._open(pa.schema({name: _TYPES[type(cell)] for name, cell in cells.items()}))
        self._writer.write_table(pa.Table.from_pylist([cells], self._writer.schema))
        self.notes.sizes[size] += 1

    def close(self, **identity: Any) -> None:
        writer = self._writer or self._open(pa.schema({"id": pa.string()}))
        writer.add_key_value_metadata({SHARD_KEY: json.dumps({**identity, **vars(self.notes)})})
        writer.close()


@contextmanager
def writing_shard(folder: Path, number: int, stamp: str) -> Iterator[ShardWriter]:
    with atomic_write(folder / shard_name(number), overwrite=True) as partial, partial.open("wb") as file:
        writer = ShardWriter(file)
        try:
            yield writer
        except BaseException:
            with suppress(OSError):  # Pyarrow would close it later, and print the failure.
                writer.close()
            raise
        writer.close(stamp=stamp, number=number)


def finish(folder: Path, plan: Manifest, notes: Sequence[Notes], skips: Sequence[tuple[str, str]]) -> Manifest:
    """Lists the skipped inputs, and then marks the set as whole."""
    with atomic_write(folder / SKIPPED, overwrite=True) as partial:
        lines = (json.dumps({"input": name, "reason": reason}, ensure_ascii=False) + "\n" for name, reason in skips)
        partial.write_text("".join(lines), encoding="utf-8", errors="backslashreplace")
    sizes = dict(sum((shard.sizes for shard in notes), Counter()).most_common())
    counts = {"shards": [shard.sizes.total() for shard in notes], "sizes": sizes, "skipped": len(skips)}
    (manifest := plan.model_copy(update=counts)).write(folder)
    return manifest
