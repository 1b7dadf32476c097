"""Tells a finished video from a damaged or foreign file, without decoding it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from PIL import Image

_LAST_BYTES = {".gif": b"\0;", ".png": b"IEND\xaeB`\x82"}


def _mp4_comment(path: Path) -> str:
    """Empty if the file is cut short."""
    import av

    try:
        with av.open(str(path.absolute()), format="mp4") as container:
            whole = sum(1 for packet in container.demux() if packet.size and not packet.is_corrupt)
            listed = sum(stream.frames for stream in container.streams)
            return container.metadata.get("comment", "") if 0 < listed == whole else ""
    except av.FFmpegError:
        return ""


def _image_comment(path: Path) -> str | bytes:
    """Empty if the file is cut short."""
    with Image.open(path, formats=["GIF", "PNG"]) as image:
        comment: str | bytes = image.info.get("comment", "")
    return comment if path.read_bytes().endswith(_LAST_BYTES[path.suffix]) else ""


def holds_video(path: Path, settings: Mapping[str, Any]) -> bool:
    """Whether a file is whole, and its metadata says that it was made with these settings."""
    try:
        read = _mp4_comment if path.suffix == ".mp4" else _image_comment
        stored = json.loads(read(path)) if path.is_file() else None
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
    return isinstance(stored, dict) and all(stored.get(name) == value for name, value in settings.items())
