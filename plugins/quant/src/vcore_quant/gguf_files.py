"""Reads GGUF files. The `gguf` package parses their headers."""

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from vcore.errors import VcoreError
from vcore.tensorfile import NUMBERS, Packing, StoredTensor
from vcore_quant.ggml import DECODERS, Blocks
from vcore_quant.packed import Packed
from vcore_quant.stored import PackedRows, RowReader, read_rows


@dataclass(frozen=True)
class _BlockRows(PackedRows):
    """`data` is the bytes [blocks, bytes of a block], and `per_row` of them make `columns` values."""

    kind: str
    data: StoredTensor
    per_row: int
    columns: int

    @property
    def row_bytes(self) -> int:
        return self.per_row * self.data.shape[1]

    def read(self, first: int, count: int, reader: RowReader = read_rows) -> Packed:
        return Blocks(self.kind, reader(self.data, first * self.per_row, count * self.per_row), count, self.columns)


@dataclass(frozen=True)
class _Reshaped(Packing):
    """A tensor whose blocks cross its rows, so that it is read as one long row."""

    whole: _BlockRows

    def unpack(self, first: int, out: Tensor) -> None:
        values = self.whole.read(0, 1).to(out.device).values()
        out.copy_(values.view(-1, out.shape[1])[first : first + len(out)])


def _stored(path: Path, tensor: Any, shape: tuple[int, ...]) -> StoredTensor:
    from gguf import GGML_QUANT_SIZES

    kind, offset, (values, size) = (
        tensor.tensor_type.name,
        int(tensor.data_offset),
        GGML_QUANT_SIZES[tensor.tensor_type],
    )
    if min(shape, default=1) < 1 or math.prod(shape) != tensor.n_elements:
        raise ValueError(f"{tensor.name} has {tensor.n_elements} values, and the shape {list(shape)}")
    if kind not in DECODERS:
        return StoredTensor(path, kind if kind in NUMBERS else f"{kind} of GGUF", shape, offset)
    data, columns = StoredTensor(path, "U8", (math.prod(shape) // values, size), offset), math.prod(shape[1:])
    if columns % values:
        packing: Packing = _Reshaped(_BlockRows(kind, data, data.shape[0], math.prod(shape)))
    else:
        packing = _BlockRows(kind, data, columns // values, columns)
    return StoredTensor(path, "U8", shape, offset, packing=packing)


@functools.lru_cache(maxsize=8)
def _tensors(path: Path, stamp: tuple[int, ...]) -> dict[str, StoredTensor]:
    """Cached, since parsing takes seconds where the header holds a tokenizer, and loading asks several times."""
    from gguf import GGUFReader

    class Reader(GGUFReader):
        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Any:
            # The package reads nothing past the end, and would do so for each item of a damaged array's length.
            if len(found := super()._get(offset, dtype, count, override_order)) != count:
                raise ValueError("it ends too soon")
            return found

    try:
        reader, tensors = Reader(path), {}
        if reader.byte_order != "I":
            raise VcoreError(f"{path} is a big-endian GGUF file, which is not read")
        for tensor in reader.tensors:
            # ComfyUI's converter reshapes tensors to fit whole blocks, and notes what they were.
            original = reader.get_field(f"comfy.gguf.orig_shape.{tensor.name}")
            shape = original.contents() if original else reversed(tensor.shape)
            tensors[tensor.name] = _stored(path, tensor, tuple(map(int, shape)))
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError, OSError) as error:
        raise VcoreError(f"{path} is a damaged, truncated or newer GGUF file: {error}") from None
    return tensors


def read(files: Sequence[Path]) -> dict[str, StoredTensor] | None:
    try:
        with files[0].open("rb") as file:
            magic, status = file.read(4), os.fstat(file.fileno())
    except OSError:  # The core says why.
        return None
    if magic != b"GGUF" or len(files) > 1:
        return None
    return dict(_tensors(files[0], (status.st_size, status.st_mtime_ns, status.st_ino)))
