"""Digests of what a set is made from, by which a rerun knows that it has the same work to do."""

import hashlib
import itertools
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from vcore.checkpoint import Checkpoint
from vcore.digests import file_digest
from vcore.errors import VcoreError
from vcore.parts import Part, Weights
from vcore_train.prepare.sources import Input

_FILES_AT_ONCE = 1024


def _contents(file: Path) -> str | None:
    """None for a file that cannot be read, which will be skipped."""
    with suppress(VcoreError):
        return file_digest(file)
    return None


def sources_digest(inputs: Sequence[Input]) -> str:
    """By every byte of the files and not by their times, so that a copy of the sources resumes."""
    digest = hashlib.sha256()
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(inputs), _FILES_AT_ONCE):
            items = inputs[start : start + _FILES_AT_ONCE]
            files = {item.file for item in items if item.file}
            contents: dict[Path | None, str | None] = dict(zip(files, pool.map(_contents, files), strict=True))
            digest.update(ascii([(item.id, item.caption, contents.get(item.file)) for item in items]).encode())
            for further in pool.map(_contents, [x for item in items for x in (item.actions, *item.links) if x]):
                digest.update(ascii(further).encode())
    return digest.hexdigest()


def tokenizers_digest(parts: Iterable[Part], checkpoint: Checkpoint) -> str:
    """Of the files of those parts that have no weights."""
    patterns = [pattern for part in parts if not isinstance(part, Weights) for pattern in part.files(checkpoint)]
    files = sorted(itertools.chain.from_iterable(map(checkpoint.folder.glob, patterns)))
    return hashlib.sha256(ascii([_contents(file) for file in files if file.name[0] != "."]).encode()).hexdigest()
