"""The file that says what made one of our sets, and whether it is whole."""

import hashlib
from pathlib import Path
from typing import Any, Self

from vcore.files import atomic_write, check_version, read_json
from vcore.options import Options
from vcore_train.data.identity import Identity

MANIFEST = "vcore-set.json"
VERSION = 2
# The key under which a shard's footer says which set it belongs to.
SHARD_KEY = b"vcore"
_SUMMARIES = {"encoders": {"__all__": {"checksums", "sketches"}}}
# Their last digits differ from one machine to another.
_SKETCHES = {"encoders": {"__all__": {"sketches"}}}


def shard_name(number: int) -> str:
    return f"shard-{number:05}.parquet"


class Manifest(Options):
    """`sources` is a digest of the inputs. `shards` has the rows in each shard, and is None until all are written."""

    version: int = VERSION
    model: str
    encoders: dict[str, Identity]
    settings: dict[str, Any]
    sources: str
    inputs_per_shard: int
    shards: list[int] | None = None
    sizes: dict[str, int] = {}
    skipped: int = 0

    @classmethod
    def read(cls, folder: Path) -> Self:
        values = read_json(path := folder / MANIFEST)
        if values.get("version") != 1:  # Version 1 has the same fields, but for the summaries of the encoders.
            check_version(values.get("version"), VERSION, path)
        return cls.parse(values, str(path))

    def write(self, folder: Path) -> None:
        with atomic_write(folder / MANIFEST, overwrite=True) as partial:
            text = self.model_dump_json(indent=1, exclude=_SUMMARIES if self.version == 1 else None)
            partial.write_text(text + "\n", encoding="utf-8")

    @property
    def stamp(self) -> str:
        """Every shard carries this, so that one from another run is never taken for this set's."""
        fields = {"encoders", "settings", "sources", "inputs_per_shard"}
        plan = self.model_dump_json(include=fields, exclude=_SUMMARIES if self.version == 1 else _SKETCHES)
        return hashlib.sha256(plan.encode()).hexdigest()
