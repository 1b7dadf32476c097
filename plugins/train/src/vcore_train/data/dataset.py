"""Several training sets as one list of rows: those of `vcore prepare`, and FastVideo's as they are."""

import bisect
import functools
import hashlib
import itertools
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from torch import Tensor

from vcore.digests import file_digests
from vcore.errors import CheckFailed, VcoreError
from vcore.files import user_path
from vcore.runtime import Runtime
from vcore.trainable import LATENT, STATE_TIMESTEPS, STATES, Trainable
from vcore_train.data.columns import MASK, Shape, from_cells, shape_of, tensor_names
from vcore_train.data.identity import differences, identities, roles
from vcore_train.data.manifest import MANIFEST
from vcore_train.data.shards import Group, RowReader, Shard, find_shards, footer, open_parquet

MAX_ROWS = 10_000_000
MAX_ROW_BYTES = 2 << 30

LatentShape = tuple[int, int, int, int]
Combination = tuple[tuple[str, Shape], ...]


@dataclass(frozen=True)
class Sample:
    """`tensors` are on the CPU, by column. `LATENT` is the VAE's own mean, before `Trainable.normalise`."""

    id: str
    caption: str
    tensors: dict[str, Tensor]


def labels_of(cells: Mapping[str, Any]) -> tuple[str, str]:
    """A row's id and caption."""
    return str(cells.get("id") or cells.get("file_name") or ""), str(cells.get("caption") or cells.get("prompt") or "")


def _where(shard: Shard, cells: Mapping[str, Any]) -> str:
    return f"{shard.path}, row {labels_of(cells)[0]!r}"


def _check_encoders(shards: Sequence[Shard], trainable: Trainable, runtime: Runtime) -> None:
    manifests = {shard.path.parent: shard.manifest for shard in shards if shard.manifest}
    recorded = {name for manifest in manifests.values() for name in manifest.encoders}
    own = identities(trainable, runtime, sorted(recorded & roles(trainable).keys())) if manifests else {}
    for folder, manifest in manifests.items():
        if found := differences(manifest.encoders, own, trainable):
            raise VcoreError(
                f"{folder} was prepared for {manifest.model} and does not fit {trainable.model.checkpoint.name}: "
                f"{'; '.join(found)}. Run `vcore prepare` with this model"
            )


def _check_belongs(shard: Shard, file: Any) -> None:
    notes = footer(file)
    if notes and not shard.manifest:
        raise VcoreError(f"{shard.path} is part of a set. Name the set's folder, which must hold its {MANIFEST}")
    if shard.manifest and (notes.get("stamp"), notes.get("number")) != shard.mark:
        raise VcoreError(f"{shard.path} does not belong to this set. Run the same `vcore prepare` again to mend it")


