"""Reads the request's `references`, which are pictures, clips and sounds in one list."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import pydantic
from PIL import Image

from vcore.errors import Problem
from vcore.files import user_path
from vcore.media.image import is_still, read_image
from vcore.media.inputs import Clip
from vcore.media.read import open_video
from vcore.media.sound import Sound
from vcore.options import Options
from vcore.request import Media

Reference = Image.Image | Clip | Sound | tuple[Clip, Sound]

# The limits of diffusers' pipeline.
_MOST, _MOST_IN_ALL, WIDEST = {"pictures": 9, "clips": 3, "sounds": 3}, 12, 4
# A clip must fill the VAE's first window of 22 frames at 24 a second.
_LEAST_SECONDS = 21.5 / 24
_SOUND_SUFFIXES = (".aac", ".aif", ".aiff", ".flac", ".m4a", ".mka", ".mp3", ".oga", ".ogg", ".opus", ".wav")
_SILENT_SUFFIXES = (".apng", ".avif", ".gif", ".png", ".webp")


class _Recording(Options):
    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)

    clip: Annotated[Clip | None, Media("video")] = None
    sound: Annotated[Sound | None, Media("audio")] = None


def _read(source: Any) -> Any:
    if isinstance(source, Clip | Sound):
        return source
    if isinstance(source, tuple) and [type(item) for item in source] == [Clip, Sound]:
        return source
    if not isinstance(source, str | os.PathLike):
        return read_image(source)
    if (path := user_path(source)).suffix.lower() in _SOUND_SUFFIXES:
        return _Recording.parse({"sound": path}, "references").sound
    if is_still(path):
        return read_image(path)
    clip = _Recording.parse({"clip": path}, "references").clip
    if path.suffix.lower() in _SILENT_SUFFIXES:
        return clip
    with open_video(path) as stream:
        has_sound = bool(stream.container.streams.audio)
    return (clip, _Recording.parse({"sound": path}, "references").sound) if has_sound else clip


def _read_all(value: Any) -> Any:
    return None if value is None else tuple(map(_read, value if isinstance(value, list | tuple) else [value]))


_FILE = {"type": "string", "format": "binary", "description": "A file: image, video or audio"}
References = Annotated[
    tuple[Any, ...] | None,
    pydantic.BeforeValidator(_read_all),
    pydantic.WithJsonSchema({"type": "array", "items": _FILE}),
    pydantic.Field(exclude=True, json_schema_extra={"media": "any"}),
]


def split(reference: Reference) -> tuple[Image.Image | Clip | None, Sound | None]:
    """What is seen, and what is heard."""
    if isinstance(reference, tuple):
        return reference
    return (None, reference) if isinstance(reference, Sound) else (reference, None)


def aspect(seen: Image.Image | Clip) -> float:
    return seen.frames.shape[2] / seen.frames.shape[1] if isinstance(seen, Clip) else seen.width / seen.height


def problems(references: Sequence[Reference]) -> Iterator[Problem]:
    visible = [split(reference)[0] for reference in references]
    counts = Counter("sounds" if x is None else "clips" if isinstance(x, Clip) else "pictures" for x in visible)
    for kind, most in _MOST.items():
        if counts[kind] > most:
            yield Problem("references", f"at most {most} {kind}", str(counts[kind]))
    if len(references) > _MOST_IN_ALL:
        yield Problem("references", f"at most {_MOST_IN_ALL} in all", str(len(references)))
    if set(counts) == {"sounds"}:
        yield Problem("references", "a picture or a clip beside the sound", "sound alone")
    for seen in visible:
        if seen is not None and not 1 / WIDEST <= aspect(seen) <= WIDEST:
            yield Problem("references", f"shapes from 1:{WIDEST} to {WIDEST}:1", f"{aspect(seen):.3g}:1")
        if isinstance(seen, Clip) and (seconds := len(seen.frames) / seen.fps) < _LEAST_SECONDS:
            yield Problem("references", f"clips of {_LEAST_SECONDS:.1f} seconds or more", f"one of {seconds:.2f}")
