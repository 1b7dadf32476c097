"""Cuts a video or an image into clips of a bucket's size and the target's frame rate."""

import itertools
import logging
import math
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vcore.errors import VcoreError
from vcore.files import LFS_ADVICE, LFS_POINTER
from vcore.media.image import is_still, read_image
from vcore.media.read import Frame, timed_frames
from vcore.media.truncation import is_truncated
from vcore_train.prepare.segments import WHOLE, Segment
from vcore_train.prepare.sizes import Size, Sizes

log = logging.getLogger("vcore")

# How early a frame may be taken, in frames. Just under a half, where 24 to 16 fps would tie and rounding would decide.
_EARLY = 0.4

Pixels = NDArray[np.uint8]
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
    """What a role_model shows every 1/fps seconds from `start` until `end`, given each frame's time and duration.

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


def _fit(image: Image.Image, aspect: float, size: Size) -> Pixels:
    """The centre of a picture that is shown at `aspect`, whatever the shape of its pixels."""
    ratio = size[1] / size[0] / aspect
    width, height = image.width * min(ratio, 1), image.height * min(1 / ratio, 1)
    if width * height < size[0] * size[1] / 2:
        log.warning("some sources have under half the pixels of their bucket, and are enlarged")
    box = (image.width - width) / 2, (image.height - height) / 2, (image.width + width) / 2, (image.height + height) / 2
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, box))


def _resampled(frames: Iterator[Frame], fps: float, segment: Segment) -> Iterator[Frame]:
    timed = ((frame.time, frame.duration, frame) for frame in frames)
    if segment.in_frames:
        end = None if segment.end == math.inf else int(segment.end)
        return resample(itertools.islice(timed, int(segment.start), end), fps)
    return resample(timed, fps, segment.start or None, segment.end)


def _frames(path: Path, sizes: Sizes, segment: Segment) -> Generator[Pixels, None, None]:
    size = previous = None
    with closing(timed_frames(path, 0 if segment.in_frames else segment.start)) as frames:
        for frame in _resampled(frames, sizes.fps, segment):
            if frame is not previous:
                image = frame.image()
                aspect = image.width / image.height * frame.pixel_aspect
                size = size or sizes.nearest(aspect)
                previous, pixels = frame, _fit(image, aspect, size)
            elif 1 / frame.duration < 0.9 * sizes.fps:
                log.warning(f"some videos have fewer than {sizes.fps:g} frames a second, so frames repeat (--fps)")
            yield pixels
    if previous is None and segment.start:
        raise VcoreError("the video ends before this start. If it is cut already, remove the start and end columns")


def _check_contents(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
    except OSError as error:
        raise VcoreError(f"cannot read {path}: {error.strerror}") from None
    if start == LFS_POINTER:
        raise VcoreError(f"it {LFS_ADVICE}")
    if not start:
        raise VcoreError("the file is empty")


def _still(path: Path, sizes: Sizes, segment: Segment) -> Pixels:
    if not sizes.stills:
        raise VcoreError("it is a still image, and this set needs videos")
    if segment.start:
        raise VcoreError("it is a still image, so its start must be blank or 0")
    image = read_image(path)
    aspect = image.width / image.height
    return np.stack([_fit(image, aspect, sizes.nearest(aspect))])


def _take(frames: Iterator[Pixels], count: int) -> tuple[list[Pixels], VcoreError | None]:
    """Up to `count` frames, and the damage that ended them early."""
    taken = []
    try:
        for frame in itertools.islice(frames, count):
            taken.append(frame)
    except VcoreError as damage:
        return taken, damage
    return taken, None


def read_clips(path: Path, sizes: Sizes, segment: Segment = WHOLE) -> Iterator[Pixels]:
    """Uint8 [frames, height, width, 3] clips from a segment's start, decoding no more than they need.

    Only the first may be short. An error is the reason why the file, or the rest of it, cannot be used.
    """
    _check_contents(path)
    if is_still(path):
        yield _still(path, sizes, segment)
        return
    least, most = sizes.lengths[0], sizes.lengths[-1]
    with closing(_frames(path, sizes, segment)) as frames:
        for number in range(sizes.clips):
            clip, damage = _take(frames, most)
            if len(clip) >= (most if number else least):
                yield np.stack(clip[: max(length for length in sizes.lengths if length <= len(clip))])
            elif not number and not damage:
                raise VcoreError(f"too short: {len(clip)} frames at {sizes.fps:g} fps, under {least} (--min-frames)")
            if damage:
                raise damage
            if len(clip) < most:
                break
    if is_truncated(path):
        log.warning(f"{path} is truncated, but only after the part that is used")
