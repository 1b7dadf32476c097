"""Finds the files that a list names, though it was written on a system that spells names otherwise."""

import functools
import itertools
import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath

from vcore.commands import beside


def composed(name: str) -> str:
    """macOS stores an accent apart from its letter, and other systems as one character."""
    return unicodedata.normalize("NFC", name)


def folded(name: str) -> str:
    """Equal for names that macOS or Windows take for the same."""
    return composed(unicodedata.normalize("NFD", name).casefold())


def _spellings(folder: Path) -> dict[str, list[str]]:
    names = defaultdict(list)
    with suppress(OSError):
        for entry in folder.iterdir():
            names[folded(entry.name)].append(entry.name)
    return names


class Locator:
    """Looks in some folders, in their order. Each folder is listed at most once."""

    def __init__(self, folders: Sequence[Path]) -> None:
        self._folders, self._spellings = folders, functools.cache(_spellings)

    def _respelt(self, file: Path) -> Path:
        """With each part of the path as it is stored, where only one stored name fits."""
        found = Path()
        for part in file.parts:
            names = [] if os.path.lexists(found / part) else self._spellings(found).get(folded(part), [])
            names = [name for name in names if composed(name) == composed(part)] or names
            found /= names[0] if len(names) == 1 else part
        return found

    def file(self, name: str) -> Path:
        """The file in the first of the folders that has it."""
        if "\0" in name:
            return self._folders[0] / ascii(name)
        files = [beside(folder, name) for folder in self._folders]
        return next(filter(os.path.lexists, itertools.chain(files, map(self._respelt, files))), files[0])

    def label(self, name: str) -> str:
        """What a set calls the file. Sets are shared, so it says nothing of where the user keeps the sources."""
        name = name.replace("\\", "/")
        if not PureWindowsPath(name).root:
            return name
        for folder in self._folders:
            with suppress(ValueError):
                return Path(name).relative_to(folder.absolute()).as_posix()
        return PureWindowsPath(name).name
