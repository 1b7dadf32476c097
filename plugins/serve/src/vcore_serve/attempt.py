"""One try at a job: its frames are made on the worker's thread, and encoded and stored on another."""

import logging
import queue
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import sqlalchemy as sa
from PIL import Image
from torch import Tensor

from vcore.errors import Cancelled, OutOfMemory, VcoreError
from vcore.media.write import write_video
from vcore.stage import Frames, Progress
from vcore.video import Stream
from vcore_serve.errors import Refusal, without_paths
from vcore_serve.jobs import COMPLETED, FAILED, Job, Jobs
from vcore_serve.preview import Floats, Previewer, on_host, to_webp

log = logging.getLogger("vcore")

FORMAT = ("num_frames", "height", "width", "fps")
_THUMBNAIL = 640, 640
# The share of the time that decoding is taken to have, until a video has shown it.
DECODING_SHARE = 0.2
# Previews come this far apart, and take at most a tenth of the time.
_PREVIEW_SECONDS, _PREVIEW_PATIENCE = 0.4, 9
# On a busy disk, the queue has taken half of this to bring a job.
_FETCHING_SECONDS = 1.0


def _in_8_bits(frame: Frames) -> Frames:
    return frame if frame.dtype == np.uint8 else (frame >> 8).astype(np.uint8)


def describe_failure(error: BaseException) -> dict[str, str]:
    if isinstance(error, OutOfMemory) and error.file:  # Nobody could ask for the latents that it saved.
        error.file.unlink(missing_ok=True)
    if isinstance(error, OutOfMemory | MemoryError):
        return {"code": "out_of_memory", "message": "the worker ran out of memory. Ask for a smaller or shorter video"}
    if isinstance(error, VcoreError | Refusal):
        return {"code": "generation_failed", "message": without_paths(str(error))}
    return {"code": "internal_error", "message": f"the worker met a {type(error).__name__}. Its log has the details"}


