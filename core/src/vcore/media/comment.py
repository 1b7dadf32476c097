"""Reads the settings that a whole video of ours holds, without decoding it."""

import json
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

_MOVIES = (".mp4", ".webm", ".mov")
SUFFIXES = (*_MOVIES, ".gif", ".webp", ".png")
_LAST_BYTES = {".gif": b"\0;", ".png": b"IEND\xaeB`\x82"}


def _of_movie(path: Path) -> tuple[Any, int, int]:
    """The comment, the number of whole frames, and the number that the header lists, which in a WebM is 0."""
    import av

    try:
        with av.open(str(path.absolute()), format=path.suffix.lower()[1:]) as container:
            whole = sum(1 for packet in container.demux(video=0) if packet.size and not packet.is_corrupt)
            tags = {name.lower(): text for name, text in container.metadata.items()}
            return tags.get("comment", ""), whole, container.streams.video[0].frames
    except (av.FFmpegError, IndexError):
        return "", 0, 0


def _of_picture(path: Path) -> Any:
    """The comment, or nothing if the file is cut short. Pillow does not open such a WebP."""
    with Image.open(path, formats=["GIF", "PNG", "WEBP"]) as image:
        if image.format == "WEBP":
            return image.getexif().get(ExifTags.Base.ImageDescription, "")
        comment = image.info.get("comment", "")
    return comment if path.read_bytes().endswith(_LAST_BYTES.get(path.suffix.lower(), b"")) else ""


def read_settings(path: Path) -> dict[str, Any] | None:
    """None for a file, or a folder of PNGs, that is damaged, cut short or not vcore's."""
    try:
        if path.is_dir():
            comment, whole, listed = _of_picture(path / "00001.png"), len(list(path.glob("[0-9]*.png"))), 0
        elif not path.is_file():
            return None
        else:
            comment, whole, listed = _of_movie(path) if path.suffix.lower() in _MOVIES else (_of_picture(path), 1, 1)
        stored = json.loads(comment)
    except (OSError, ValueError, TypeError, RecursionError, Image.DecompressionBombError):
        return None
    ours = isinstance(stored, dict) and "vcore" in stored
    return stored if ours and whole == (listed or stored.get("num_frames")) else None
