"""What a pipeline returns."""

import os
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vcore.errors import OutOfMemory, VcoreError
from vcore.files import cache_folder, user_path
from vcore.media.sound import Sound
from vcore.media.write import write_video
from vcore.stage import Frames

__all__ = ["Stream", "Video"]


@dataclass
class Video:
    """`frames` is uint8 [frames, height, width, 3]. `timings` holds the seconds that each stage took."""

    frames: Frames = field(repr=False)
    latents: Tensor = field(repr=False)
    settings: Mapping[str, Any]
    timings: Mapping[str, float]
    writes: bool = field(default=True, repr=False)
    """False on all but the first of the ranks that made it, where `save` does nothing."""
    outputs: Mapping[str, Any] = field(default_factory=dict, repr=False)
    """What the stages made beside the frames, by name."""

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

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """Write an MP4, a GIF, or for one frame a PNG, by the suffix. Outputs that it cannot hold go beside it."""
        settings = {**self.settings, "num_frames": len(self.frames)}
        return (
            write_video(Path(path), [self.frames], settings, overwrite, self.outputs)
            if self.writes
            else user_path(path)
        )


class Stream:
    """An iterator over chunks of frames. The work happens as they are asked for, and `timings` fills meanwhile.

    `outputs` are there once the first chunk is. `rescue` saves the latents that could not be decoded.
    """

    def __init__(
        self,
        chunks: Iterator[Frames],
        settings: dict[str, Any],
        timings: Mapping[str, float],
        writes: bool = True,
        outputs: Mapping[str, Any] = {},
        rescue: Callable[[OutOfMemory, Path], OutOfMemory] | None = None,
    ) -> None:
        self._chunks, self.settings, self.timings, self.writes = chunks, settings, timings, writes
        self.outputs, self._rescue, self._started = outputs, rescue, False
        self._latents_stem: Path | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Frames:
        self._started = True
        try:
            chunk = next(self._chunks)
        except OutOfMemory as failure:
            if failure.latents is None or not self._rescue:
                raise
            stem = self._latents_stem or cache_folder() / "latents" / time.strftime("%Y%m%d-%H%M%S")
            raise self._rescue(failure, stem) from None
        size = {"height": chunk.shape[1], "width": chunk.shape[2]}
        if not size.items() <= self.settings.items():  # A stage has changed it without saying so.
            self.settings.setdefault("generated", {name: self.settings[name] for name in size})
            self.settings |= size
        return chunk

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> Path:
        """As `Video.save`, but each chunk is encoded while the next is decoded, and none is kept."""
        if self._started:
            raise VcoreError("some frames of this stream have been taken already, so it cannot be saved whole")
        self._latents_stem = user_path(path).absolute().parent / Path(path).stem
        if self.writes:
            return write_video(Path(path), self, self.settings, overwrite, self.outputs)
        deque(self, maxlen=0)  # The first rank needs this one's share of the work.
        return user_path(path)
