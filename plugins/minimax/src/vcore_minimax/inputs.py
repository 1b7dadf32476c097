"""A request's key frames and references, at the sizes and the frame rate that the model takes."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vcore.media.inputs import Clip
from vcore.media.sound import Sound
from vcore_minimax import presets
from vcore_minimax.references import aspect, split
from vcore_minimax.spec import FPS, MiniMaxRequest, audio_length, latent_frames

_LANCZOS = Image.Resampling.LANCZOS


@dataclass(frozen=True)
class Input:
    """`frames` is [frames, height, width, 3], of which a picture has one. Only key frames have an `anchor`."""

    frames: NDArray[np.uint8] | None
    sound: Sound | None = None
    anchor: Literal["first", "last"] | None = None


def _cropped(image: Image.Image, width: int, height: int) -> Image.Image:
    image = ImageOps.cover(image, (width, height), _LANCZOS)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))


def _size(seen: Image.Image | Clip, side: int) -> tuple[int, int]:
    if isinstance(seen, Clip):
        return presets.scaled(aspect(seen), presets.SHORT_SIDE, side, presets.MOST_PIXELS)
    return presets.scaled(aspect(seen), presets.REFERENCE_SIDE, side)


def _shown(clip: Clip, most: int) -> NDArray[np.intp]:
    """Which frame is showing at each of the model's, where each begins at the nearest of those."""
    starts = np.floor(np.arange(len(clip.frames) + 1) * (FPS / clip.fps) + 0.5)
    return np.searchsorted(starts, np.arange(min(starts[-1], most)), "right") - 1


def _frames(seen: Image.Image | Clip, request: MiniMaxRequest, side: int) -> NDArray[np.uint8]:
    if isinstance(seen, Clip):
        pictures = [Image.fromarray(seen.frames[index]) for index in _shown(seen, request.num_frames)]
    else:
        pictures = [seen]
    height, width = _size(seen, side)
    return np.stack([np.asarray(picture.resize((width, height), _LANCZOS)) for picture in pictures])


def prepare(request: MiniMaxRequest, side: int) -> list[Input]:
    """The first key frame given is stretched to the video's shape, and a second is cropped to it."""
    inputs, size = list[Input](), (request.width, request.height)
    if request.image:
        inputs.append(Input(np.asarray(request.image.resize(size, _LANCZOS))[None], anchor="first"))
    if last := request.last_image:
        last = _cropped(last, *size) if request.image else last.resize(size, _LANCZOS)
        inputs.append(Input(np.asarray(last)[None], anchor="last"))
    for seen, sound in map(split, request.references or ()):
        inputs.append(Input(None if seen is None else _frames(seen, request, side), sound))
    return inputs


def token_counts(request: MiniMaxRequest, side: int) -> tuple[int, int]:
    """About how many tokens the inputs make as conditions, and in the text."""
    keys = sum(image is not None for image in (request.image, request.last_image))
    given = text = keys * request.height * request.width // side**2
    for seen, sound in map(split, request.references or ()):
        given += 2 * audio_length(request.num_frames) if sound else 0
        if seen is not None:
            area = math.prod(_size(seen, side)) // side**2
            frames = len(_shown(seen, request.num_frames)) if isinstance(seen, Clip) else 1
            given, text = given + area * max(latent_frames(frames), 1), text + area * math.ceil(frames / FPS)
    return given, text
