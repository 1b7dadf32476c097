"""What is heard in each of the clips that are cut from a video."""

import logging
from pathlib import Path

import numpy as np

from vcore.media.image import is_still
from vcore.media.sound import Sound, soundtrack

log = logging.getLogger("vcore")

_SILENT_RATE = 48000


class Soundtrack:
    """It reads twice as far as it is asked, so that the clips of a long video take few passes."""

    def __init__(self, file: Path) -> None:
        self._file, self._read = file, 0.0
        self._sound: Sound | None = None

    def during(self, start: float, seconds: float) -> Sound:
        """Filled up with silence. `start` counts from the video's first frame."""
        if start + seconds > self._read and not is_still(self._file):
            self._read = 2 * (start + seconds)
            self._sound = soundtrack(self._file, self._read)
        if not self._sound:
            log.warning("some sources have no sound, so the model will learn silence from them")
        sound = self._sound or Sound(np.zeros((1, 1), np.float32), _SILENT_RATE)
        count = max(round(seconds * sound.rate), 1)
        samples = sound.samples[:, round(start * sound.rate) :][:, :count]
        return Sound(np.pad(samples, ((0, 0), (0, count - samples.shape[1]))), sound.rate)
