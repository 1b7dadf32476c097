"""Cuts a video or an image into clips of a bucket's size and the target's frame rate."""

import itertools
import logging
import math
from collections.abc import Generator, Iterator
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vcore.errors import VcoreError
from vcore.files import LFS_ADVICE, LFS_POINTER
from vcore.media.clips import crop_to, resample
from vcore.media.image import is_still, read_image
from vcore.media.read import Frame, timed_frames
from vcore.media.truncation import is_truncated
from vcore_train.prepare.segments import WHOLE, Segment
from vcore_train.prepare.sizes import Size, Sizes

log = logging.getLogger("vcore")

Pixels = NDArray[np.uint8]
Shown = list[tuple[int, float]]
"""The number and the time that each frame had in its video."""


def _fit(image: Image.Image, aspect: float, size: Size) -> Pixels:
    ratio = size[1] / size[0] / aspect
    if image.width * image.height * min(ratio, 1 / ratio) < size[0] * size[1] / 2:
        log.warning("some sources have under half the pixels of their bucket, and are enlarged")
    return crop_to(image, aspect, size)


def _resampled(frames: Iterator[Frame], fps: float, segment: Segment) -> Iterator[tuple[int, Frame]]:
    timed = ((frame.time, frame.duration, (number, frame)) for number, frame in enumerate(frames))
    if segment.in_frames:
        end = None if segment.end == math.inf else int(segment.end)
        return resample(itertools.islice(timed, int(segment.start), end), fps)
    return resample(timed, fps, segment.start or None, segment.end)


def _frames(path: Path, sizes: Sizes, segment: Segment, shown: Shown | None) -> Generator[Pixels, None, None]:
    size = previous = None
    with closing(timed_frames(path, 0 if segment.in_frames or shown is not None else segment.start)) as frames:
        for number, frame in _resampled(frames, sizes.fps, segment):
            if shown is not None:
                shown.append((number, frame.time))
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


def read_clips(path: Path, sizes: Sizes, segment: Segment = WHOLE, shown: Shown | None = None) -> Iterator[Pixels]:
    """Uint8 [frames, height, width, 3] clips from a segment's start, decoding no more than they need.

    Only the first may be short. An error is the reason why the file, or the rest of it, cannot be used. Each clip's
    frames are added to `shown`, which then begins with them if it is cleared between clips.
    """
    _check_contents(path)
    if is_still(path):
        yield _still(path, sizes, segment)
        return
    least, most = sizes.lengths[0], sizes.lengths[-1]
    with closing(_frames(path, sizes, segment, shown)) as frames:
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
