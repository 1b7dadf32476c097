"""Brings a clip to a size and a frame rate."""

import functools
import itertools
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vcore.errors import VcoreError
from vcore.media.image import is_image
from vcore.media.inputs import MAX_CLIP_PIXELS, Clip
from vcore.media.read import Frame, timed_frames
from vcore.media.sound import Sound, soundtrack

__all__ = ["crop_to", "resample"]

# How early a frame may be taken, in frames. Just under a half, where 24 to 16 fps would tie and rounding would decide.
_EARLY = 0.4

Size = tuple[int, int]
T = TypeVar("T")


def _spans(frames: Iterable[tuple[float, float, T]]) -> Iterator[tuple[float, float, T]]:
    """With each duration lasting until the next frame. The frame before a failure is not lost with it."""
    held = None
    try:
        for frame in frames:
            if held:
                yield held[0], frame[0] - held[0], held[2]
            held = frame
    except VcoreError:
        yield from [held] if held else ()
        raise
    yield from [held] if held else ()


def resample(
    frames: Iterable[tuple[float, float, T]], fps: float, start: float | None = None, end: float = math.inf
) -> Iterator[T]:
    """What a player shows every 1/fps seconds from `start` until `end`, given each frame's time and duration.

    A frame that is about to appear counts as shown, so that 29.97 fps becomes 30 without an early repeat.
    """
    tick = 0
    for time, duration, shown in _spans(frames):
        start = time if start is None else start
        until = min(time + duration, end) - _EARLY * min(duration, 1 / fps)
        while start + tick / fps < until:
            yield shown
            tick += 1
        if time + duration >= end - _EARLY * min(duration, 1 / fps):
            return


def crop_to(image: Image.Image, aspect: float, size: Size) -> NDArray[np.uint8]:
    """The centre of a picture that is shown at `aspect`, whatever the shape of its pixels, at a height and width."""
    ratio = size[1] / size[0] / aspect
    width, height = image.width * min(ratio, 1), image.height * min(1 / ratio, 1)
    box = (image.width - width) / 2, (image.height - height) / 2, (image.width + width) / 2, (image.height + height) / 2
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, box))


def eight_bits(frames: NDArray[Any]) -> NDArray[np.uint8]:
    return frames if frames.dtype == np.uint8 else (frames >> 8).astype(np.uint8)


def _frames(source: Path | Clip) -> Generator[Frame, None, None]:
    if isinstance(source, Path):
        yield from timed_frames(source)
        return
    for number, pixels in enumerate(source.frames):
        yield Frame(number / source.fps, 1 / source.fps, 1, partial(Image.fromarray, pixels))


@dataclass(frozen=True)
class Shape:
    """The height and width at which a clip is shown. A still has no `fps`."""

    size: Size
    fps: float | None

    @property
    def aspect(self) -> float:
        return self.size[1] / self.size[0]


def shape_of(source: Path | Clip) -> Shape:
    """The rate is that of its first frames. Some formats round their times to a millisecond, so two would not do."""
    with closing(_frames(source)) as frames:
        if (first := next(frames, None)) is None:
            raise VcoreError(f"{source} holds no frames")
        image, times = first.image(), [frame.time for frame in itertools.islice(frames, 12)]
    size = image.height, max(round(image.width * first.pixel_aspect), 1)
    return Shape(size, len(times) / (times[-1] - first.time) if times else None)


def _fitted(source: Path | Clip, size: Size, fps: float, most: int | None) -> Clip:
    shape, fitted, previous = shape_of(source), list[NDArray[np.uint8]](), None
    with closing(_frames(source)) as frames:
        shown = resample(((frame.time, frame.duration, frame) for frame in frames), fps) if shape.fps else frames
        for frame in itertools.islice(shown, most):
            if (len(fitted) + 1) * math.prod(size) > MAX_CLIP_PIXELS:
                raise VcoreError(f"at {size[0]} x {size[1]}, a clip may have {len(fitted)} frames, and this has more")
            if frame is not previous:
                image = frame.image()
                previous, pixels = frame, crop_to(image, image.width / image.height * frame.pixel_aspect, size)
            fitted.append(pixels)
    sound: Sound | None = source.sound if isinstance(source, Clip) else None
    if isinstance(source, Path) and not is_image(source):
        sound = soundtrack(source, len(fitted) / fps)
    return Clip(np.stack(fitted), fps, sound)


@functools.lru_cache(2)
def _fitted_file(path: Path, stamp: tuple[int, ...], size: Size, fps: float, most: int | None) -> Clip:
    """A command checks a request several times before it runs, and a video may come with a mask."""
    clip = _fitted(path, size, fps, most)
    clip.frames.flags.writeable = False
    return clip


def read_fitted(source: Path | Clip, size: Size, fps: float, most: int | None) -> Clip:
    """With its sound. No more than `most` frames are decoded, and a still gives one."""
    if isinstance(source, Clip):
        return _fitted(source, size, fps, most)
    status = source.stat()
    return _fitted_file(source, (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns), size, fps, most)
