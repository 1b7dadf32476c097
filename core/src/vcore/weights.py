"""Reads and writes safetensors files, and streams them into a module that was built on the meta device."""

import json
import math
import os
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from vcore.errors import VcoreError, listing
from vcore.files import atomic_write
from vcore.namemap import NameMap, Piece
from vcore.parallel.cuts import Cut, cut_of, with_cut
from vcore.tensorfile import FLOATS, NUMBERS, StoredTensor

__all__ = ["check_tensors", "load_weights", "read_tensor", "tensors_of", "write_tensors"]

# Each reader holds one buffer, and that is all the host memory that loading onto a GPU takes.
_BUFFER_BYTES = 32 << 20
_READERS = 8


def _read_into(data: Tensor, source: StoredTensor, offset: int) -> Tensor:
    """Fill the bytes `data`, and return them as the stored numbers."""
    try:
        with source.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.numpy().data) != len(data):
                raise VcoreError(f"{source.path} shrank while it was being read")
    except OSError as error:
        raise VcoreError(f"cannot read {source.path}: {error.strerror}") from None
    return data.view(getattr(torch, NUMBERS[source.dtype][0]))


def read_tensor(source: StoredTensor) -> Tensor:
    """One tensor on the CPU, as it is stored."""
    if source.dtype not in NUMBERS:
        raise VcoreError(f"{source.path} holds a tensor of the type {source.dtype}, which cannot be read")
    data = torch.empty(math.prod(source.shape) * NUMBERS[source.dtype][1], dtype=torch.uint8)
    return _read_into(data, source, source.offset).view(source.shape) if len(data) else torch.empty(source.shape)


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: Mapping[str, str] | None = None, overwrite: bool = False
) -> None:
    """Write a safetensors file, whole or not at all, with one tensor at a time in host memory."""
    codes = {getattr(torch, name): code for code, (name, _) in NUMBERS.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    # The widest types come first, so that every tensor is aligned.
    names, end = sorted(tensors, key=lambda name: -tensors[name].itemsize), 0
    for name in names:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {"dtype": codes[tensor.dtype], "shape": tensor.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with atomic_write(path, overwrite) as partial, partial.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            file.write(tensors[name].detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)


def _loadable(tensor: StoredTensor, ours: Tensor) -> bool:
    if not ours.is_floating_point():
        return tensor.dtype in NUMBERS
    return tensor.dtype in FLOATS or tensor.packing is not None


def tensors_of(module: nn.Module, prefix: str = "") -> dict[str, Tensor]:
    """Its parameters and buffers."""
    return {**dict(module.named_parameters(prefix)), **dict(module.named_buffers(prefix))}


def check_tensors(
    module: nn.Module, names: NameMap, stored: Mapping[str, StoredTensor], where: str, absent: Collection[str] = ()
) -> list[Piece]:
    """Refuse missing, surplus and misshapen tensors, all in one error. The parameters in `absent` are not sought."""
    ours, buffers = tensors_of(module), dict(module.named_buffers())
    # A module may make its buffers itself, so they load only where the files have them.
    unstored = {x.ours for x in names.pieces(buffers) if x.stored not in stored or names.is_unused(x.stored)}
    pieces = [piece for piece in names.pieces(ours) if piece.ours not in absent and piece.ours not in unstored]
    wanted = {piece.stored: piece.stored_shape for piece in pieces}
    owners = {piece.stored: piece.ours for piece in pieces}
    present = [name for name in wanted if name in stored]
    faults = {
        "missing tensors": [name for name in wanted if name not in stored],
        "surplus tensors": [
            f"{name} (in {tensor.path.name})"
            for name, tensor in stored.items()
            if name not in wanted and not names.is_unused(name)
        ],
        "tensors of the wrong shape": [
            f"{name} is {list(stored[name].shape)}, not {list(wanted[name])}"
            for name in present
            if stored[name].shape != wanted[name]
        ],
        "quantised tensors, which no installed plugin reads": [
            f"{name} is {stored[name].dtype}" for name in present if not _loadable(stored[name], ours[owners[name]])
        ],
    }
    if lines := [f"{fault}: {listing(items, 5)}" for fault, items in faults.items() if items]:
        raise VcoreError("\n  ".join([f"the weights in {where} do not fit its configuration", *lines]))
    return pieces


def _spans(piece: Piece, source: StoredTensor, target: Tensor) -> Iterator[tuple[StoredTensor, int, Tensor]]:
    """Cut a piece into reads that fit a buffer: the source, a file offset, and where the values go."""
    row, itemsize = math.prod(source.shape[1:]), NUMBERS[source.dtype][1]
    flat = target.view(-1)[piece.our_row * row : (piece.our_row + piece.rows) * row]
    step = _BUFFER_BYTES // itemsize
    for start in range(0, len(flat), step):
        yield source, source.offset + (piece.stored_row * row + start) * itemsize, flat[start : start + step]


def _read_columns(source: StoredTensor, first: int, target: Tensor, cut: Cut) -> None:
    """Fill `target` with a slice's columns from the row `first` on. The others' pages of the file stay untouched."""
    if source.packing:
        source.packing.unpack(first, whole := target.new_empty(len(target), cut.shape[1]))
        target.copy_(cut.take(whole))
        return
    name, itemsize = NUMBERS[source.dtype]
    try:
        shape = len(target), cut.shape[1], itemsize
        rows = np.memmap(source.path, np.uint8, "r", source.offset + first * cut.shape[1] * itemsize, shape)
    except (OSError, ValueError) as error:
        raise VcoreError(f"cannot read {source.path}: {getattr(error, 'strerror', 'it has shrunk')}") from None
    data = torch.from_numpy(np.concatenate([rows[:, run.start : run.stop] for run in cut.own], 1))
    target.copy_(data.flatten(1).view(getattr(torch, name)).to(target.device))


def load_weights(
    module: nn.Module,
    pieces: Sequence[Piece],
    stored: Mapping[str, StoredTensor],
    device: torch.device,
    dtype_of: Callable[[str], torch.dtype],
) -> None:
    """Give the tensors that `pieces` cover their stored values on `device`. Tied ones stay tied.

    Of those that are slices, only the slice is read.
    """
    wanted = {piece.ours for piece in pieces}
    meta = {name: tensor for name, tensor in tensors_of(module).items() if name in wanted}
    dtypes = {name: dtype_of(name) if x.is_floating_point() else x.dtype for name, x in meta.items()}
    values = {name: torch.empty(x.shape, dtype=dtypes[name], device=device) for name, x in meta.items()}
    local = threading.local()

    def read(source: StoredTensor, offset: int, target: Tensor) -> None:
        if not hasattr(local, "buffer"):
            local.buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        # Converting after the transfer leaves the casts to the device.
        target.copy_(_read_into(local.buffer[: len(target) * NUMBERS[source.dtype][1]], source, offset).to(device))

    def unpack(piece: Piece) -> None:
        if packing := stored[piece.stored].packing:
            rows = values[piece.ours].view(-1, math.prod(piece.stored_shape[1:]))
            packing.unpack(piece.stored_row, rows[piece.our_row : piece.our_row + piece.rows])

    cuts = {name: cut_of(x) for name, x in meta.items()}
    pieces, by_columns = [x for piece in pieces for x in piece.within(cuts[piece.ours])], []
    for piece in pieces:
        if (cut := cuts[piece.ours]) and cut.dim:
            step = max(_BUFFER_BYTES // 4 // cut.shape[1], 1)
            runs = values[piece.ours].narrow(0, piece.our_row, piece.rows).split(step)
            by_columns += [(stored[piece.stored], piece.stored_row + at * step, x, cut) for at, x in enumerate(runs)]
    pieces = [piece for piece in pieces if not ((cut := cuts[piece.ours]) and cut.dim)]

    plain = [piece for piece in pieces if not stored[piece.stored].packing]
    spans = [span for piece in plain for span in _spans(piece, stored[piece.stored], values[piece.ours])]
    spans.sort(key=lambda span: (span[0].path, span[1]))
    with ThreadPoolExecutor(min(_READERS, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda span: read(*span), spans))
        list(pool.map(unpack, pieces))
        list(pool.map(lambda job: _read_columns(*job), by_columns))

    loaded = {id(meta[name]): value for name, value in values.items()}
    loaded |= {id(x): nn.Parameter(loaded[id(x)], False) for x in meta.values() if isinstance(x, nn.Parameter)}
    for owner in module.modules():
        own = [*owner.named_parameters("", False, False), *owner.named_buffers("", False, False)]
        for name, tensor in own:
            setattr(owner, name, with_cut(loaded.get(id(tensor), tensor), cut_of(tensor)))


def read_parameter(
    name: str,
    meta: Tensor,
    pieces: Sequence[Piece],
    stored: Mapping[str, StoredTensor],
    device: torch.device,
    dtype: torch.dtype,
) -> Tensor:
    """One of a module's parameters by itself."""
    holder = nn.ParameterDict({"value": meta})
    own = [replace(piece, ours="value") for piece in pieces if piece.ours == name]
    load_weights(holder, own, stored, device, lambda _: dtype)
    return holder["value"]
