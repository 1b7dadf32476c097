"""Summarises every weight of an encoder, so that a change shows and a copy in another precision is still known."""

import functools
import hashlib
import math
import zipfile
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from vcore.digests import file_digests
from vcore.errors import VcoreError
from vcore.files import atomic_write, cache_folder
from vcore.tensorfile import NUMBERS, StoredTensor
from vcore.weights import read_tensor

_PRECISIONS = (torch.float32, torch.bfloat16, torch.float16)
_VALUES_AT_ONCE, _PROJECTIONS = 1 << 20, 3
# Rounding to bfloat16 moves a projection by about 2**-9 of the tensor's norm.
_TOLERANCE = 2**-6
# What float16 loses of a tiny value.
_LEAST_STEP = 2**-24


class Summary(NamedTuple):
    """`checksums` is [tensors, 3]: the CRC-32 of the values as they are, rounded to bfloat16 and rounded to float16.

    `sketches` is [tensors, 4]: how far rounding may move a random projection of the values, and three of those.
    """

    checksums: NDArray[np.uint32]
    sketches: NDArray[np.float32]


@functools.cache
def _signs() -> torch.Tensor:
    """[projections, values]. Taken from a hash, since a library's generator may change between versions."""
    bits = np.unpackbits(np.frombuffer(hashlib.shake_128(b"vcore").digest(_PROJECTIONS * _VALUES_AT_ONCE // 8), "u1"))
    return torch.from_numpy(bits).view(_PROJECTIONS, -1).float() * 2 - 1


def read_values(tensor: StoredTensor, start: int, count: int) -> torch.Tensor:
    """A run of a tensor's values in float32, dequantised if it is packed."""
    if tensor.packing is None:
        offset = tensor.offset + start * NUMBERS[tensor.dtype][1]
        return read_tensor(replace(tensor, shape=(count,), offset=offset)).float()
    columns = math.prod(tensor.shape[1:])
    first, skipped = divmod(start, columns)
    rows = torch.empty(-(-(skipped + count) // columns), columns)
    tensor.packing.unpack(first, rows)
    return rows.flatten()[skipped : skipped + count]


def _summarise_tensor(tensor: StoredTensor, file_digest: str) -> tuple[list[int], list[float]]:
    if tensor.offset < 0:  # A pickle's tensors cannot be read in place, so its whole file stands for each.
        return [zlib.crc32(file_digest.encode())] * len(_PRECISIONS), [0.0] * (1 + _PROJECTIONS)
    checksums, squares, projections = [0] * len(_PRECISIONS), 0.0, torch.zeros(_PROJECTIONS)
    count, signs = math.prod(tensor.shape), _signs()
    for number, start in enumerate(range(0, count, _VALUES_AT_ONCE)):
        values = read_values(tensor, start, min(count - start, _VALUES_AT_ONCE))
        for place, dtype in enumerate(_PRECISIONS):
            checksums[place] = zlib.crc32(values.to(dtype).float().numpy().data, checksums[place])
        squares += float(values @ values)
        projections += signs[:, : len(values)] @ values * signs[:, number]
    return checksums, [_TOLERANCE * math.sqrt(squares) + 4 * _LEAST_STEP * math.sqrt(count), *projections.tolist()]


def summarise(tensors: Sequence[StoredTensor]) -> Summary:
    """The result is remembered under the digests of the files, so that their weights are read only once."""
    paths = sorted({tensor.path for tensor in tensors})
    digests = dict(zip(paths, file_digests(paths), strict=True))
    places = [(digests[tensor.path], tensor.offset, tensor.shape) for tensor in tensors]
    note = cache_folder() / "encoders" / f"{hashlib.sha256(repr(places).encode()).hexdigest()}.npz"
    with suppress(OSError, ValueError, EOFError, KeyError, zipfile.BadZipFile), np.load(note) as kept:
        return Summary(kept["checksums"], kept["sketches"])
    with ThreadPoolExecutor(8) as pool:
        rows = pool.map(_summarise_tensor, tensors, [digests[tensor.path] for tensor in tensors])
        checksums, sketches = zip(*rows, strict=True)
    summary = Summary(np.array(checksums, "<u4"), np.array(sketches, "<f4"))
    with suppress(VcoreError), atomic_write(note, overwrite=True) as partial, partial.open("wb") as file:
        np.savez(file, checksums=summary.checksums, sketches=summary.sketches)
    return summary


def same_weights(first: Summary, second: Summary) -> bool:
    """Whether each tensor of one is the other's, perhaps rounded.

    Where one is in bfloat16 and the other in float16, both may be rounded from a third, and only sketches can tell.
    """
    a, b = first.checksums, second.checksums
    rounded = (a[:, :1] == b).any(1) | (b[:, :1] == a).any(1)
    (a_bfloat16, a_float16), (b_bfloat16, b_float16) = ((side[:, :1] == side[:, 1:]).T for side in (a, b))
    siblings = (a_bfloat16 | a_float16) & (b_bfloat16 | b_float16) & (a_bfloat16 != b_bfloat16)
    near = (abs(first.sketches[:, 1:] - second.sketches[:, 1:]) <= first.sketches[:, :1]).all(1)
    return bool((rounded | (siblings & near)).all())
