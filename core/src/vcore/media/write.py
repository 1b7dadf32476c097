"""Writes frames as MP4, GIF or PNG, encoding on another thread while more frames are being made."""

import itertools
import json
import logging
import queue
import wave
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from vcore.errors import VcoreError
from vcore.files import atomic_write, check_writable, user_path
from vcore.media.sound import Sound, encode_sound

__all__ = ["write_video"]

log = logging.getLogger("vcore")

METADATA_VERSION = 2
MAX_GIF_FPS = 50
_BT709, _LIMITED_RANGE = 1, 1

Pixels = NDArray[np.uint8]


def _write_mp4(path: Path, frames: Iterator[Pixels], fps: float, comment: str, sound: Sound | None) -> None:
    import av
    from av.video.reformatter import Colorspace, Interpolation, VideoReformatter

    # Without accurate rounding, FFmpeg's conversion darkens every frame by a level or two.
    careful = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INP
    reformatter = VideoReformatter()
    with av.open(str(path.absolute()), "w", format="mp4", options={"movflags": "+faststart"}) as container:
        container.metadata["comment"] = comment
        # Without cpu-independent, x264's choices can depend on stale memory, and equal frames give different files.
        options = {"crf": "17", "preset": "veryfast", "x264-params": "cpu-independent=1"}
        stream = container.add_stream("libx264", Fraction(fps).limit_denominator(1001), options)
        codec = stream.codec_context
        codec.pix_fmt, codec.color_range, codec.thread_type = "yuv420p", _LIMITED_RANGE, "FRAME"
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        packets = deque(encode_sound(container, sound, "aac") if sound else ())
        for number, pixels in enumerate(frames):
            if number == 0:
                height, width = codec.height, codec.width = pixels.shape[:2]
                if height % 2 or width % 2:
                    raise VcoreError(f"an MP4's height and width must be even, not {height} x {width}")
            frame = reformatter.reformat(
                av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24"),
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=_LIMITED_RANGE,
                interpolation=careful,
            )
            frame.pts = number
            container.mux(stream.encode(frame))
            while packets and packets[0].pts * packets[0].time_base < number / fps:
                container.mux(packets.popleft())
        container.mux([*stream.encode(), *packets])


def _write_gif(path: Path, frames: Iterator[Pixels], fps: float, comment: str, sound: Sound | None) -> None:
    first, *rest = (Image.fromarray(pixels).quantize(method=Image.Quantize.MEDIANCUT) for pixels in frames)
    # A GIF counts hundredths of a second. Rounding the times, not the gaps, keeps the clip's length.
    gaps = np.diff(np.round(np.arange(len(rest) + 2) * 100 / fps)).astype(int) * 10
    duration = gaps.tolist() if rest else int(gaps[0])
    first.save(path, "GIF", save_all=True, append_images=rest, duration=duration, loop=0, comment=comment)


def _write_png(path: Path, frames: Iterator[Pixels], fps: float, comment: str, sound: Sound | None) -> None:
    [pixels] = frames
    info = PngImagePlugin.PngInfo()
    info.add_text("comment", comment)
    Image.fromarray(pixels).save(path, "PNG", pnginfo=info)


_WRITERS = {".mp4": _write_mp4, ".gif": _write_gif, ".png": _write_png}
SUFFIXES = tuple(_WRITERS)


def _beside(path: Path, outputs: Iterable[str]) -> dict[str, Path]:
    """The file of each output that the video cannot hold."""
    apart = [name for name in outputs if name != "sound" or path.suffix.lower() != ".mp4"]
    return {name: path.with_suffix(".wav" if name == "sound" else f".{name}.npy") for name in apart}


def _write_output(path: Path, value: Any) -> None:
    with path.open("wb") as file:
        if not isinstance(value, Sound):
            return np.save(file, value, allow_pickle=False)
        with wave.open(file, "wb") as sound:
            sound.setparams((len(value.samples), 2, value.rate, 0, "NONE", ""))
            return sound.writeframes((value.samples.T.clip(-1, 1) * 32767).round().astype("<i2").tobytes())


def check_output(path: Path, num_frames: int, fps: float, overwrite: bool = False, outputs: Iterable[str] = ()) -> None:
    """Fail now if `write_video` would fail later."""
    suffix = path.suffix.lower()
    if suffix not in _WRITERS:
        raise VcoreError(f"cannot write {path}: the name must end in .mp4, .gif or, for one frame, .png")
    if suffix == ".png" and num_frames != 1:
        raise VcoreError(f"cannot write {path}: a PNG holds one frame, not {num_frames}. Use .mp4 or .gif")
    if suffix == ".gif" and fps > MAX_GIF_FPS:
        raise VcoreError(f"cannot write {path}: a GIF plays at most {MAX_GIF_FPS} frames a second, not {fps:g}")
    for file in (path, *_beside(path, outputs).values()):
        check_writable(file, overwrite)


class _Abandoned(Exception):
    """Tells the encoder that the frames will not be completed."""


def write_video(
    path: Path,
    chunks: Iterable[Pixels],
    settings: Mapping[str, Any],
    overwrite: bool = False,
    outputs: Mapping[str, Any] = {},
) -> Path:
    """Write chunks of uint8 [frames, height, width, 3], whole or not at all.

    `settings` holds `fps` and `num_frames`, and is stored as JSON in the file's comment. It and the values of `outputs`
    are read once the first chunk has come. An MP4 holds the "sound", and other outputs go beside the file.
    """
    path = user_path(path)
    check_output(path, settings["num_frames"], settings["fps"], overwrite, outputs)
    if apart := _beside(path, outputs).get("sound"):
        log.warning(f"a {path.suffix[1:].upper()} holds no sound, so that goes to {apart.name}. An MP4 holds both")
    waiting: queue.Queue[Pixels | None] = queue.Queue(32)
    abandoned = False

    def frames() -> Iterator[Pixels]:
        while not abandoned:
            with suppress(queue.Empty):
                if (chunk := waiting.get(timeout=0.1)) is None:
                    return
                yield from chunk
        raise _Abandoned

    def send(chunk: Pixels | None) -> None:
        while not encoding.done():
            with suppress(queue.Full):
                return waiting.put(chunk, timeout=0.1)
        encoding.result()

    with ExitStack() as stack:
        # Every name is claimed before the work starts, so a file that appears meanwhile loses nothing.
        others = {name: stack.enter_context(atomic_write(x, overwrite)) for name, x in _beside(path, outputs).items()}
        partial, pool = stack.enter_context(atomic_write(path, overwrite)), stack.enter_context(ThreadPoolExecutor(1))
        chunks = iter(chunks)
        chunks = itertools.chain(list(itertools.islice(chunks, 1)), chunks)
        comment = json.dumps({"vcore": METADATA_VERSION, **settings})
        for name, file in others.items():
            _write_output(file, outputs[name])
        encoding = pool.submit(
            _WRITERS[path.suffix.lower()], partial, frames(), settings["fps"], comment, outputs.get("sound")
        )
        try:
            for chunk in chunks:
                send(chunk)
            send(None)
            encoding.result()
        finally:
            abandoned = True
    return path
