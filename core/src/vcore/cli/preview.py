"""`vcore run --preview`: the estimate of the finished video, written again and again while it is denoised."""

import itertools
import logging
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from torch import Tensor

from vcore.errors import VcoreError
from vcore.media.comment import read_settings
from vcore.media.write import write_video
from vcore.pipeline import Pipeline
from vcore.stage import Progress

log = logging.getLogger("vcore")

# The sampler waits for a preview, so steps are skipped until it has worked this many times as long as the last took.
_PATIENCE = 4
_MARK = {"preview": True}


def is_preview(path: Path) -> bool:
    """An earlier run's is replaced unasked, since `--overwrite` would also make finished rows again."""
    return _MARK.items() <= (read_settings(path) or {}).items()


class Preview:
    def __init__(self, path: Path, pipe: Pipeline) -> None:
        self._pipe, self.path, self._due = pipe, path, 0.0

    def _write(self, latents: Tensor, fps: float) -> None:
        stream = self._pipe.decode(latents, fps=fps)
        stream._rescue = None  # An estimate's latents are not worth a file if memory runs out.
        if self.path.suffix.lower() != ".png":
            stream.settings |= _MARK
            stream.save(self.path, overwrite=True)
            return
        last = stream.settings["num_frames"] - 1
        shown = [frame for at, frame in enumerate(itertools.chain.from_iterable(stream)) if at in (0, last // 2, last)]
        write_video(self.path, [np.hstack(shown)[None]], {"num_frames": 1, "fps": fps, **_MARK}, overwrite=True)

    def after(self, callback: Callable[[Progress], None], fps: float) -> Callable[[Progress], None]:
        def both(progress: Progress) -> None:
            callback(progress)
            if progress.latents is not None and time.monotonic() >= self._due:
                self._pipe.runtime.synchronize()  # The step's own time is not the preview's.
                started = time.monotonic()
                try:
                    self._write(progress.latents, fps)
                except VcoreError as error:  # The video matters more.
                    log.warning(f"no preview: {error}")
                self._due = time.monotonic() + _PATIENCE * (time.monotonic() - started)

        return both