class Attempt:
    """`nearly_done` is called, perhaps more than once, when it is time to fetch the next job."""

    def __init__(
        self,
        job: Job,
        jobs: Jobs,
        folder: Path,
        previewer: Previewer,
        decoding_share: float,
        nearly_done: Callable[[], None],
    ) -> None:
        self.job, self._jobs, self._folder, self._previewer = job, jobs, folder, previewer
        self._nearly_done = nearly_done
        self.decoding_share, self.wanted = decoding_share, True
        self._chunks: queue.SimpleQueue[Frames | None] = queue.SimpleQueue()
        self._failure: dict[str, str] | None = None
        self._latents: Tensor | None = None
        self._preview: Callable[[], Frames] | None = None
        self._ending: tuple[Floats, Frames] | None = None
        self._thumbnail: Frames | None = None
        self._stage, self._denoised, self._decoded, self._previews = "start", 0.0, 0.0, job.previews
        self._started = self._last_step = time.monotonic()
        self._preview_due = 0.0
        self._finish: float | None = None

    def _advance(self) -> float:
        return (1 - self.decoding_share) * self._denoised + self.decoding_share * self._decoded

    def _estimate(self) -> None:
        self._finish = self._started + (time.monotonic() - self._started) / self._advance()
        if self._finish - time.monotonic() < _FETCHING_SECONDS:
            self._nearly_done()

    def watch(self, progress: Progress) -> bool:
        """The pipeline's callback."""
        self._stage, now = progress.stage, time.monotonic()
        if progress.stage == "load" and not self._denoised:
            self._started = now
        elif progress.latents is not None and progress.done:
            self._latents, self._last_step = progress.latents, now
            self._denoised = max(self._denoised, progress.done / progress.total)
            if now >= self._preview_due:
                self._draw(progress.latents)
            self._estimate()
        return self.wanted

    def _draw(self, latents: Tensor) -> None:
        latents.flatten()[:1].cpu()  # Waits for the step, whose time is not the preview's.
        started = time.monotonic()
        try:
            self._preview = self._previewer.capture(latents)
        except VcoreError as error:  # The video matters more.
            log.warning(f"no preview: {describe_failure(error)['message']}")
        self._preview_due = time.monotonic() + max(_PREVIEW_SECONDS, _PREVIEW_PATIENCE * (time.monotonic() - started))

    def report(self) -> None:
        """Tell the clients how far it is, and learn whether they still want it."""
        left = None if self._finish is None else round(max(self._finish - time.monotonic(), 0), 1)
        values: dict[str, Any] = {"progress": int(99 * self._advance()), "stage": self._stage, "seconds_left": left}
        draw, self._preview = self._preview, None
        if draw:
            self._previews += 1
            seconds = self.job.format["num_frames"] / self.job.format["fps"]
            values |= {"preview": to_webp(draw(), seconds), "previews": self._previews}
        self.wanted = self._jobs.report(self.job, **values)

    def make(self, stream: Stream) -> None:
        """Hand all frames to `store`."""
        count, total = 0, stream.settings["num_frames"]
        for chunk in stream:
            self._chunks.put(chunk)
            if count <= total // 2 < count + len(chunk):
                self._thumbnail = _in_8_bits(chunk[total // 2 - count])
            count += len(chunk)
            self._decoded = min(count / total, 1)
            self._estimate()
        self._stage, now = "encode", time.monotonic()
        if self._latents is not None:
            self.decoding_share = min(max((now - self._last_step) / (now - self._started + 1e-9), 0.01), 0.9)
            self._ending = on_host(self._latents, [-1])[0], _in_8_bits(chunk[-1])
        self._latents = None
        self._chunks.put(None)

    def abandon(self, error: BaseException) -> None:
        self._failure, self._latents = describe_failure(error), None
        self._chunks.put(None)

    def _frames(self) -> Iterator[Frames]:
        while (chunk := self._chunks.get()) is not None and not self._failure:
            yield chunk
        if self._failure:
            raise Cancelled

    def _write(self, stream: Stream) -> dict[str, Any]:
        folder = self._folder / "outputs"
        write_video(folder / "video.mp4", self._frames(), stream.settings, outputs=stream.outputs)
        if self._ending:
            self._previewer.learn(*self._ending)
        assert self._thumbnail is not None
        (picture := Image.fromarray(self._thumbnail)).thumbnail(_THUMBNAIL)
        picture.save(folder / "thumbnail.webp", quality=92, method=0)
        files = sorted(folder.iterdir())
        for file in files:
            self._jobs.storage.put(file, f"{self.job.id}/{self.job.attempts}/{file.name}")
        outputs = {file.stem.removeprefix("video."): file.name for file in files}
        return {
            "progress": 100,
            "outputs": outputs | ({"sound": "video.mp4"} if "sound" in stream.outputs else {}),
            "format": {name: stream.settings[name] for name in FORMAT},
            "bytes": self.job.bytes + sum(file.stat().st_size for file in files),
        }

    def _end(self, status: str, values: dict[str, Any]) -> bool:
        while True:
            try:
                return self._jobs.end(self.job, status, **values)
            except sa.exc.OperationalError as error:
                log.warning(f"waiting for the database: {error.orig}")
                time.sleep(1)

    def store(self, stream: Stream | None) -> None:
        """Encode the frames as they come, and record how the job ended. Without a stream it was abandoned."""
        job, storage, values = self.job, self._jobs.storage, {}
        try:
            values = self._write(stream) if stream else {}
        except Exception as error:
            if not self._failure:
                log.error(f"{job.id} could not be stored: {error!r}")
                self._failure = describe_failure(error)
        kept = self._end(COMPLETED, values) if values else self._end(FAILED, {"error": self._failure})
        shutil.rmtree(self._folder, ignore_errors=True)
        if not kept and not self._jobs.some([job.id]):
            return storage.remove(job.id)
        # A later attempt may be at work, so only this one's and earlier ones' files can go.
        for attempt in range(1, job.attempts if kept and values else job.attempts + 1):
            storage.remove(f"{job.id}/{attempt}")
        return None
