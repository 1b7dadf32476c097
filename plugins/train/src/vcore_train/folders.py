"""Removes, moves and replaces a run's own files, in folders where a user may keep others."""

import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vcore.errors import VcoreError
from vcore.files import atomic_folder


def files_in(folder: Path) -> list[Path]:
    """At any depth. A link counts as a file and is not followed, even if it is `folder` itself."""
    if not folder.is_dir() or folder.is_symlink():
        return [folder] if os.path.lexists(folder) else []
    return [file for entry in sorted(folder.iterdir()) for file in files_in(entry)]


def matching(folder: Path, *patterns: str) -> list[Path]:
    """The files that lie directly in a folder and match a pattern. If the folder is a link, just that."""
    if folder.is_symlink():
        return [folder]
    return [file for pattern in patterns for file in sorted(folder.glob(pattern)) if not file.is_dir()]


def _prune(folder: Path) -> None:
    with suppress(OSError):
        os.removedirs(folder)


def remove(files: Iterable[Path]) -> None:
    """Folders that this leaves empty go too."""
    for file in files:
        file.unlink(missing_ok=True)
        _prune(file.parent)


def move(files: Iterable[Path], source: Path, target: Path) -> None:
    """Each file keeps its place relative to the folder."""
    for file in files:
        (moved := target / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, moved)
        _prune(file.parent)


def _carry_over(file: Path, target: Path) -> None:
    if os.path.lexists(target):
        raise VcoreError(f"{file} is not from `vcore train`, which now needs that name. Move it")
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(file, target, follow_symlinks=False)
    except (OSError, NotImplementedError):
        shutil.copy2(file, target, follow_symlinks=False)


@contextmanager
def replacing(folder: Path, own_files: Callable[[Path], Collection[Path]]) -> Iterator[Path]:
    """As `atomic_folder`, but what the old folder holds beside its `own_files` is kept in the new one."""
    with atomic_folder(folder, overwrite=True) as partial:
        try:
            yield partial
        except VcoreError as error:
            # A failure to write is reported under the folder's name, and not under a temporary one.
            if isinstance(error.__cause__, OSError):
                raise error.__cause__ from None
            raise
        for file in set(files_in(folder)).difference(own_files(folder)):
            _carry_over(file, partial / file.relative_to(folder))
