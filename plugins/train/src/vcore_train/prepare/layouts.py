"""Recognises how a source is laid out, and lists its inputs in a fixed order."""

import itertools
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from vcore.commands import beside
from vcore.errors import VcoreError, listing
from vcore.files import read_text
from vcore_train.data.manifest import MANIFEST
from vcore_train.data.shards import natural
from vcore_train.prepare.names import Locator, composed, folded
from vcore_train.prepare.sources import IMAGE_NAME, Input, checked, is_media, sidecars
from vcore_train.prepare.tables import read_table

MAX_INPUTS = 1_000_000
_TABLE_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
_TABLES = ("videos2caption.json", "metadata.csv", "metadata.tsv", "metadata.jsonl")
_VIDEO_LISTS, _IMAGE_LISTS = ("video.txt", "videos.txt"), ("image.txt", "images.txt")
_CAPTION_LISTS = ("prompt.txt", "prompts.txt", "caption.txt", "captions.txt")
_CLUTTER = ("__macosx", "thumbs.db", "desktop.ini")
_MERGE_LINE = re.compile(r"(.*),(.+\.json)\W*", re.IGNORECASE)


def _entries(folder: Path) -> list[Path]:
    try:
        names = [entry.name for entry in folder.iterdir()]
    except OSError as error:
        raise VcoreError(f"cannot read {folder}: {error.strerror}") from None
    names.sort(key=lambda name: (natural(composed(name)), name))
    return [folder / name for name in names if name[0] != "." and name.lower() not in _CLUTTER]


def _named(files: Sequence[Path], names: Sequence[str], assets: Sequence[str] = ()) -> list[Path]:
    """Those with one of the names, unless they are the caption of a clip that happens to be called so."""
    stems = {file.stem.lower() for file in files if is_media(file.name, assets)}
    return [file for file in files if file.name.lower() in names and file.stem.lower() not in stems]


def _merged(path: Path, caption_column: str | None) -> Iterator[Input]:
    """FastVideo's paths start at its working directory, which is seldom ours, so each ending of them is tried."""

    def find(written: str) -> Path:
        parts = Path(name := written.strip().strip("\"'").replace("\\", "/")).parts
        endings = (path.parent.joinpath(*parts[start:]) for start in range(len(parts)))
        return next(filter(os.path.exists, [beside(path.parent, name), beside(Path(), name), *endings]), Path(name))

    for number, line in enumerate(read_text(path).split("\n"), 1):
        if match := _MERGE_LINE.fullmatch(line):
            yield from read_table(find(match[2]), caption_column, [find(match[1])])
        elif line.strip():
            raise VcoreError(f"{path}, line {number}: expected a folder of videos, a comma and a .json file")


def _paired(path: Path) -> Iterator[Input]:
    """finetrainers' lists, which are paired by line."""
    if len(found := _named(_entries(path.parent), _CAPTION_LISTS)) != 1:
        have = listing(file.name for file in found) or "none"
        raise VcoreError(f"{path} needs exactly one of {listing(_CAPTION_LISTS)} beside it, and has {have}")
    names, captions = ([line.strip() for line in read_text(file).rstrip().split("\n")] for file in (path, found[0]))
    # Blank lines are spacing, unless they keep the place of a missing caption.
    if len(names) != len(captions) or sum(map(bool, names)) == sum(map(bool, captions)):
        names, captions = list(filter(None, names)), list(filter(None, captions))
    if len(names) != len(captions):
        raise VcoreError(
            f"{path} has {len(names)} files and {found[0].name} has {len(captions)} captions. They are paired by line"
        )
    locator = Locator([path.parent, path.parent / "videos"])
    for number, (name, caption) in enumerate(zip(names, captions, strict=True), 1):
        if name := name.strip('"'):
            yield Input(locator.label(name), caption, locator.file(name))
        elif caption:
            yield Input(f"{path.name}, line {number}", problem="a caption without a file")


def _media_under(folder: Path, assets: Sequence[str], above: Sequence[Path] = ()) -> Iterator[Path]:
    above = (*above, folder.resolve())
    for entry in _entries(folder) if os.access(folder, os.R_OK | os.X_OK) else ():
        if entry.is_dir():
            yield from () if entry.resolve() in above else _media_under(entry, assets, above)
        elif is_media(entry.name, assets):
            yield entry


