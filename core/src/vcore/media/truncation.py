"""Tells whether a video is shorter than its container says. FFmpeg takes such a file's end for the video's."""

import os
import struct
from pathlib import Path
from typing import BinaryIO

__all__ = ["is_truncated"]

_MP4_BOXES = (b"ftyp", b"moov", b"mdat", b"moof", b"free", b"wide")
_MATROSKA = b"\x1a\x45\xdf\xa3"


def _mp4_length(file: BinaryIO) -> int:
    """Where the last box of media ends. Some cameras append data that is no box."""
    start = length = 0
    while len(header := file.read(16)) == 16:
        size, kind, large_size = struct.unpack(">I4sQ", header)
        if (size := large_size if size == 1 else size) < 8:
            break
        start += size
        if kind in _MP4_BOXES:
            length = start
        if start >= file.seek(0, os.SEEK_END):
            break
        file.seek(start)
    return length


def _matroska_length(head: bytes) -> int:
    """Where the second element, the segment, ends. A live recording leaves its size open, as all ones."""
    end = 0
    for _ in range(2):
        start = end + 4
        if start >= len(head):
            return 0
        width = 9 - head[start].bit_length()
        all_ones = (1 << 7 * width) - 1
        if (size := int.from_bytes(head[start : start + width]) & all_ones) == all_ones:
            return 0
        end = start + width + size
    return end


def _avi_length(head: bytes) -> int:
    size = int.from_bytes(head[4:8], "little")
    return 0 if size == 0xFFFFFFFF else size + 8


def is_truncated(path: Path) -> bool:
    """Known for MP4, MOV, Matroska, WebM and AVI, which state their lengths."""
    with path.open("rb") as file:
        head, length = file.read(256), 0
        if head[4:8] in _MP4_BOXES:
            file.seek(0)
            length = _mp4_length(file)
        elif head.startswith(_MATROSKA):
            length = _matroska_length(head)
        elif head.startswith(b"RIFF") and head[8:12] == b"AVI ":
            length = _avi_length(head)
        return length > file.seek(0, os.SEEK_END)
