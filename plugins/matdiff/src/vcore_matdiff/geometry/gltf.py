"""A glTF or GLB file: its links, arrays and images.

trimesh's loader is not used, since it drops sparse accessors, ignores their normalisation, and passes over bad links.
"""

import base64
import io
import json
import os
import re
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vcore.errors import VcoreError, listing
from vcore.files import LFS_ADVICE, LFS_POINTER

SUFFIXES = (".glb", ".gltf")
MAX_BYTES, MAX_ELEMENTS, MAX_IMAGE_PIXELS = 1 << 30, 6_000_000, 8192**2
_NUMBERS = {5120: "i1", 5121: "u1", 5122: "<i2", 5123: "<u2", 5125: "<u4", 5126: "<f4"}
_WIDTHS = {"SCALAR": 1, "VEC2": 2, "VEC3": 3, "VEC4": 4, "MAT4": 16}
_UNDERSTOOD = re.compile(r"KHR_(mesh_quantization|texture_transform|lights_punctual|materials_.*)|EXT_texture_webp")
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError, struct.error)


def _chunks(data: bytes) -> Iterator[bytes]:
    """A GLB's JSON, and then its buffer."""
    length, at = struct.unpack_from("<I", data, 8)[0], 12
    if length > len(data):
        raise ValueError(f"it is cut short, with {len(data):,} of {length:,} bytes")
    while at < length:
        size = struct.unpack_from("<I", data, at)[0]
        yield data[at + 8 : (at := at + 8 + size)]


def _number(text: str) -> float:
    """glTF lets a whole number be written as 1.0."""
    return int(value) if (value := float(text)).is_integer() and abs(value) < 2**53 else value


class Document:
    """Images are read only when they are asked for, since making a new material needs none."""

    def __init__(self, path: Path) -> None:
        self.path, self._bytes_read = path.absolute(), 0
        self._buffers: dict[int, bytes] = {}
        data = self._read(self.path)
        with self.reading():
            if not data.startswith(b"glTF") and path.suffix.lower() != ".gltf":
                raise ValueError("it does not begin as a GLB does. Export the mesh as .glb or .gltf")
            text, *self._binary = _chunks(data) if data.startswith(b"glTF") else [data]
            self.tree: dict[str, Any] = json.loads(text, parse_float=_number)
            if not str(version := self.tree["asset"]["version"]).startswith("2"):
                raise ValueError(f"it is of version {version!r:.20}")
            if unknown := [name for name in self.tree.get("extensionsRequired", ()) if not _UNDERSTOOD.fullmatch(name)]:
                raise VcoreError(f"{path} needs {listing(unknown)!r:.200}. Export it without compression or extensions")

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Any value of the file may be of the wrong kind, or refer to something that is not there."""
        try:
            yield
        except _MALFORMED as error:
            reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
            raise VcoreError(f"{self.path} is not valid glTF 2: {reason:.200}") from None

    def item(self, kind: str, index: Any) -> Any:
        if type(index) is not int or not 0 <= index < len(self.tree.get(kind, ())):
            raise ValueError(f"it has no number {index!r:.20} among its {kind}")
        return self.tree[kind][index]

    def _read(self, file: Path) -> bytes:
        try:
            if file.exists() and not file.is_file():
                raise VcoreError(f"{file} is not a regular file")
            self._bytes_read += file.stat().st_size
            if self._bytes_read > MAX_BYTES:
                raise VcoreError(f"{self.path} and its links hold more than {MAX_BYTES >> 30} GiB, the limit")
            data = file.read_bytes()
        except OSError as error:
            raise VcoreError(f"cannot read {file}: {error.strerror}") from None
        if not data or data.startswith(LFS_POINTER):
            raise VcoreError(f"{file} {LFS_ADVICE if data else 'is empty'}")
        return data

    def _linked(self, uri: str) -> Path:
        from vcore.commands import beside  # It brings in the command line, which loading a model does not need.

        folder, name = self.path.parent, unquote(uri)
        absolute = re.match(r"[A-Za-z][\w+.-]*:|[/\\]", name)
        file = None if absolute else Path(os.path.realpath(beside(folder, f"./{name}")))
        if not file or not file.is_relative_to(folder.resolve()):
            raise VcoreError(f"{self.path} links to {uri!r:.80}, and links are followed only inside its own folder")
        return file

    def links(self) -> list[Path]:
        with self.reading():
            uris = [item["uri"] for kind in ("buffers", "images") for item in self.tree.get(kind, ()) if "uri" in item]
            return [self._linked(uri) for uri in uris if not uri.startswith("data:")]

    def _contents(self, uri: str) -> bytes:
        return base64.b64decode(uri.partition(",")[2]) if uri.startswith("data:") else self._read(self._linked(uri))

    def _view(self, index: int) -> memoryview:
        view = self.item("bufferViews", index)
        buffer, start = self.item("buffers", number := view["buffer"]), view.get("byteOffset", 0)
        if number not in self._buffers:
            self._buffers[number] = self._contents(buffer["uri"]) if "uri" in buffer else self._binary[0]
        if not 0 <= start <= start + view["byteLength"] <= len(self._buffers[number]):
            raise ValueError(f"its buffer {number} is cut short")
        return memoryview(self._buffers[number])[start : start + view["byteLength"]]

    def _rows(self, place: dict[str, Any], count: int, width: int, dtype: np.dtype[Any]) -> NDArray[Any]:
        stride = self.item("bufferViews", place["bufferView"]).get("byteStride") or width * dtype.itemsize
        data, start = self._view(place["bufferView"]), place.get("byteOffset", 0)
        return np.ndarray((count, width), dtype, data, start, (stride, dtype.itemsize))

    def array(self, index: int) -> NDArray[Any]:
        """An accessor's [count, width]."""
        own = self.item("accessors", index)
        count, width, dtype = own["count"], _WIDTHS[own["type"]], np.dtype(_NUMBERS[own["componentType"]])
        if count > MAX_ELEMENTS:
            raise VcoreError(f"{self.path} has an array of {count:,} elements, and the limit is {MAX_ELEMENTS:,}")
        values = self._rows(own, count, width, dtype) if "bufferView" in own else np.zeros((count, width), dtype)
        if sparse := own.get("sparse"):
            values, kind = values.copy(), np.dtype(_NUMBERS[sparse["indices"]["componentType"]])
            rows = self._rows(sparse["indices"], sparse["count"], 1, kind)[:, 0]
            values[rows] = self._rows(sparse["values"], sparse["count"], width, dtype)
        return np.maximum(values / np.iinfo(dtype).max, -1) if own.get("normalized") else values

    def image(self, index: int) -> Image.Image:
        own, before = self.item("images", index), self._bytes_read
        data = self._contents(own["uri"]) if "uri" in own else self._view(own["bufferView"])
        self._bytes_read = before  # It is not kept.
        try:
            image = Image.open(io.BytesIO(data), formats=["PNG", "JPEG", "WEBP"])
            if image.width * image.height > MAX_IMAGE_PIXELS:
                raise Image.DecompressionBombError
            # Pillow would clip grey of 16 bits.
            return (image.point(lambda x: x / 257) if image.mode == "I;16" else image).convert("RGB")
        except Image.DecompressionBombError:
            raise VcoreError(
                f"{self.path}: its image {index} has over {MAX_IMAGE_PIXELS:,} pixels, the limit"
            ) from None
        except (OSError, SyntaxError):
            raise VcoreError(f"{self.path}: its image {index} is not a whole PNG, JPEG or WebP") from None
