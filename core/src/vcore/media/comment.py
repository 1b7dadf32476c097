"""Reads the settings that a whole video of ours holds, without decoding it."""

import json
from pathlib import Path
from typing import Any

from PIL import Image

_LAST_BYTES = {".gif": b"\0;", ".png": b"IEND\xaeB`\x82"}


def _mp4_comment(path: Path) -> str:
    """Empty if the file is cut short."""
    import av

    try:
        with av.open(str(path.absolute()), format="mp4") as container:
            whole = sum(1 for packet in container.demux(video=0) if packet.size and not packet.is_corrupt)
            listed = container.streams.video[0].frames
            return container.metadata.get("comment", "") if 0 < listed == whole else ""
    except (av.FFmpegError, IndexError):
        return ""


def _image_comment(path: Path) -> str | bytes:
    """Empty if the file is cut short."""
    with Image.open(path, formats=["GIF", "PNG"]) as image:
        comment: str | bytes = image.info.get("comment", "")
    return comment if path.read_bytes().endswith(_LAST_BYTES[path.suffix.lower()]) else ""


def read_settings(path: Path) -> dict[str, Any] | None:
    """None for a file that is damaged, cut short or not vcore's."""
    try:
        read = _mp4_comment if path.suffix.lower() == ".mp4" else _image_comment
        stored = json.loads(read(path)) if path.is_file() else None
    except (OSError, ValueError, RecursionError, Image.DecompressionBombError):
        return None
    return stored if isinstance(stored, dict) and "vcore" in stored else None
