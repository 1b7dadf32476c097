"""Reads the tensors of a file from `torch.save`. Nothing in it is run."""

import pickle
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vcore.errors import VcoreError, listing
from vcore.tensorfile import NUMBERS, Packing, StoredTensor

SUFFIXES = (".pth", ".pt", ".ckpt", ".bin")
# What trainers keep the weights under.
_WRAPPERS = ("state_dict", "module", "model")


@dataclass(frozen=True, eq=False)
class Mapped(Packing):
    tensor: Any

    def unpack(self, first: int, out: Any) -> None:
        out.copy_(self.tensor.reshape(-1, out.shape[1])[first : first + len(out)])


def is_pickled(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError:  # Reading its header will say why.
        return False
    # A safetensors file may begin with any bytes, but its ninth opens the header.
    return path.suffix.lower() in SUFFIXES and start.startswith((b"PK", b"\x80")) and not start.endswith(b"{")


def read_pickled(path: Path) -> dict[str, StoredTensor]:
    """The file is mapped and not read, unless it is of the format before zip."""
    import torch

    # PyTorch's own messages advise turning the protection off, so they are not passed on.
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError:
        raise VcoreError(f"{path} is damaged or holds objects other than tensors, which could run code") from None
    except Exception as error:  # A damaged file fails wherever the reader first trips.
        raise VcoreError(f"{path} is damaged or truncated ({type(error).__name__}). Download it again") from None
    if not isinstance(state, dict):
        raise VcoreError(f"{path} must hold tensors by name, not a {type(state).__name__}")
    state = next((state[name] for name in _WRAPPERS if isinstance(state.get(name), dict)), state)
    codes = {getattr(torch, name): code for code, (name, _) in NUMBERS.items()}
    tensors = {str(name): x.detach() for name, x in state.items() if isinstance(x, torch.Tensor)}
    tensors = {name: x for name, x in tensors.items() if x.layout == torch.strided and not x.is_meta}
    if not tensors:
        raise VcoreError(f"{path} holds no weights by name. It has {listing(map(str, state), 3) or 'nothing'}")
    # Integers and 8-bit floats may need scales that lie elsewhere, and these files have no agreed way of saying so.
    if odd := [name for name, x in tensors.items() if x.dtype not in codes or (x.ndim > 1 and x.itemsize == 1)]:
        raise VcoreError(f"{path}: {odd[0]} is {tensors[odd[0]].dtype}. Quantised weights must be safetensors or GGUF")
    return {name: StoredTensor(path, codes[x.dtype], tuple(x.shape), 0, Mapped(x)) for name, x in tensors.items()}
