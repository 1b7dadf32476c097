"""Cuts a video or an image into clips of a bucket's size and the target's frame rate."""

import itertools
import logging
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vcore.errors import VcoreError
from vcore.files import LFS_ADVICE, LFS_POINTER
from vcore.media.image import read_image
from vcore.media.read import open_video, turns, upright
from vcore_train.prepare.sizes import Size, Sizes
from vcore_train.prepare.sources import IMAGE_NAME

log = logging.getLogger("vcore")

MAX_SOURCE_PIXELS = 1 << 26
# How early a frame may be taken, in frames. Just under a half, where 24 to 16 fps would tie and rounding would decide.
_EARLY = 0.4
_HDR = {16: "PQ", 18: "HLG"}

Pixels = NDArray[np.uint8]
T = TypeVar("T")


def resample(frames: Iterable[tuple[float, float, T]], fps: float) -> Iterator[T]:
    """What a player shows every 1/fps seconds, given each frame's time and duration.

    A frame that is about to appear counts as shown, so that 29.97 fps becomes 30 without an early repeat.
    """
    frames = iter(frames)
    if (first := next(frames, None)) is None:
        return
    (time, duration, shown), start, tick = first, first[0], 0
    for following in itertools.chain(frames, [None]):
        gap = following[0] - time if following else duration
        while not tick or tick / fps < time + gap - start - _EARLY * min(gap, 1 / fps):
            yield shown
            tick += 1
        if following:
            time, duration, shown = following


def _timed(stream: Any) -> Iterator[tuple[float, float, Any]]:
    """Raw streams have no timestamps, and joined files have some that go back. Those frames follow on evenly."""
    usual = 1 / float(stream.guessed_rate or stream.average_rate or 25)
    last, shift = None, 0.0
    for frame in stream.container.decode(stream):
        time = None if frame.pts is None else frame.time + shift
        if time is None or (last is not None and time <= last):
            time = 0.0 if last is None else last + usual
            shift = shift if frame.pts is None else time - frame.time
        last = time
        yield time, float(frame.duration * frame.time_base) if frame.duration and frame.time_base else usual, frame


def _fit(image: Image.Image, aspect: float, size: Size) -> Pixels:
    """The centre of a picture that is shown at `aspect`, whatever the shape of its pixels."""
    ratio = size[1] / size[0] / aspect
    width, height = image.width * min(ratio, 1), image.height * min(1 / ratio, 1)
    if width * height < size[0] * size[1] / 2:
        log.warning("some sources have under half the pixels of their bucket, and are enlarged")
    box = (image.width - width) / 2, (image.height - height) / 2, (image.width + width) / 2, (image.height + height) / 2
    return np.asarray(image.resize(size[::-1], Image.Resampling.BICUBIC, box))


def _frames(path: Path, sizes: Sizes) -> Generator[Pixels, None, None]:
    with open_video(path) as stream:
        if (codec := stream.codec_context) is None:
            raise VcoreError("FFmpeg has no decoder for its video")
        if codec.width * codec.height > MAX_SOURCE_PIXELS:
            raise VcoreError(f"it is {codec.height} x {codec.width}; the limit is {MAX_SOURCE_PIXELS:,} pixels")
        if codec.color_trc in _HDR:
            raise VcoreError(f"it is HDR ({_HDR[codec.color_trc]}), and would look washed out. Convert it to SDR")
        if 0 < (stream.guessed_rate or 0) < 0.9 * sizes.fps and sizes.lengths[-1] > 1:
            log.warning(f"some videos have fewer than {sizes.fps:g} frames a second, so frames repeat (--fps)")
        codec.thread_type = "AUTO"
        size = previous = None
        for frame in resample(_timed(stream), sizes.fps):
            if frame is not previous:
                aspect = frame.width / frame.height * float(stream.sample_aspect_ratio or 1)
                aspect = 1 / aspect if turns(frame)[0] % 2 else aspect
                size = size or sizes.nearest(aspect)
                previous, pixels = frame, _fit(Image.fromarray(upright(frame)), aspect, size)
            yield pixels


def _is_still(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            if (start := file.read(len(LFS_POINTER))) == LFS_POINTER:
                raise VcoreError(f"it {LFS_ADVICE}")
            if not start:
                raise VcoreError("the file is empty")
            if start.startswith(b"GIF8"):
                with Image.open(file, formats=["GIF"]) as image:
                    return not getattr(image, "is_animated", False)
    except (OSError, IndexError, Image.DecompressionBombError) as error:
        raise VcoreError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    return bool(IMAGE_NAME.search(path.name))


def read_clips(path: Path, sizes: Sizes) -> Iterator[Pixels]:
    """Uint8 [frames, height, width, 3] clips from a file's start, decoding no more than they need.

    Only the first may be short. An error is the reason why the file, or the rest of it, cannot be used.
    """
    if _is_still(path):
        if not sizes.stills:
            raise VcoreError("it is a still image, and this set needs videos")
        image = read_image(path)
        aspect = image.width / image.height
        yield np.stack([_fit(image, aspect, sizes.nearest(aspect))])
        return
    frames = _frames(path, sizes)
    try:
        for number in range(sizes.clips):
            clip = list(itertools.islice(frames, sizes.lengths[-1]))
            if number and len(clip) < sizes.lengths[-1]:
                return
            if len(clip) < sizes.lengths[0]:
                count, least = len(clip), sizes.lengths[0]
                raise VcoreError(f"too short: {count} frames at {sizes.fps:g} fps, under {least} (--min-frames)")
            yield np.stack(clip[: max(length for length in sizes.lengths if length <= len(clip))])
    finally:
        frames.close()
