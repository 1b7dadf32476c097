"""Decides where a run writes, and which of the shards that are there it keeps."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vcore.errors import VcoreError
from vcore.trainable import Trainable
from vcore_train.data.identity import differences
from vcore_train.data.manifest import Manifest
from vcore_train.prepare.folder import Notes, check_free, holds_rows, holds_set, own_shards, read_notes, remove_partials
from vcore_train.prepare.replacing import REPLACEMENT
from vcore_train.prepare.sources import Input
from vcore_train.prepare.version1 import as_version_1

log = logging.getLogger("vcore")

_SHOWN = {"lengths": "the choice of frame counts (--num-frames, --min-frames)", "buckets": "the choice of sizes"}
_DIGESTS = {"teacher": "the teacher's files", "tokenizers": "the tokenizers' or image processor's files"}


@dataclass(frozen=True)
class Work:
    """`done` has the notes of the shards in `folder` that belong to `manifest`."""

    folder: Path
    manifest: Manifest
    done: dict[int, Notes]

    def begin(self) -> None:
        """Marks the set as unfinished, and removes what another run left."""
        try:
            remove_partials(self.folder)
            for shard in () if self.done else own_shards(self.folder).values():
                shard.unlink()
        except OSError as error:
            raise VcoreError(f"cannot clear {self.folder}: {error.strerror}") from None
        self.manifest.model_copy(update={"shards": None}).write(self.folder)


def _changes(found: Manifest, plan: Manifest, trainable: Trainable) -> list[str]:
    changes = differences(found.encoders, plan.encoders, trainable)
    for name, value in plan.settings.items():
        if (before := found.settings.get(name)) == value:
            continue
        if name in _DIGESTS:
            changes.append(f"{_DIGESTS[name]} were not the same")
        else:
            changes.append(f"{_SHOWN.get(name, name)} was {before!s:.80}")
    if found.sources != plan.sources:
        changes.append("the files or captions were not the same")
    return changes


def _numbers(manifest: Manifest, inputs: Sequence[Input]) -> range:
    return range(-(-len(inputs) // manifest.inputs_per_shard))


def _resumed(folder: Path, plan: Manifest, inputs: Sequence[Input], trainable: Trainable) -> Work:
    if (found := Manifest.read(folder)).version == 1:
        plan = as_version_1(plan, inputs, trainable.model.checkpoint)
    if changes := _changes(found, plan, trainable):
        raise VcoreError(
            f"{folder} holds a set that was made otherwise: {'; '.join(changes)}. "
            "Choose another folder, or pass --overwrite to start afresh"
        )
    if found.version == 1:
        log.warning(
            f"{folder} is of version 1, which recorded only samples of the sources and weights, so a small change "
            "to them would not show. Its rows are kept; --overwrite makes them again"
        )
    notes = {number: read_notes(folder, number, found.stamp) for number in _numbers(found, inputs)}
    return Work(folder, found, {number: kept for number, kept in notes.items() if kept})


def find_work(folder: Path, plan: Manifest, inputs: Sequence[Input], trainable: Trainable, overwrite: bool) -> Work:
    """Changes nothing on disk. A set without rows is no loss, so it is replaced unasked."""
    filled = holds_set(folder) and holds_rows(folder)
    if filled and not overwrite:
        return _resumed(folder, plan, inputs, trainable)
    check_free(folder, _numbers(plan, inputs))
    if not filled:
        return Work(folder, plan, {})
    if (new := folder / REPLACEMENT).is_dir() and holds_rows(new):
        with suppress(VcoreError):  # An unfinished replacement that was made otherwise gives way to this one.
            return _resumed(new, plan, inputs, trainable)
    return Work(new, plan, {})
