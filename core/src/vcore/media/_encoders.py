"""Encodes frames in each of the formats that vcore writes."""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin

from vcore.errors import VcoreError
from vcore.media.sound import Sound, encode_sound

_BT709, _LIMITED_RANGE = 1, 1

Pixels = NDArray[np.uint8] | NDArray[np.uint16]


@dataclass(frozen=True)
class Codec:
    """FFmpeg's names. `crf` is the default and the highest, for a codec that has one."""

    name: str
    pixel_format: str
    sound: str
    options: Mapping[str, str]
    crf: tuple[int, int] | None = None
    tag: str | None = None
    least_side: int = 2

    def check_size(self, height: int, width: int) -> None:
        if height % 2 or width % 2:
            raise VcoreError(f"a video's height and width must be even, not {height} x {width}")
        if min(height, width) < self.least_side:
            raise VcoreError(f"{self.name} needs {self.least_side} pixels a side, not {height} x {width}")


# Without cpu-independent, x264's choices can depend on stale memory, and equal frames give different files.
_H264 = Codec("libx264", "yuv420p", "aac", {"preset": "veryfast", "x264-params": "cpu-independent=1"}, (17, 51))
# Few players take H.264 in 10 bits, and Apple's take H.265 only under this tag. x265 can crash on small frames.
_H265 = Codec(
    "libx265", "yuv420p10le", "aac", {"preset": "fast", "x265-params": "log-level=none"}, (17, 51), "hvc1", 64
)
_PRORES = Codec("prores_ks", "yuv422p10le", "pcm_s24le", {"profile": "hq"})
CODECS = {
    "mp4": {8: _H264, 10: _H265},
    # PyAV's VP9 has no 10 bits.
    "webm": {8: Codec("libvpx-vp9", "yuv420p", "libopus", {"b": "0", "row-mt": "1", "cpu-used": "4"}, (22, 63))},
    "mov": {8: _PRORES, 10: _PRORES},
}


def write_movie(
    path: Path,
    frames: Iterator[Pixels],
    fps: float,
    comment: str,
    format: str,
    codec: Codec,
    crf: int | None,
    sound: Sound | None,
) -> None:
    import av
    from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

    # Without accurate rounding, FFmpeg's conversion darkens every frame by a level or two.
    careful = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
    reformatter, flags = VideoReformatter(), {} if format == "webm" else {"movflags": "+faststart"}
    quality = {"crf": str(codec.crf[0] if crf is None else crf)} if codec.crf else {}
    with av.open(str(path.absolute()), "w", format=format, options=flags) as container:
        container.metadata["comment"] = comment
        stream = container.add_stream(codec.name, Fraction(fps).limit_denominator(1001), {**codec.options, **quality})
        assert isinstance(stream, av.VideoStream)
        context = stream.codec_context
        context.pix_fmt, context.color_range, context.thread_type = codec.pixel_format, _LIMITED_RANGE, "FRAME"
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        if codec.tag:
            context.codec_tag = codec.tag
        packets = deque(encode_sound(container, sound, codec.sound) if sound else ())
        for number, pixels in enumerate(frames):
            if number == 0:
                context.height, context.width = pixels.shape[:2]
                codec.check_size(context.height, context.width)
            source = "rgb24"
            if pixels.dtype == np.uint16:  # FFmpeg takes 255 * 256 for white.
                source, pixels = "rgb48le", (pixels - pixels // 257).astype(np.uint16)
            packed: NDArray[Any] = np.ascontiguousarray(pixels)
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(packed, format=source),
                format=codec.pixel_format,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=_LIMITED_RANGE,
                interpolation=careful,
            )
            frame.pts = number
            frame.color_primaries = frame.color_trc = _BT709
            container.mux(stream.encode(frame))
            while packets and packets[0].pts * packets[0].time_base < number / fps:
                container.mux(packets.popleft())
        container.mux([*stream.encode(), *packets])


def _milliseconds(count: int, fps: float, unit: int) -> list[int] | int:
    """How long each frame shows, in steps of `unit`. Rounding the times, not the gaps, keeps the clip's length."""
    gaps = np.diff(np.round(np.arange(count + 1) * 1000 / unit / fps)).astype(int) * unit
    return gaps.tolist() if count > 1 else int(gaps[0])


def write_gif(path: Path, frames: Iterator[Pixels], fps: float, comment: str) -> None:
    first, *rest = (Image.fromarray(pixels).quantize(method=Image.Quantize.MEDIANCUT) for pixels in frames)
    duration = _milliseconds(len(rest) + 1, fps, 10)
    first.save(path, "GIF", save_all=True, append_images=rest, duration=duration, loop=0, comment=comment)


def write_webp(path: Path, frames: Iterator[Pixels], fps: float, comment: str) -> None:
    (first, *rest), exif = map(Image.fromarray, frames), Image.Exif()
    exif[ExifTags.Base.ImageDescription] = comment
    duration = _milliseconds(len(rest) + 1, fps, 1)
    first.save(path, "WEBP", save_all=True, append_images=rest, duration=duration, loop=0, quality=90, exif=exif)


def write_png(path: Path, frames: Iterator[Pixels], fps: float, comment: str) -> None:
    """One picture, or a numbered one for each frame if `path` is a folder."""
    info = PngImagePlugin.PngInfo()
    info.add_text("comment", comment)
    for number, pixels in enumerate(frames, 1):
        Image.fromarray(pixels).save(path / f"{number:05d}.png" if path.is_dir() else path, "PNG", pnginfo=info)


PICTURES = {"gif": write_gif, "webp": write_webp, "png": write_png}
