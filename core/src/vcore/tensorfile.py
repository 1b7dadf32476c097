"""Reads the table of contents of safetensors files. The format holds no code."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vcore.errors import VcoreError, listing
from vcore.files import LFS_ADVICE, LFS_POINTER

__all__ = ["FLOATS", "NUMBERS", "Packing", "StoredTensor", "read_header", "read_headers", "read_metadata"]

MAX_HEADER_BYTES = 100 << 20
# The formats that hold weights as they are: PyTorch's name for each, and its size.
FLOATS = {"F64": ("float64", 8), "F32": ("float32", 4), "F16": ("float16", 2), "BF16": ("bfloat16", 2)}
EIGHT_BITS = {"F8_E4M3": ("float8_e4m3fn", 1), "F8_E5M2": ("float8_e5m2", 1)}
INTEGERS = {"I64": ("int64", 8), "I32": ("int32", 4), "I16": ("int16", 2), "I8": ("int8", 1), "U8": ("uint8", 1)}
NUMBERS = {**FLOATS, **EIGHT_BITS, **INTEGERS, "BOOL": ("bool", 1)}


class Packing(ABC):
    """How a plugin's weight format holds one tensor."""

    @abstractmethod
    def unpack(self, first: int, out: Any) -> None:
        """Fill the tensor `out`, [rows, all other dimensions], with the values from the row `first` on."""

    def keep(self, part: Any, stored: Any, changes: Any, runtime: Any) -> Any:
        """A `Transform` that loads a part without widening it, given its tensors and its LoRAs' `Change`s, or None."""
        return None


@dataclass(frozen=True)
class StoredTensor:
    """With a `packing`, `shape` is that of the values, and only the packing can read them."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    offset: int
    packing: Packing | None = None


def _header(path: Path) -> tuple[bytes, int]:
    """The header, and the size of the file."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(len(LFS_POINTER))
            if start == LFS_POINTER:
                raise VcoreError(f"{path} {LFS_ADVICE}")
            length = int.from_bytes(start[:8], "little")
            if size > 8 and (length > MAX_HEADER_BYTES or start[8:9] != b"{"):
                pickled = start.startswith((b"PK", b"\x80"))
                advice = ". It is pickled, and only a part's .pt or .pth file may be; convert it" if pickled else ""
                advice = ". GGUF needs a plugin, such as vcore-quant" if start.startswith(b"GGUF") else advice
                raise VcoreError(f"{path} is not a safetensors file{advice}")
            if size < 8 + max(length, 1):
                raise VcoreError(f"{path} is truncated: it has only {size:,} bytes. Download it again")
            file.seek(8)
            return file.read(length), size
    except OSError as error:
        raise VcoreError(f"cannot read {path}: {error.strerror}") from None


def read_metadata(path: Path) -> dict[str, str]:
    """The texts that a file holds beside its tensors."""
    read_header(path)
    metadata = json.loads(_header(path)[0]).get("__metadata__")
    return {key: text for key, text in metadata.items() if isinstance(text, str)} if isinstance(metadata, dict) else {}


def read_header(path: Path) -> dict[str, StoredTensor]:
    """Where each tensor lies in a file, after checking that all of them are there."""
    header, size = _header(path)
    tensors, needed, length = {}, 0, len(header)
    try:
        for name, entry in json.loads(header).items():
            if name == "__metadata__":
                continue
            (begin, end), shape, dtype = entry["data_offsets"], tuple(entry["shape"]), entry["dtype"]
            whole = all(isinstance(number, int) and number >= 0 for number in (begin, end, *shape))
            if not whole or (dtype in NUMBERS and end - begin != math.prod(shape) * NUMBERS[dtype][1]):
                raise ValueError(f"the size of {name} does not fit its shape")
            tensors[name] = StoredTensor(path, dtype, shape, 8 + length + begin)
            needed = max(needed, 8 + length + end)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise VcoreError(f"{path} has a damaged header: {error}") from None
    if size < needed:
        raise VcoreError(f"{path} is truncated: it has {size:,} of {needed:,} bytes. Download it again")
    return tensors


def read_headers(paths: Sequence[Path]) -> dict[str, StoredTensor]:
    """The same for the shards of one model."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        header = read_header(path)
        if twice := tensors.keys() & header.keys():
            raise VcoreError(f"{path} repeats tensors of another shard: {listing(sorted(twice))}")
        tensors |= header
    return tensors