class Dataset:
    """Opening reads no tensors, and refuses whatever the model could not train on.

    shapes: each row's latent shape, or None for a prompt alone.
    columns: the tensors that every row has.
    sets: each set's path and rows.
    files: the Parquet files of all sets, in order.
    fps: the commonest frame rate among the clips.
    """

    def __init__(self, paths: Sequence[Path], trainable: Trainable, runtime: Runtime) -> None:
        self._trainable, self._reader = trainable, RowReader()
        self._groups: list[Group] = []
        self._shapes: list[LatentShape | None] = []
        self._checked: dict[Combination, LatentShape | None] = {}
        self._beside: dict[tuple[Shape, str], Shape] = {}
        self._rates: Counter[float] = Counter()
        if not paths:
            raise VcoreError("no training set was named")
        sets = [(path, list(find_shards(path))) for path in map(user_path, paths)]
        _check_encoders([shard for _, shards in sets for shard in shards], trainable, runtime)
        self.sets: list[tuple[Path, range]] = []
        for path, shards in sets:
            before = len(self)
            for shard in shards:
                self._add(shard)
            if len(self) == before:
                raise VcoreError(f"{path} holds no training rows. `vcore prepare` makes a set from clips or prompts")
            self.sets.append((path, range(before, len(self))))
        self._starts = list(itertools.accumulate((group.rows for group in self._groups), initial=0))
        self.shapes: Sequence[LatentShape | None] = self._shapes
        self.columns = set.intersection(*({name for name, _ in shapes} for shapes in self._checked))
        self.files = [shard.path for _, shards in sets for shard in shards]
        self.fps = self._rates.most_common(1)[0][0] if self._rates else None

    def __len__(self) -> int:
        return len(self._shapes)

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of every byte of the files, wherever they lie."""
        return hashlib.sha256(" ".join(file_digests(self.files)).encode()).hexdigest()

    def _add(self, shard: Shard) -> None:
        with open_parquet(shard.path) as file:
            _check_belongs(shard, file)
            present = file.schema_arrow.names
            names = [name for name in tensor_names(present) if f"{name}_shape" in present]
            if not names:
                raise VcoreError(f"{shard.path} holds no tensors. `vcore prepare` makes a set from clips or prompts")
            if len(self) + file.metadata.num_rows > MAX_ROWS:
                raise VcoreError(f"the sets have more than {MAX_ROWS:,} rows, which is the limit")
            labels = [name for name in ("id", "file_name", "caption", "prompt", "fps") if name in present]
            small = [*labels, *(f"{name}_shape" for name in names)]
            large = [column for name in names for column in (f"{name}_bytes", f"{name}_dtype") if column in present]
            columns = [*small, *large]
            batches = file.iter_batches(1024, columns=small, use_threads=False)
            rows = (cells for batch in batches for cells in batch.to_pylist())
            for number in range(file.num_row_groups):
                count = file.metadata.row_group(number).num_rows
                sizes = [self._add_row(shard, cells, names) for cells in itertools.islice(rows, count)]
                if len(sizes) < count:
                    raise ValueError("it has fewer rows than its footer says")
                self._groups.append(Group(shard, columns, number, count, sum(sizes)))

    def _add_row(self, shard: Shard, cells: Mapping[str, Any], names: Sequence[str]) -> int:
        """Returns the row's bytes."""
        shapes = tuple((name, shape) for name in names if (shape := shape_of(name, cells[f"{name}_shape"])))
        if (size := 4 * sum(math.prod(shape) for _, shape in shapes)) > MAX_ROW_BYTES:
            raise VcoreError(f"{_where(shard, cells)} is larger than {MAX_ROW_BYTES >> 30} GiB, the limit for a row")
        if shapes not in self._checked:
            try:
                self._checked[shapes] = self._check({name: shape for name, shape in shapes if name != MASK})
            except VcoreError as error:
                model = self._trainable.model.checkpoint.name
                raise VcoreError(f"{_where(shard, cells)} does not fit {model}: {error}") from None
        self._shapes.append(latent := self._checked[shapes])
        if latent and latent[1] > 1 and isinstance(fps := cells.get("fps"), int | float) and 0 < fps < math.inf:
            self._rates[round(float(fps), 4)] += 1
        return size

    def _check(self, shapes: Mapping[str, Shape]) -> LatentShape | None:
        model = self._trainable.model
        states = shapes.get(STATES, ())
        if states and (len(states) != 5 or shapes.get(STATE_TIMESTEPS) != states[:1]):
            raise VcoreError(f"{STATES} must be [states, channels, t, h, w] beside as many {STATE_TIMESTEPS}")
        if latent := shapes.get(LATENT) or states[1:] or None:
            rule = model.size_rule
            least: dict[str, Any] = {"height": rule.side, "width": rule.side, "num_frames": rule.first_frames}
            model.request_for((1, *latent), model.request_type.model_construct(prompt="", **least))
        if problems := list(self._trainable.check_row(shapes)):
            raise CheckFailed(problems)
        for column in self._trainable.stream_columns.values() if LATENT in shapes else ():
            if (usual := self._beside.setdefault((shapes[LATENT], column), shapes[column])) != shapes[column]:
                found = f"its {column} is {list(shapes[column])}, and that of other clips of its size {list(usual)}"
                raise VcoreError(f"{found}. Prepare them at one frame rate, with sound for their whole length")
        return cast(LatentShape | None, latent)

    def row(self, index: int) -> Sample:
        """Safe to call from several threads."""
        if not 0 <= index < len(self):
            raise IndexError(f"row {index} of {len(self)}")
        group = self._groups[number := bisect.bisect_right(self._starts, index) - 1]
        cells = self._reader.cells(group, index - self._starts[number])
        try:
            return Sample(*labels_of(cells), from_cells(cells, foreign=group.shard.manifest is None))
        except ValueError as error:
            raise VcoreError(f"{_where(group.shard, cells)}: {error}") from None