def _unlisted(path: Path, listed: Sequence[Input], whole_folder: bool, assets: Sequence[str]) -> Iterator[Input]:
    """The clips that a list leaves out: those under its folder, or only those beside the clips that it names."""
    files = set(filter(os.path.isfile, (item.file for item in listed if item.file)))
    folders = sorted({file.parent for file in files})
    beside_listed = (entry for folder in folders for entry in _entries(folder) if is_media(entry.name, assets))
    named, locator = {file.resolve() for file in files}, Locator([path.parent])
    # Images beside a list of videos are their first frames or previews.
    images_count = any(IMAGE_NAME.search(file.name) for file in files)
    for file in filter(os.path.isfile, _media_under(path.parent, assets) if whole_folder else beside_listed):
        if (images_count or not IMAGE_NAME.search(file.name)) and file.resolve() not in named:
            yield Input(locator.label(str(file.absolute())), problem=f"not named in {path.name}")


class _Walk:
    def __init__(self, caption_column: str | None, text_only: bool, assets: Sequence[str]) -> None:
        self.assets = assets
        self.caption_column, self.text_only, self.read_a_table = caption_column, text_only, False

    def file(self, path: Path, whole_folder: bool = False) -> Iterator[Input]:
        """What a file names, and then the clips that it leaves out."""
        yield from (listed := list(itertools.islice(self._listed(path), MAX_INPUTS + 1)))
        if not self.text_only and not is_media(path.name, self.assets):
            yield from _unlisted(path, listed, whole_folder, self.assets)

    def _listed(self, path: Path) -> Iterator[Input]:
        name, suffix = path.name.lower(), path.suffix.lower()
        if suffix in _TABLE_SUFFIXES:
            self.read_a_table = True
            return read_table(path, self.caption_column)
        if name in (*_VIDEO_LISTS, *_IMAGE_LISTS):
            return _paired(path)
        if is_media(name, self.assets):
            near = [file for file in _entries(path.parent) if folded(file.name).startswith(folded(path.stem))]
            return (item for item in sidecars(near, self.assets) if composed(item.name) == composed(path.name))
        if suffix not in (".txt", ""):
            raise VcoreError(f"{path} is not a video, an image, or a list in .txt, {', '.join(_TABLE_SUFFIXES)}")
        lines = [line.strip() for line in read_text(path).split("\n") if line.strip()]
        if name == "merge.txt" or (lines and all(map(_MERGE_LINE.fullmatch, lines))):
            self.read_a_table = True
            return _merged(path, self.caption_column)
        if lines and all(is_media(line, self.assets) for line in lines):
            return _paired(path)
        return read_table(path, None)

    def folder(self, path: Path, above: Sequence[Path] = ()) -> Iterator[Input]:
        """A folder with a list holds what that names. Any other holds its own files and those of its folders."""
        entries = _entries(path)
        files = [entry for entry in entries if not entry.is_dir()]
        # merge.txt stands beside the table that it names, and a list of videos beside one of their first frames.
        kinds = ("merge.txt",), (*_TABLES, *_VIDEO_LISTS), _IMAGE_LISTS
        lists = next(filter(None, (_named(files, kind, self.assets) for kind in kinds)), [])
        if len(lists) > 1:
            names = listing(file.name for file in lists)
            raise VcoreError(f"{path} has several lists ({names}). Name the one to use in place of the folder")
        if lists:
            for item in self.file(lists[0], whole_folder=True):
                if not item.file and not item.problem:
                    raise VcoreError(f"{lists[0]} needs a column named file_name. For prompts alone, name the file")
                yield item
            return
        yield from sidecars(files, self.assets)
        above = (*above, path.resolve())
        for folder in entries:
            if folder.is_dir() and folder.resolve() not in above and not (folder / MANIFEST).exists():
                yield from (replace(item, name=f"{folder.name}/{item.name}") for item in self.folder(folder, above))


def list_inputs(
    source: Path,
    caption: str = "",
    caption_column: str | None = None,
    text_only: bool = False,
    captioned: bool = True,
    assets: Sequence[str] = (),
) -> list[Input]:
    """Every input of a folder, a list or a prompts file, the unusable ones included. No media file is opened."""
    if not os.path.exists(source):  # noqa: PTH110 (pathlib's raises for a long name)
        raise VcoreError(f"{source} does not exist")
    if not source.is_dir() and not source.is_file():
        raise VcoreError(f"{source} is neither a folder nor a regular file")
    walk = _Walk(caption_column, text_only, assets)
    found = itertools.islice(walk.folder(source) if source.is_dir() else walk.file(source), MAX_INPUTS + 1)
    if len(inputs := [checked(item, caption, text_only, captioned) for item in found]) > MAX_INPUTS:
        raise VcoreError(f"{source} has more than {MAX_INPUTS:,} inputs, the limit for a set. Training takes several")
    if caption_column and not walk.read_a_table:
        raise VcoreError(f"--caption-column is for a CSV or JSON table, and {source} has none")
    return inputs
