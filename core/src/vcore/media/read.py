"""Reads the frames of a video or an image, one at a time."""

from collections.abc import Generator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from vcore.errors import VcoreError

__all__ = ["read_frames"]


def read_frames(path: Path) -> Generator[NDArray[np.uint8], None, None]:
    """Upright uint8 [height, width, 3] frames, converted by the colour space that the file is tagged with."""
    import av
    from av.video.reformatter import Interpolation

    careful = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    try:
        # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can lead it elsewhere.
        with path.open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as container:
            if not container.streams.video:
                raise VcoreError(f"{path} holds no video")
            for frame in container.decode(video=0):
                pixels = frame.reformat(format="rgb24", interpolation=careful).to_ndarray()
                yield np.ascontiguousarray(np.rot90(pixels, round(frame.rotation / 90)), np.uint8)
    except (OSError, av.FFmpegError) as error:
        raise VcoreError(f"cannot read {path}: {error.strerror or error}") from None
