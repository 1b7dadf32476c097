"""Decodes a video with FFmpeg, and converts its frames as a player does."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from vcore.errors import VcoreError
from vcore.media._colour import BT2020, HLG, PQ, needs_mapping, to_sdr
from vcore.media.image import MAX_PIXELS
from vcore.media.truncation import is_truncated

if TYPE_CHECKING:
    import av

_UNTAGGED, _BT709 = 2, 1
# FFmpeg's own decoders drop the transparency that WebM stores beside these codecs.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
# These have an index of key frames. In others a seek may land after the time that was asked for.
_INDEXED_FORMATS = ("mov", "matroska")
# A frame may be shown before the key frame that it is stored after.
_SEEK_MARGIN_SECONDS = 1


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
        if isinstance(error, av.FFmpegError) and is_truncated(path):
            raise VcoreError(f"{path} is truncated") from None
        raise VcoreError(f"cannot read {path}: {error.strerror or error}") from None


def _decoder(stream: Any) -> Any:
    import av

    if (codec := stream.codec_context) is None:
        raise VcoreError("FFmpeg has no decoder for the video")
    if codec.width * codec.height > MAX_PIXELS:
        raise VcoreError(f"the video is {codec.height} x {codec.width}; the limit is {MAX_PIXELS:,} pixels")
    tags = {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") == "1" and codec.name in _ALPHA_DECODERS:
        decoder: Any = av.CodecContext.create(_ALPHA_DECODERS[codec.name], "r")
        for tag in ("colorspace", "color_range", "color_primaries", "color_trc"):
            setattr(decoder, tag, getattr(codec, tag))
        return decoder
    codec.thread_type = "AUTO"
    return codec


def decode(path: Path, stream: Any, start: float = 0) -> Iterator["av.VideoFrame"]:
    """The frames from some time before `start` seconds. Damage is an error, after the frames that precede it."""
    decoder, container, truncated = _decoder(stream), stream.container, is_truncated(path)
    if start > _SEEK_MARGIN_SECONDS and container.format.name.startswith(_INDEXED_FORMATS):
        offset = int(min(start - _SEEK_MARGIN_SECONDS, 2**32) / stream.time_base)
        container.seek((stream.start_time or 0) + offset, stream=stream)
    for packet in container.demux(stream):
        if truncated and packet.is_corrupt:
            continue
        for frame in decoder.decode(packet):
            if frame.is_corrupt:
                raise VcoreError(f"{path} has a damaged frame")
            yield frame
    if truncated:
        raise VcoreError(f"{path} is truncated")


def turns(frame: "av.VideoFrame") -> tuple[int, bool]:
    """How a player shows a frame: quarter turns anticlockwise, and whether it is first flipped top to bottom."""
    from av.sidedata.sidedata import SideDataContainer

    # `frame.side_data` would tie the frame into a cycle, and keep its pixels until the next collection.
    if (matrix := SideDataContainer(frame).get("DISPLAYMATRIX")) is None:  # type: ignore[call-arg]
        return 0, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    return round(-math.atan2(b, a) / (math.pi / 2)) % 4, a * d < b * c


def _assumed_matrix(frame: "av.VideoFrame", primaries: int) -> str | None:
    """What players take an untagged frame for. None leaves it to the tag, or else to FFmpeg's BT.601."""
    if frame.colorspace != _UNTAGGED or frame.format.is_rgb or frame.format.has_palette:
        return None
    if primaries == BT2020:
        return "BT2020"
    return "ITU709" if primaries == _BT709 or frame.width >= 1280 or frame.height > 576 else None


def picture(frame: "av.VideoFrame") -> Image.Image:
    """Upright and in SDR, in the mode RGBA if the frame can hold transparency and RGB otherwise."""
    from av.video.reformatter import Interpolation

    transfer, primaries = frame.color_trc, frame.color_primaries
    if primaries == _UNTAGGED and transfer in (PQ, HLG):
        primaries = BT2020
    alpha = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    deep = needs_mapping(transfer, primaries)
    layout = ("rgba64le" if alpha else "rgb48le") if deep else ("rgba" if alpha else "rgb24")
    careful = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
    matrix: Any = _assumed_matrix(frame, primaries)
    pixels: Any = frame.reformat(format=layout, src_colorspace=matrix, interpolation=careful).to_ndarray()
    if deep:
        pixels = to_sdr(pixels, transfer, primaries)
    quarters, flipped = turns(frame)
    return Image.fromarray(np.ascontiguousarray(np.rot90(pixels[::-1] if flipped else pixels, quarters)))
