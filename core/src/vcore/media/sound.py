"""Sound: reading it from a file, and adding it to one."""

import os
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vcore.errors import VcoreError
from vcore.files import user_path

__all__ = ["Sound"]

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


def read_sound(source: Any) -> Sound:
    """The first sound track of a file. More than two channels are mixed down to stereo."""
    if isinstance(source, Sound):
        return source
    if not isinstance(source, str | os.PathLike):
        raise VcoreError(f"a sound is a path or a vcore.media.sound.Sound, not {type(source).__name__}")
    import av

    try:
        # FFmpeg gets an open file and no protocols, so neither a name nor a playlist can lead it elsewhere.
        with user_path(source).open("rb") as file, av.open(file, "r", options={"protocol_whitelist": "none"}) as media:
            if not media.streams.audio:
                raise VcoreError(f"{source} holds no sound")
            stream, runs, count = media.streams.audio[0], [], 0
            resampler = av.AudioResampler("fltp", "mono" if stream.channels == 1 else "stereo", stream.rate)
            for frame in media.decode(stream):
                runs += [converted.to_ndarray() for converted in resampler.resample(frame)]
                if (count := count + frame.samples) > MAX_SAMPLES:
                    raise VcoreError(f"{source} has more than {MAX_SAMPLES:,} samples, the limit")
            return Sound(np.concatenate(runs, 1, dtype=np.float32), stream.rate)
    except (OSError, ValueError, av.FFmpegError) as error:
        raise VcoreError(f"cannot read {source}: {getattr(error, 'strerror', None) or error}") from None


def encode_sound(container: Any, sound: Sound, codec: str) -> list[Any]:
    """Add a track to a PyAV container that has not been written to yet, and return its packets."""
    import av

    rates = av.Codec(codec, "w").audio_rates or [sound.rate]
    stream = container.add_stream(codec, sound.rate if sound.rate in rates else 48000, layout=sound.layout)
    frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(sound.samples, np.float32), "fltp", sound.layout)
    frame.sample_rate, frame.pts = sound.rate, 0
    return [*stream.encode(frame), *stream.encode()]
