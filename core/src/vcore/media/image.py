"""Reads an image as a viewer shows it."""

import io
import os
import warnings

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from vcore.errors import VcoreError
from vcore.files import user_path

__all__ = ["read_image"]

MAX_PIXELS = 2**26
# Pillow would hand PostScript to Ghostscript, so formats are named rather than guessed among all that it knows.
_FORMATS = ("PNG", "JPEG", "WEBP", "AVIF", "BMP", "GIF", "TIFF", "PPM")


def _to_srgb(image: Image.Image, profile: bytes | None) -> Image.Image:
    if profile:
        from PIL import ImageCms

        try:
            source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
            return ImageCms.profileToProfile(image, source, ImageCms.createProfile("sRGB"), outputMode="RGB") or image
        except (ImageCms.PyCMSError, OSError):
            pass  # Viewers, too, ignore a profile that is damaged or made for another colour model.
    return image.convert("RGB")


def _as_shown(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise VcoreError(f"the image is {image.height} x {image.width}; the limit is {MAX_PIXELS:,} pixels")
    image = ImageOps.exif_transpose(image)
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I") or image.mode == "F":
        # Pillow's own conversion clips deep greyscale at 255 instead of scaling it.
        scale = 255 if image.mode == "F" else 1 / 257
        image = Image.fromarray((np.asarray(image) * scale).round().clip(0, 255).astype(np.uint8))
    if not image.has_transparency_data:
        return _to_srgb(image if image.mode in ("L", "CMYK") else image.convert("RGB"), profile)
    image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    return Image.composite(_to_srgb(image.convert("RGB"), profile), white, image.getchannel("A"))


def read_image(source: object) -> Image.Image:
    """A path, a Pillow image or a uint8 array as upright sRGB, with any transparency laid over white."""
    if isinstance(source, np.ndarray):
        if source.dtype != np.uint8 or source.ndim not in (2, 3) or source.shape[2:] not in ((), (3,), (4,)):
            raise VcoreError(f"an image array is uint8 [height, width, 3], not {source.dtype} {list(source.shape)}")
        source = Image.fromarray(source)
    if isinstance(source, Image.Image):
        return _as_shown(source)
    if not isinstance(source, str | os.PathLike):
        raise VcoreError(f"an image is a path, a Pillow image or a uint8 array, not {type(source).__name__}")
    Image.init()
    try:
        with (
            warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning),
            Image.open(user_path(source), formats=[name for name in _FORMATS if name in Image.OPEN]) as image,
        ):
            return _as_shown(image)
    except UnidentifiedImageError:
        raise VcoreError(f"{source} is not an image in one of these formats: {', '.join(_FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise VcoreError(f"cannot read the image {source}: {getattr(error, 'strerror', None) or error}") from None
