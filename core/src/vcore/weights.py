"""Streams safetensors files into a module that was built on the meta device."""

import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor, nn

from vcore.errors import VcoreError, listing
from vcore.namemap import NameMap, Piece
from vcore.tensorfile import FLOATS, StoredTensor

__all__ = ["check_tensors", "load_weights"]

# Each reader holds one buffer, and that is all the host memory that loading onto a GPU takes.
_BUFFER_BYTES = 32 << 20
_READERS = 8


def check_tensors(module: nn.Module, names: NameMap, stored: Mapping[str, StoredTensor], where: str) -> list[Piece]:
    """Refuse missing, surplus and misshapen tensors, all in one error."""
    pieces = names.pieces(dict(module.named_parameters()))
    wanted = {piece.stored: piece.stored_shape for piece in pieces}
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
        "quantised tensors, which cannot be loaded": [
            f"{name} is {stored[name].dtype}" for name in present if stored[name].dtype not in FLOATS
        ],
    }
    if lines := [f"{fault}: {listing(items, 5)}" for fault, items in faults.items() if items]:
        raise VcoreError("\n  ".join([f"the weights in {where} do not fit its configuration", *lines]))
    return pieces


def _spans(piece: Piece, source: StoredTensor, target: Tensor) -> Iterator[tuple[StoredTensor, int, Tensor]]:
    """Cut a piece into reads that fit a buffer: the source, a file offset, and where the values go."""
    row, itemsize = math.prod(source.shape[1:]), FLOATS[source.dtype][1]
    flat = target.view(-1)[piece.our_row * row : (piece.our_row + piece.rows) * row]
    step = _BUFFER_BYTES // itemsize
    for start in range(0, len(flat), step):
        yield source, source.offset + (piece.stored_row * row + start) * itemsize, flat[start : start + step]


def load_weights(
    module: nn.Module,
    pieces: Sequence[Piece],
    stored: Mapping[str, StoredTensor],
    device: torch.device,
    dtype_of: Callable[[str], torch.dtype],
) -> None:
    """Give every parameter of `module` its stored value on `device`. Tied parameters stay tied."""
    meta = dict(module.named_parameters())
    values = {name: torch.empty(p.shape, dtype=dtype_of(name), device=device) for name, p in meta.items()}
    local = threading.local()

    def read(source: StoredTensor, offset: int, target: Tensor) -> None:
        if not hasattr(local, "buffer"):
            local.buffer = torch.empty(_BUFFER_BYTES, dtype=torch.uint8, pin_memory=device.type == "cuda")
        dtype, itemsize = FLOATS[source.dtype]
        data = local.buffer[: len(target) * itemsize]
        with source.path.open("rb") as file:
            file.seek(offset)
            if file.readinto(data.numpy()) != len(data):
                raise VcoreError(f"{source.path} shrank while it was being read")
        # Converting after the transfer leaves the casts to the device.
        target.copy_(data.view(getattr(torch, dtype)).to(device))

    spans = [span for piece in pieces for span in _spans(piece, stored[piece.stored], values[piece.ours])]
    spans.sort(key=lambda span: (span[0].path, span[1]))
    with ThreadPoolExecutor(min(_READERS, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda span: read(*span), spans))

    loaded = {id(meta[name]): nn.Parameter(value, requires_grad=False) for name, value in values.items()}
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(owner, name, loaded[id(parameter)])
