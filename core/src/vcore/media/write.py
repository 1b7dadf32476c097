"""Writes frames as a video, an animation or pictures, encoding on another thread while more frames are being made."""

import io
import itertools
import json
import logging
import queue
import re
import shutil
import tempfile
import wave
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from vcore.errors import VcoreError, listing
from vcore.files import atomic_folder, atomic_write, check_replaceable, check_writable, user_path
from vcore.media._encoders import CODECS, PICTURES, Pixels, write_movie
from vcore.media.comment import SUFFIXES
from vcore.media.sound import Sound

__all__ = ["Encoding", "write_video"]

log = logging.getLogger("vcore")

METADATA_VERSION = 2
MAX_GIF_FPS = 50


@dataclass(frozen=True)
class Encoding:
    """Without a `format`, the suffix decides. With "png", a name that does not end in it is a folder of frames."""

    format: str | None = None
    crf: int | None = None

    def format_of(self, path: Path) -> str:
        suffix = path.suffix.lower()
        if self.format is not None and f".{self.format}" not in SUFFIXES:
            raise VcoreError(f"the format is one of {listing(x[1:] for x in SUFFIXES)}, not {self.format!r}")
        if suffix not in SUFFIXES and self.format != "png":
            raise VcoreError(f"cannot write {path}: the name must end in {', '.join(SUFFIXES)}")
        if suffix in SUFFIXES and self.format not in (None, suffix[1:]):
            raise VcoreError(f"the format {self.format} disagrees with the name {path}")
        return self.format or suffix[1:]


def _is_folder(path: Path) -> bool:
    return path.suffix.lower() not in SUFFIXES


def _frames_in(folder: Path) -> list[str]:
    return [path.name for path in folder.glob("*.png") if re.fullmatch(r"\d{5,}", path.stem)]


def _beside(path: Path, outputs: Iterable[str]) -> dict[str, Path]:
    """The file of each output that the video cannot hold."""
    held = ("product", "sound") if path.suffix.lower()[1:] in CODECS else ("product",)  # The frames show a product.
    apart = [name for name in outputs if name not in held]
    stem = path.absolute().name if _is_folder(path) else path.stem
    return {name: path.parent / (stem + (".wav" if name == "sound" else f".{name}.npy")) for name in apart}


def _write_output(path: Path, value: Any) -> None:
    with path.open("wb") as file:
        if not isinstance(value, Sound):
            return np.save(file, value, allow_pickle=False)
        with wave.open(file, "wb") as sound:
            sound.setparams((len(value.samples), 2, value.rate, 0, "NONE", ""))
            return sound.writeframes((value.samples.T.clip(-1, 1) * 32767).round().astype("<i2").tobytes())


def check_output(
    path: Path,
    settings: Mapping[str, Any],
    overwrite: bool = False,
    outputs: Iterable[str] = (),
    encoding: Encoding = Encoding(),
) -> None:
    """Fail now if `write_video` would fail later."""
    format, num_frames, fps, crf = encoding.format_of(path), settings["num_frames"], settings["fps"], encoding.crf
    if format == "png" and num_frames != 1 and not _is_folder(path):
        advice = "Use .mp4, or a folder with the format png"
        raise VcoreError(f"cannot write {path}: a PNG holds one frame, not {num_frames}. {advice}")
    if format == "gif" and fps > MAX_GIF_FPS:
        raise VcoreError(f"cannot write {path}: a GIF plays at most {MAX_GIF_FPS} frames a second, not {fps:g}")
    if settings.get("bit_depth") == 10 and 10 not in CODECS.get(format, {}):
        raise VcoreError(f"cannot write {path}: 10 bits need .mp4 or .mov")
    if format in CODECS and {"height", "width"} <= settings.keys():
        CODECS[format][settings.get("bit_depth") or 8].check_size(settings["height"], settings["width"])
    if crf is not None:
        if format not in CODECS or not (limits := CODECS[format][8].crf):
            raise VcoreError(f"cannot write {path}: crf is for .mp4 and .webm")
        if not isinstance(crf, int) or not 0 <= crf <= limits[1]:
            raise VcoreError(f"crf is a whole number from 0 to {limits[1]} for .{format}, not {crf!r}")
    if _is_folder(path):
        check_replaceable(path, overwrite, _frames_in(path))
    for file in (path / "00001.png" if _is_folder(path) else path, *_beside(path, outputs).values()):
        check_writable(file, overwrite)


