"""Replaces a set. The new one is made in a hidden folder inside the old, and takes its place only once it is whole."""

from contextlib import suppress
from pathlib import Path

from vcore.errors import VcoreError
from vcore_train.data.manifest import MANIFEST, Manifest
from vcore_train.prepare.folder import SKIPPED, check_free, own_shards, remove_partials

REPLACEMENT = ".replacement"


def _is_ready(new: Path) -> bool:
    with suppress(VcoreError):
        return any(Manifest.read(new).shards or ())
    return False


def put_in_place(folder: Path) -> None:
    """If a whole replacement is waiting. The manifest moves last, so the next run completes a move that was stopped."""
    if not _is_ready(new := folder / REPLACEMENT):
        return
    count = len(Manifest.read(new).shards or ())
    check_free(folder, own_shards(new).keys())
    try:
        for number, shard in own_shards(folder).items():
            if number >= count:
                shard.unlink()
        for file in (*own_shards(new).values(), new / SKIPPED, new / MANIFEST):
            if file.exists():
                file.replace(folder / file.name)
        remove_partials(folder)
    except OSError as error:
        raise VcoreError(f"cannot move {new} into place: {error.strerror}. Run the same command again") from None
    with suppress(OSError):
        new.rmdir()
