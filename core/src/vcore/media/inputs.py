"""Reads a request's inputs by their kind, from a file or from what Python holds."""

import hashlib
import os
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.media.image import read_image
from vcore.media.read import timed_frames
from vcore.media.sound import Sound, read_sound
from vcore.tensorfile import read_header
from vcore.weights import read_tensor

__all__ = ["Clip"]

MAX_CLIP_PIXELS = 2**30


@dataclass(frozen=True)
class Clip:
    """`frames` is uint8 [frames, height, width, 3]."""

    frames: NDArray[np.uint8] = field(repr=False)
    fps: float
    sound: Sound | None = None

    def __post_init__(self) -> None:
        frames = self.frames
        if not isinstance(frames, np.ndarray) or frames.dtype != np.uint8 or frames.shape[3:] != (3,):
            raise VcoreError("a Clip's frames are a NumPy array of uint8 [frames, height, width, 3]")
        if not frames.size or not self.fps > 0:
            raise VcoreError("a Clip has one frame or more, and an fps above 0")


def _read_clip(source: Any) -> Clip:
    if isinstance(source, Clip):
        return source
    if not isinstance(source, str | os.PathLike):
        raise VcoreError(f"a video is a path or a vcore.media.inputs.Clip, not {type(source).__name__}")
    frames: list[NDArray[np.uint8]] = []
    with closing(timed_frames(user_path(source))) as timed:
        for frame in timed:
            frames.append(np.asarray(frame.image()))
            if frames[-1].shape != frames[0].shape:
                raise VcoreError(f"{source} changes its size at frame {len(frames)}")
            if len(frames) * frames[0].size > 3 * MAX_CLIP_PIXELS:
                raise VcoreError(f"{source} has more than {MAX_CLIP_PIXELS:,} pixels in all its frames, the limit")
    if not frames:
        raise VcoreError(f"{source} holds no frames")
    return Clip(np.stack(frames), round(len(frames) / (frame.time + frame.duration), 3))


def _read_array(source: Any) -> torch.Tensor:
    path = user_path(source) if isinstance(source, str | os.PathLike) else None
    if path and path.suffix.lower() == ".safetensors":
        if len(tensors := read_header(path)) != 1:
            raise VcoreError(f"{path} must hold one tensor, not {len(tensors)}")
        return read_tensor(*tensors.values())
    try:
        array = np.load(path, mmap_mode="r") if path else source
        return torch.as_tensor(array.copy() if isinstance(array, np.ndarray) else array)
    except OSError as error:
        raise VcoreError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, TypeError, RuntimeError, EOFError, KeyError):
        found = path or f"{source!r:.40}"
        raise VcoreError(f"an array is a tensor, or a .npy or .safetensors file of numbers, not {found}") from None


READERS: dict[str, Callable[[Any], Any]] = {
    "image": read_image,
    "video": _read_clip,
    "audio": read_sound,
    "array": _read_array,
}


def content_digest(value: Image.Image | Clip | Sound | torch.Tensor) -> str:
    """For an input that came from no file."""
    match value:
        case Clip(frames, rate, Sound() as sound):
            return hashlib.sha256((content_digest(Clip(frames, rate)) + content_digest(sound)).encode()).hexdigest()
        case Clip(frames, rate) | Sound(frames, rate):
            array = frames
        case torch.Tensor():
            array, rate = value.detach().cpu().double().numpy(), 0
        case _ if hasattr(value, "digest"):
            return value.digest()
        case _:
            array, rate = np.asarray(value), 0
    return hashlib.sha256(repr((array.shape, rate)).encode() + array.tobytes()).hexdigest()
