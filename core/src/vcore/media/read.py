"""Reads the frames of a video or an image, one at a time."""

import math
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vcore.errors import VcoreError

if TYPE_CHECKING:
    import av

__all__ = ["open_video", "read_frames", "turns", "upright"]


@contextmanager
def open_video(path: Path) -> Iterator["av.VideoStream"]:
    """A file's main video stream. FFmpeg's errors while it is open become ours."""
    import av

    try:
        # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can lead it elsewhere.
        options = {"protocol_whitelist": "none"}
        with path.open("rb") as file, av.open(file, "r", options=options, metadata_errors="replace") as container:
            if not container.streams.video:
                raise VcoreError(f"{path} holds no video")
            # Cover art counts as a video stream.
            yield min(container.streams.video, key=lambda s: bool(s.disposition & av.stream.Disposition.attached_pic))
    except (OSError, av.FFmpegError) as error:
        raise VcoreError(f"cannot read {path}: {error.strerror or error}") from None


def turns(frame: "av.VideoFrame") -> tuple[int, bool]:
    """How a player shows a frame: quarter turns anticlockwise, and whether it is first flipped top to bottom."""
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` would tie the frame into a cycle, and keep its pixels until the next collection.
    if (matrix := SideDataContainer(frame).get("DISPLAYMATRIX")) is None:  # type: ignore[call-arg]
        return 0, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return round(-math.atan2(b, a) / (math.pi / 2)) % 4, a * d < b * c


def upright(frame: "av.VideoFrame") -> NDArray[np.uint8]:
    """Uint8 [height, width, 3], converted by the colour space that the frame is tagged with."""
    from av.video.reformatter import Interpolation

    careful = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    pixels, (quarters, flipped) = frame.reformat(format="rgb24", interpolation=careful).to_ndarray(), turns(frame)
    return np.ascontiguousarray(np.rot90(pixels[::-1] if flipped else pixels, quarters), np.uint8)


def read_frames(path: Path) -> Generator[NDArray[np.uint8], None, None]:
    """Every frame, as `upright` gives it."""
    with open_video(path) as stream:
        yield from map(upright, stream.container.decode(stream))  # type: ignore[attr-defined]
