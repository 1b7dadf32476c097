"""What goes into a set: files with their captions, and prompts."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from vcore.errors import VcoreError
from vcore.files import read_text
from vcore_train.prepare.names import composed, folded
from vcore_train.prepare.segments import WHOLE, Segment

MAX_CAPTION = 100_000
IMAGE_NAME = re.compile(r"\.(png|jpe?g|jfif|webp|avif|bmp|tiff?|ppm|hei[cf]|hif)\Z", re.IGNORECASE)
_VIDEO_NAME = re.compile(
    r"\.(mp4|m4v|mov|qt|mkv|webm|avi|wmv|asf|flv|f4v|mpe?g|m2v|vob|ts|m2?ts|3g[p2]|ogv|mxf|dv|y4m|nut|ivf|h?26[45]|hevc"
    r"|mjpe?g|gif|apng)\Z",
    re.IGNORECASE,
)
# Whatever else has a caption beside it is tried as a video.
_NOT_MEDIA = (".txt", ".caption", ".json", ".csv", ".md", ".srt", ".npy", ".npz", ".pt", ".safetensors", ".wav", ".mp3")


@dataclass(frozen=True, slots=True)
class Input:
    """A file and its caption, or a prompt alone. `problem` is why it cannot be used, if its listing shows that."""

    name: str
    caption: str = ""
    file: Path | None = None
    problem: str | None = None
    segment: Segment = WHOLE
    actions: Path | None = None
    links: tuple[Path, ...] = ()

    @property
    def id(self) -> str:
        return self.name if self.segment == WHOLE else f"{self.name}@{self.segment}"


def is_media(name: str, assets: Sequence[str] = ()) -> bool:
    """`assets` are the suffixes of the files that a model takes in place of clips."""
    return name.lower().endswith(tuple(assets)) if assets else bool(_VIDEO_NAME.search(name) or IMAGE_NAME.search(name))


def _sidecar(file: Path, caption: Path | None) -> Input:
    try:
        return Input(file.name, read_text(caption) if caption and caption.is_file() else "", file)
    except VcoreError as error:
        return Input(file.name, file=file, problem=str(error).replace(str(caption), "its caption"))


def sidecars(files: Iterable[Path], assets: Sequence[str] = ()) -> Iterator[Input]:
    """A folder's files. `clip.mp4` has its caption in `clip.txt`, `clip.mp4.txt` or `clip.caption`, in any case."""
    files = list(files)
    texts = {file.name: file for file in files if file.suffix.lower() in (".txt", ".caption")}
    accented, loose = ({spelling(name): file for name, file in texts.items()} for spelling in (composed, folded))
    used = set()
    for file in files:
        names = f"{file.name}.txt", f"{file.stem}.txt", f"{file.stem}.caption"
        found = (texts.get(name) or accented.get(composed(name)) or loose.get(folded(name)) for name in names)
        caption = next(filter(None, found), None)
        if is_media(file.name, assets) or (caption and not assets and file.suffix.lower() not in _NOT_MEDIA):
            used.add(caption)
            yield _sidecar(file, caption)
        elif file.name not in texts and not assets:  # Assets have their buffers and textures beside them.
            yield Input(file.name, problem="not a video or an image by its name, and without a caption")
    for file in texts.values():
        if file not in used:
            kinds = f"a {' or '.join(assets)} file" if assets else "a video or an image"
            yield Input(file.name, problem=f"a caption without {kinds} of its name")


def triggered(item: Input, word: str) -> Input:
    present = re.search(rf"(?<!\w){re.escape(word)}(?!\w)", item.caption)
    return item if present else replace(item, caption=f"{word}, {item.caption}")


def checked(item: Input, default_caption: str, text_only: bool, needs_caption: bool = True) -> Input:
    """With a tidy caption, and with any problem that shows without opening the file."""
    caption, problem = item.caption.rstrip("\0").strip() or default_caption.strip(), None
    if not caption and needs_caption:
        problem = "no caption (--caption gives one to all that lack it)"
    elif len(caption) > MAX_CAPTION:
        problem = f"the caption has more than {MAX_CAPTION:,} characters"
    elif caption.encode(errors="replace").decode() != caption:
        problem = "the caption holds bytes that are not valid text"
    if item.file and not text_only and not os.path.isfile(item.file):  # noqa: PTH113 (pathlib's raises for a long name)
        problem = "not a regular file" if os.path.exists(item.file) else "no such file"  # noqa: PTH110
    # A file's name need not be UTF-8, and Parquet's text must be.
    name = composed(item.name).encode(errors="backslashreplace").decode()
    return replace(
        item, name=name, caption=caption, file=None if text_only else item.file, problem=item.problem or problem
    )