def _claim(path: Path, overwrite: bool) -> AbstractContextManager[Path]:
    return atomic_folder(path, overwrite, _frames_in(path)) if _is_folder(path) else atomic_write(path, overwrite)


class _Abandoned(Exception):
    """Tells the encoder that the frames will not be completed."""


def write_video(
    path: Path,
    chunks: Iterable[Pixels],
    settings: Mapping[str, Any],
    overwrite: bool = False,
    outputs: Mapping[str, Any] = {},
    encoding: Encoding = Encoding(),
) -> Path:
    """Write chunks of uint8 [frames, height, width, 3], or uint16 with a `bit_depth` of 10, whole or not at all.

    `settings` holds `fps` and `num_frames`, and is stored as JSON in the file's comment. It and the values of `outputs`
    are read once the first chunk has come. A video holds the "sound", and other outputs go beside the file.
    """
    path = user_path(path)
    check_output(path, settings, overwrite, outputs, encoding)
    format = encoding.format_of(path)
    if apart := _beside(path, outputs).get("sound"):
        log.warning(f"a {format.upper()} holds no sound, so that goes to {apart.name}. An MP4 holds both")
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
        while not work.done():
            with suppress(queue.Full):
                return waiting.put(chunk, timeout=0.1)
        work.result()

    with ExitStack() as stack:
        # Every name is claimed before the work starts, so a file that appears meanwhile loses nothing.
        others = {name: stack.enter_context(atomic_write(x, overwrite)) for name, x in _beside(path, outputs).items()}
        partial, pool = stack.enter_context(_claim(path, overwrite)), stack.enter_context(ThreadPoolExecutor(1))
        chunks = iter(chunks)
        chunks = itertools.chain(list(itertools.islice(chunks, 1)), chunks)
        comment = json.dumps({"vcore": METADATA_VERSION, **settings})
        for name, file in others.items():
            _write_output(file, outputs[name])
        given = partial, frames(), settings["fps"], comment
        if format in CODECS:
            codec = CODECS[format][settings.get("bit_depth") or 8]
            work = pool.submit(write_movie, *given, format, codec, encoding.crf, outputs.get("sound"))
        else:
            work = pool.submit(PICTURES[format], *given)
        try:
            for chunk in chunks:
                send(chunk)
            send(None)
            work.result()
        finally:
            abandoned = True
    return path


def write_to_file(
    file: BinaryIO,
    chunks: Iterable[Pixels],
    settings: Mapping[str, Any],
    outputs: Mapping[str, Any],
    encoding: Encoding,
) -> None:
    """As `write_video`, by default an MP4, to an open file that need not seek. It gets nothing unless all went well."""
    if isinstance(file, io.TextIOBase) or not hasattr(file, "write"):
        raise VcoreError(f"a video goes to a path or to a file opened with 'wb', not to {type(file).__name__}")
    name = getattr(file, "name", None)
    suffix = Path(name).suffix.lower() if isinstance(name, str) else ""
    format = encoding.format or (suffix[1:] if suffix in SUFFIXES else "mp4")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"video.{format}")
        if apart := _beside(path, outputs):
            raise VcoreError(
                f"{format.upper()} cannot hold the {listing(apart)}. Save to a path, to get it beside the file"
            )
        with write_video(path, chunks, settings, False, outputs, Encoding(format, encoding.crf)).open("rb") as whole:
            shutil.copyfileobj(whole, file)
