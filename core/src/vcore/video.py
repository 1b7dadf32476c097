"""What a pipeline returns."""

import json
import os
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Self, TypeVar, overload

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vcore.errors import OutOfMemory, VcoreError
from vcore.files import atomic_folder, atomic_write, cache_folder, user_path
from vcore.media.product import PRODUCT, Product
from vcore.media.sound import Sound
from vcore.media.write import METADATA_VERSION, Encoding, write_to_file, write_video
from vcore.stage import Frames

__all__ = ["Stream", "Video"]


Name = str | os.PathLike[str]
File = TypeVar("File", bound=BinaryIO)


class _Saved:
    writes: bool
    outputs: Mapping[str, Any]
    product_type: type[Product] | None

    @property
    def product(self) -> Product | None:
        """What the model made, if that is not a video. A stream has it once all its frames are taken."""
        return self.outputs.get(PRODUCT)

    def _contents(self, path: Path | None) -> tuple[Iterable[Frames], Mapping[str, Any]]:
        raise NotImplementedError

    def _keeping(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _write_product(self, kind: type[Product], path: Path, overwrite: bool, encoding: Encoding) -> None:
        kind.check_output(path, overwrite, encoding)
        chunks, settings = self._contents(path)
        with atomic_write(path, overwrite) if path.suffix else atomic_folder(path, overwrite, kind.folder_files) as new:
            deque(chunks, maxlen=0)
            if not self.product:
                raise VcoreError(f"cannot write {path}: these frames came with no {kind.suffix} file. Save a video")
            write = self.product.write if path.suffix else self.product.write_folder
            write(new, json.dumps({"vcore": METADATA_VERSION, **settings}))

    @overload
    def save(self, path: Name, *, overwrite: bool = ..., format: str | None = ..., crf: int | None = ...) -> Path: ...
    @overload
    def save(self, path: File, *, format: str | None = ..., crf: int | None = ...) -> File: ...
    def save(self, path: Any, *, overwrite: bool = False, format: str | None = None, crf: int | None = None) -> Any:
        """Write to a path, in the format of its suffix, or to an open binary file, by default as an MP4.

        With `format="png"`, a path without that suffix is a folder of frames. What a format cannot hold goes beside it.
        A model's product is written in place of the frames, unless the name or the format is one for those.
        """
        named = user_path(path) if isinstance(path, str | os.PathLike) else None
        kind, encoding = self.product_type, Encoding(format, crf)
        if self.writes and kind and kind.wanted(named or Path(str(getattr(path, "name", ""))), encoding):
            if not named:
                raise VcoreError(f"a {kind.suffix} file is saved to a path. For the frames, name a format")
            self._write_product(kind, named, overwrite, encoding)
            return named
        chunks, settings = self._contents(named)
        with self._keeping():
            if not self.writes:
                deque(chunks, maxlen=0)  # The first rank needs this one's share of the work.
            elif named:
                write_video(named, chunks, settings, overwrite, self.outputs, encoding)
            else:
                write_to_file(path, chunks, settings, self.outputs, encoding)
        return named or path


@dataclass
class Video(_Saved):
    """`frames` is uint8 [frames, height, width, 3]. `timings` holds the seconds that each stage took."""

    frames: Frames = field(repr=False)
    latents: Tensor = field(repr=False)
    settings: Mapping[str, Any]
    timings: Mapping[str, float]
    writes: bool = field(default=True, repr=False)
    """False on all but the first of the ranks that made it, where `save` does nothing."""
    outputs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What the stages made beside the frames, by name."""
    product_type: type[Product] | None = field(default=None, repr=False)

    @property
    def sound(self) -> Sound | None:
        return self.outputs.get("sound")

    @property
    def audio(self) -> NDArray[np.float32] | None:
        """[channels, samples] in -1..1, or None without sound."""
        return self.sound.samples.astype(np.float32, copy=False) if self.sound else None

    @property
    def sample_rate(self) -> int | None:
        return self.sound.rate if self.sound else None

    def _contents(self, path: Path | None) -> tuple[Iterable[Frames], Mapping[str, Any]]:
        return [self.frames], {**self.settings, "num_frames": len(self.frames)}


class Stream(_Saved):
    """An iterator over chunks of frames. The work happens as they are asked for, and `timings` fills meanwhile.

    `save` encodes each chunk while the next is decoded, and keeps none.
    `outputs` are there once the first chunk is. `rescue` saves the latents that could not be decoded, and `keep`
    the finished shots of a video that could not be completed.
    """

    def __init__(
        self,
        chunks: Iterator[Frames],
        settings: dict[str, Any],
        timings: Mapping[str, float],
        writes: bool = True,
        outputs: Mapping[str, Any] = {},
        rescue: Callable[[OutOfMemory, Path], OutOfMemory] | None = None,
        send: Callable[[Mapping[str, Any]], None] | None = None,
        endless: bool = False,
        keep: Callable[[Path], None] | None = None,
        product_type: type[Product] | None = None,
    ) -> None:
        self.product_type = product_type
        self._send, self.endless, self._keep = send, endless, keep
        self._chunks, self.settings, self.timings, self.writes = chunks, settings, timings, writes
        self.outputs, self._rescue, self._started = outputs, rescue, False
        self._output_stem: Path | None = None

    def _stem(self, kind: str) -> Path:
        """For what a failure leaves: beside the video, or else in the cache."""
        return self._output_stem or cache_folder() / kind / time.strftime("%Y%m%d-%H%M%S")

    @contextmanager
    def _keeping(self) -> Iterator[None]:
        """Around the making of a whole video. Whoever takes the chunks, such as a server, decides what is stored."""
        try:
            yield
        except BaseException:
            if self._keep and self.writes:
                self._keep(self._stem("shots"))
            raise

    def send(self, **inputs: Any) -> None:
        """Steer a causal model from its next block on, as with `keys` or a new `prompt`. Any thread may call this."""
        if not self._send:
            raise VcoreError("this stream is not being made here, so it cannot be steered")
        self._send(inputs)

    def close(self) -> None:
        """End the stream, and give back the memory that it holds."""
        self._chunks, self._started, self._keep = iter(()), True, None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frames:
        self._started = True
        try:
            chunk = next(self._chunks)
        except OutOfMemory as failure:
            if failure.latents is None or not self._rescue:
                raise
            raise self._rescue(failure, self._stem("latents")) from None
        size = {"height": chunk.shape[1], "width": chunk.shape[2]}
        if not size.items() <= self.settings.items():  # A stage has changed it without saying so.
            self.settings.setdefault("generated", {name: self.settings[name] for name in size})
            self.settings |= size
        return chunk

    def _contents(self, path: Path | None) -> tuple[Iterable[Frames], Mapping[str, Any]]:
        if self.endless:
            raise VcoreError("an endless stream cannot be saved. Give num_frames, or keep the frames as they come")
        if self._started:
            raise VcoreError("some frames of this stream have been taken already, so it cannot be saved whole")
        self._output_stem = path and path.absolute().parent / path.stem
        return self, self.settings
