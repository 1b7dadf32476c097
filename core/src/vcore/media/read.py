"""Reads the frames of a video, an animation or an image, one at a time and as a player shows them."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vcore.media._video import decode, open_video, picture, turns
from vcore.media.image import animation_frames, as_shown, is_image, open_image, over_white

if TYPE_CHECKING:
    import av

__all__ = ["Frame", "open_video", "read_frames", "timed_frames", "turns", "upright"]

# Browsers show a frame of 10 ms or less for 100 ms, and animations are made to suit them.
_LEAST_MILLISECONDS, _USUAL_MILLISECONDS = 10, 100


@dataclass(frozen=True)
class Frame:
    """`time` and `duration` are seconds, from the first frame. `pixel_aspect` is a pixel's width over its height."""

    time: float
    duration: float
    pixel_aspect: float
    _convert: Callable[[], Image.Image]

    def image(self) -> Image.Image:
        """Upright RGB in SDR, with any transparency laid over white. Converting costs more than decoding."""
        return over_white(self._convert())


def _image_frames(path: Path) -> Generator[Frame, None, None]:
    with open_image(path) as image:
        time = 0.0
        for number in animation_frames(image) or [image.tell()]:
            image.seek(number)
            shown = as_shown(image)  # This decodes the frame, and only then does a WebP know its duration.
            milliseconds = image.info.get("duration") or 0
            duration = (milliseconds if milliseconds > _LEAST_MILLISECONDS else _USUAL_MILLISECONDS) / 1000
            yield Frame(time, duration, 1, shown.copy)
            time += duration


def _video_frames(path: Path, start: float) -> Generator[Frame, None, None]:
    """Raw streams have no timestamps, and joined files have some that go back. Those frames follow on evenly."""
    with open_video(path) as stream:
        usual, unit = 1 / float(stream.guessed_rate or stream.average_rate or 25), float(stream.time_base or 0)
        aspect = float(stream.sample_aspect_ratio or 1)
        last, shift = None, -(stream.start_time or 0) * unit
        for frame in decode(path, stream, start):
            time = None if frame.pts is None else frame.pts * unit + shift
            if time is None or (last is not None and time <= last):
                time = 0.0 if last is None else last + usual
                shift = shift if frame.pts is None else time - frame.pts * unit
            last, duration = time, frame.duration * unit or usual
            yield Frame(time, duration, 1 / aspect if turns(frame)[0] % 2 else aspect, partial(picture, frame))


def timed_frames(path: Path, start: float = 0) -> Generator[Frame, None, None]:
    """Every frame, though some that end before `start` seconds may be left out.

    A truncated or damaged file gives the frames that it can, and then an error.
    """
    return _image_frames(path) if is_image(path) else _video_frames(path, start)


def upright(frame: "av.VideoFrame") -> NDArray[np.uint8]:
    """Uint8 [height, width, 3] in SDR, with any transparency laid over white."""
    return np.array(over_white(picture(frame)))


def read_frames(path: Path, alpha: bool = False) -> Generator[NDArray[np.uint8], None, None]:
    """Every frame, as `upright` gives it. With `alpha`, one that can be transparent keeps a fourth channel."""
    with closing(timed_frames(path)) as frames:
        for frame in frames:
            yield np.array(frame._convert() if alpha else frame.image())
