"""Sound: reading it from a file, and adding it to one."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vcore.errors import VcoreError
from vcore.files import user_path

__all__ = ["Sound", "soundtrack"]

MAX_SAMPLES = 2**28


@dataclass(frozen=True)
class Sound:
    """`samples` is float32 [channels, samples] in -1..1, mono or stereo, and `rate` counts them in a second."""

    samples: NDArray[np.float32] = field(repr=False)
    rate: int

    def __post_init__(self) -> None:
        samples = self.samples
        if not isinstance(samples, np.ndarray) or samples.shape[:-1] not in ((1,), (2,)) or not samples.size:
            raise VcoreError("a Sound's samples are a NumPy array of [1 or 2 channels, 1 or more samples]")
        if samples.dtype.kind != "f" or not np.isfinite(samples).all():
            raise VcoreError("a Sound's samples are finite floats in -1..1")
        if not isinstance(self.rate, int) or self.rate < 1:
            raise VcoreError(f"a Sound's rate is a whole number of 1 or more, not {self.rate!r}")

    @property
    def layout(self) -> str:
        return "mono" if len(self.samples) == 1 else "stereo"

    def at_rate(self, rate: int) -> "Sound":
        if rate == self.rate:
            return self
        import av

        resampler = av.AudioResampler("fltp", self.layout, rate)
        runs = [*resampler.resample(_as_frame(self)), *resampler.resample(None)]
        return Sound(np.concatenate([run.to_ndarray() for run in runs], 1, dtype=np.float32), rate)


def _as_frame(sound: Sound) -> Any:
    import av

    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples, np.float32), "fltp", sound.layout)
    frame.sample_rate, frame.pts = sound.rate, 0
    return frame


def _first_track(path: Path, seconds: float = math.inf) -> tuple[Sound, float] | None:
    """At least so much of it, and how long after any video it starts. More than two channels are mixed down."""
    import av

    try:
        # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can lead it elsewhere.
        options = {"protocol_whitelist": "none"}
        with path.open("rb") as file, av.open(file, "r", options=options, metadata_errors="replace") as media:
            if not media.streams.audio:
                return None
            stream, runs, count, delay = media.streams.audio[0], [], 0, 0.0
            begins = next((float((x.start_time or 0) * (x.time_base or 0)) for x in media.streams.video), 0)
            resampler = av.AudioResampler("fltp", "mono" if stream.channels == 1 else "stereo", stream.rate)
            for frame in media.decode(stream):
                delay = delay if count or frame.time is None else frame.time - begins
                runs += [converted.to_ndarray() for converted in resampler.resample(frame)]
                if (count := count + frame.samples) > MAX_SAMPLES:
                    raise VcoreError(f"{path} has more than {MAX_SAMPLES:,} samples, the limit")
                if delay + count / stream.rate > seconds:
                    break
            return (Sound(np.concatenate(runs, 1, dtype=np.float32), stream.rate), delay) if runs else None
    except (OSError, ValueError, av.FFmpegError) as error:
        raise VcoreError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None


def soundtrack(video: Path, seconds: float) -> Sound | None:
    """What plays from a video's first frame on, for about so long."""
    if not (found := _first_track(video, seconds)):
        return None
    sound, late = found[0], round(min(found[1], seconds) * found[0].rate)
    samples = np.pad(sound.samples, ((0, 0), (max(late, 0), 0)))[:, max(-late, 0) :]
    return Sound(samples, sound.rate) if samples.size else None


def read_sound(source: Any) -> Sound:
    """The first sound track of a file. More than two channels are mixed down to stereo."""
    if isinstance(source, Sound):
        return source
    if not isinstance(source, str | os.PathLike):
        raise VcoreError(f"a sound is a path or a vcore.media.sound.Sound, not {type(source).__name__}")
    if not (found := _first_track(user_path(source))):
        raise VcoreError(f"{source} holds no sound")
    return found[0]


def encode_sound(container: Any, sound: Sound, codec: str) -> list[Any]:
    """Add a track to a PyAV container that has not been written to yet, and return its packets."""
    import av

    rates = av.Codec(codec, "w").audio_rates or [sound.rate]
    stream = container.add_stream(codec, sound.rate if sound.rate in rates else 48000, layout=sound.layout)
    return [*stream.encode(_as_frame(sound)), *stream.encode()]
