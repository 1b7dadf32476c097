"""The stages that put a source clip's frames and sound into the new video."""

from collections.abc import Iterator

import numpy as np

from vcore.errors import VcoreError
from vcore.media.sound import Sound
from vcore.request import Request
from vcore.stage import FRAMES, SOUND, Format, Frames, Run, Stage, State

_FRAMES_A_CHUNK = 16


class Join(Stage):
    """The frames of `extend` as they were read, and then the new ones but the first, which repeats the clip's last."""

    name, needs, provides = "join", (FRAMES,), (FRAMES,)
    takes_uint16 = True

    def __init__(self, before: Frames | None = None) -> None:
        """`before` is the clip's frames in more than its eight bits."""
        super().__init__()
        self._before = before

    def output(self, format: Format, request: Request) -> Format:
        before, shots = len(request.extend.frames) if request.extend else 1, 1 + len(request.then or ())
        return Format(before + shots * (format.num_frames - 1), format.height, format.width, format.fps)

    def run(self, state: State, run: Run) -> None:
        if clip := run.request.extend:
            state[FRAMES] = self._frames(clip.frames if self._before is None else self._before, state[FRAMES])

    def _frames(self, before: Frames, chunks: Iterator[Frames]) -> Iterator[Frames]:
        first = next(chunks)
        if first.shape[1:] != before.shape[1:]:
            raise VcoreError("a stage changed the size of the new frames before they could be joined to the clip")
        scale = np.iinfo(first.dtype).max // np.iinfo(before.dtype).max
        for start in range(0, len(before), _FRAMES_A_CHUNK):
            yield before[start : start + _FRAMES_A_CHUNK].astype(first.dtype) * scale
        yield from [first[1:]] if len(first) > 1 else []
        yield from chunks


class KeepSound(Stage):
    """The source's sound under its own frames, and under any further ones the model's, or silence."""

    name, provides = "keep sound", (SOUND,)

    def __init__(self, model_has_sound: bool, new_frames: int) -> None:
        super().__init__()
        self.needs, self._new_frames = (SOUND,) if model_has_sound else (), new_frames

    def run(self, state: State, run: Run) -> None:
        request, new = run.request, state[SOUND] if self.needs else None
        if not (clip := request.extend or request.video):
            return
        present = [sound for sound in (clip.sound, new) if sound]
        rate, channels = present[0].rate, max(len(sound.samples) for sound in present)

        def between(sound: Sound | None, first: int, last: int) -> np.ndarray:
            count = round((last - first) * rate / request.fps)
            samples = sound.at_rate(rate).samples[:, round(first * rate / request.fps) :] if sound else np.zeros((1, 0))
            filled = np.pad(samples[:, :count], ((0, 0), (0, max(count - samples.shape[1], 0))))
            return np.broadcast_to(filled, (channels, count))

        # A model that gives fewer frames than it was asked for has left out the first.
        pieces = [between(clip.sound, 0 if request.extend else len(clip.frames) - self._new_frames, len(clip.frames))]
        pieces += [between(new, 1, self._new_frames)] if request.extend else []
        state[SOUND] = Sound(np.concatenate(pieces, 1, dtype=np.float32), rate)
