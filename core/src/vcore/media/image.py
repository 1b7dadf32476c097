"""Reads an image as a viewer shows it."""

import io
import os
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.media._colour import needs_mapping, to_sdr

__all__ = ["is_still", "read_image"]

MAX_PIXELS = 2**26
# Pillow would hand PostScript to Ghostscript, so formats are named rather than guessed among all that it knows.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")
# A JPEG, TIFF or HEIC file may hold several pictures too, but those are previews, pages or depth maps.
_ANIMATED_FORMATS = ("PNG", "WEBP", "AVIF", "GIF")
_HEIC_BRANDS = (b"heic", b"heix", b"heim", b"heis")
# Pillow's decoders report damage in all these ways.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, IndexError, RuntimeError, struct.error)


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        from PIL import ImageCms

        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
        except (ImageCms.PyCMSError, OSError):
            pass  # Viewers, too, ignore a profile that is damaged or made for another colour model.
    return image.convert("RGB")


def as_shown(image: Image.Image) -> Image.Image:
    """Upright sRGB, in the mode RGBA if it has transparency and RGB otherwise."""
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise VcoreError(f"the image is {image.height} x {image.width}; the limit is {MAX_PIXELS:,} pixels")
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips deep greyscale at 255 instead of scaling it.
        scale = 255 if image.mode == "F" else 1 / 257
        image = Image.fromarray((np.asarray(image) * scale).round().clip(0, 255).astype(np.uint8))
    tags = image.info.get("nclx_profile") or {}
    transfer, primaries = tags.get("transfer_characteristics", 0), tags.get("color_primaries", 0)
    if not profile and needs_mapping(transfer, primaries) and image.mode in ("RGB", "RGBA"):
        return Image.fromarray(to_sdr(np.asarray(image) * np.uint16(257), transfer, primaries))
    if not image.has_transparency_data:
        return _to_srgb(image if image.mode in ("L", "CMYK") else image.convert("RGB"), profile)
    image = image.convert("RGBA")
    shown = _to_srgb(image.convert("RGB"), profile)
    shown.putalpha(image.getchannel("A"))
    return shown


def over_white(image: Image.Image) -> Image.Image:
    """From RGB or RGBA to RGB."""
    if image.mode == "RGB":
        return image
    return Image.composite(image.convert("RGB"), Image.new("RGB", image.size, "white"), image.getchannel("A"))


def _open(file: BinaryIO) -> Image.Image:
    head = file.read(64)
    file.seek(0)
    if head[4:8] == b"ftyp" and any(brand in head[8 : int.from_bytes(head[:4])] for brand in _HEIC_BRANDS):
        from pillow_heif import HeifImageFile

        return HeifImageFile(file)  # type: ignore[no-untyped-call]
    Image.init()
    with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
        return Image.open(file, formats=[name for name in _FORMATS if name in Image.OPEN])


class NotAnImage(VcoreError):
    """The file is in none of the formats of images, though it may be a video."""


@contextmanager
def open_image(source: Path | bytes) -> Iterator[Image.Image]:
    """By its contents, whatever its name. Pillow's errors while it is open become ours."""
    path = source if isinstance(source, Path) else "the file given as bytes"
    try:
        with source.open("rb") if isinstance(source, Path) else io.BytesIO(source) as file, _open(file) as image:
            yield image
    except UnidentifiedImageError:
        raise NotAnImage(f"{path} is not an image in one of these formats: {', '.join(_FORMATS)}, HEIC") from None
    except (*_DAMAGE, Image.DecompressionBombError) as error:
        raise VcoreError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}".strip()) from None


def animation_frames(image: Image.Image) -> range:
    """The numbers of the frames that a viewer plays. Empty for a still."""
    count = getattr(image, "n_frames", 1) if image.format in _ANIMATED_FORMATS else 1
    # An APNG may begin with a picture for viewers that cannot play it.
    return range(1 if image.info.get("default_image") else 0, count) if count > 1 else range(0)


def is_image(path: Path) -> bool:
    """Still or animated."""
    if path.suffix.lower() in (".mjpeg", ".mjpg"):  # These videos are JPEG files end to end.
        return False
    try:
        with open_image(path):
            return True
    except NotAnImage:
        return False


def is_still(path: Path) -> bool:
    """Whether a file is an image that does not move."""
    if not is_image(path):
        return False
    with open_image(path) as image:
        return not animation_frames(image)


def read_image(source: object) -> Image.Image:
    """A file, its bytes, a Pillow image or a uint8 array as upright sRGB, with any transparency laid over white."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim not in (2, 3) or source.shape[2:] not in ((), (3,), (4,)):
            raise VcoreError(f"an image array is uint8 [height, width, 3], not {source.dtype} {list(source.shape)}")
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        return over_white(as_shown(source))
    if isinstance(source, io.IOBase) and not isinstance(source, io.TextIOBase) and not source.closed:
        source = source.read()
    if not isinstance(source, str | os.PathLike | bytes | bytearray):
        kinds = "a path, a Pillow image or a uint8 array, or a file's bytes"
        raise VcoreError(f"an image is {kinds}, not {type(source).__name__}")
    with open_image(bytes(source) if isinstance(source, bytes | bytearray) else user_path(source)) as image:
        return over_white(as_shown(image))
