"""Fits a request and its source clips to each other."""

import logging
import math
import os
from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.media.clips import Shape, eight_bits, read_fitted, shape_of
from vcore.media.image import read_image
from vcore.media.inputs import Clip
from vcore.model import SizeRule
from vcore.request import Request
from vcore.video import Video

log = logging.getLogger("vcore")

# A file keeps its size up to this many times the model's usual pixels, as 720p has of 480p's.
_MOST_AREA = 2.5


def _opened(name: str, given: Any, fps: float) -> Path | Clip:
    """Frames that come without a rate have the request's."""
    match given:
        case str() | os.PathLike():
            return user_path(given)
        case Clip():
            return given
        case Video():
            return Clip(eight_bits(given.frames), given.settings["fps"], given.sound)
        case np.ndarray(ndim=4):
            return Clip(given, fps)
        case Image.Image() | np.ndarray():
            return _opened(name, [given], fps)
        case [Image.Image() | np.ndarray(), *_]:
            images = list(map(read_image, given))
            if len({image.size for image in images}) > 1:
                raise VcoreError(f"the frames of {name} differ in size")
            return Clip(np.array(images), fps)
    kinds = "a path, a Video, a Clip, a list of images or uint8 [frames, height, width, 3]"
    raise VcoreError(f"{name} is {kinds}, not {given!r:.40}")


def with_aspect(request: Request, aspect: float, given: Collection[str], rule: SizeRule) -> Request:
    """The sides that were not given follow a picture's shape."""
    area = request.width**2 / aspect if "width" in given else request.height * request.width
    area = request.height**2 * aspect if "height" in given else area
    size = zip(("height", "width"), rule.fit(round(area), aspect), strict=True)
    return request.model_copy(update={side: pixels for side, pixels in size if side not in given})


def _sized(request: Request, shape: Shape, is_file: bool, given: Collection[str], rule: SizeRule) -> Request:
    own = request.model_copy(update=dict(zip(("height", "width"), shape.size, strict=True)))
    too_large = is_file and math.prod(shape.size) > _MOST_AREA * request.height * request.width
    if too_large or "height" in given or "width" in given or any(side % rule.side for side in shape.size):
        return with_aspect(request, shape.aspect, given, rule)
    return own


def _mention_fitting(name: str, shape: Shape, request: Request) -> None:
    if shape.size != (size := (request.height, request.width)):
        how = "resized" if abs(size[1] / size[0] / shape.aspect - 1) < 0.005 else "cropped and resized"
        log.warning(f"{name} is {how} from {shape.size[0]} x {shape.size[1]} to {size[0]} x {size[1]}")
    if shape.fps and abs(shape.fps / request.fps - 1) > 0.01:
        how = "dropped" if shape.fps > request.fps else "repeated"
        log.warning(f"{name} has {shape.fps:.3g} frames a second, so some are {how} to make the fps of {request.fps:g}")


def _longest(name: str, count: int, request: Request, rule: SizeRule) -> int:
    valid = (n for n in range(count, 0, -1) if not any(rule.check(request.model_copy(update={"num_frames": n}))))
    if (length := next(valid, 0)) < min(count, 2):
        least = rule.first_frames + rule.frames * (rule.first_frames == 1)
        raise VcoreError(f"{name} has {count} frames at {request.fps:g} fps, and this model needs {least} or more")
    return length


def _cut(name: str, clip: Clip, is_still: bool, length: int) -> Clip:
    if is_still:
        return replace(clip, frames=np.broadcast_to(clip.frames, (length, *clip.frames.shape[1:])))
    if (count := len(clip.frames)) < length:
        raise VcoreError(f"{name} has {count} frames at {clip.fps:g} fps, which is fewer than the {length} to be made")
    if count > length:
        log.warning(f"only the first {length} frames of {name} are used, at {clip.fps:g} fps (see num_frames)")
    return replace(clip, frames=clip.frames[:length])


def with_clips(request: Request, clips: Mapping[str, Any], given: Collection[str], rule: SizeRule) -> Request:
    """The size follows the first clip, and the length follows `video`, where `given` does not name them."""
    for place, (field, value) in enumerate(clips.items()):
        source = _opened(field, value, request.fps)
        shape, is_file = shape_of(source), isinstance(source, Path)
        request = request if place else _sized(request, shape, is_file, given, rule)
        leads = field == "video" and "num_frames" not in given and "seconds" not in given
        if any(problem.field != "num_frames" or not leads for problem in rule.check(request)):
            return request  # It is refused for its size, which says more than whatever would fail here.
        _mention_fitting(name := f"{field} ({source.name})" if isinstance(source, Path) else field, shape, request)
        whole = field == "extend" or (leads and not is_file)
        clip = read_fitted(
            source, (request.height, request.width), request.fps, None if whole else request.num_frames + 1
        )
        if leads:
            count = len(clip.frames) if whole else min(len(clip.frames), request.num_frames)
            request = request.model_copy(update={"num_frames": _longest(name, count, request, rule)})
        clip = clip if field == "extend" else _cut(name, clip, shape.fps is None, request.num_frames)
        request = request.model_copy(update={field: clip})
    return request
