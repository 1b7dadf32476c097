"""Reads a TAEHV file, and tells its layout from its tensors."""

import os
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from vcore.errors import VcoreError, listing
from vcore.tensorfile import read_header
from vcore.weights import read_tensor, write_tensors
from vcore_enhance.taehv.layout import FIRST, GROW, LAST, LEVELS, NARROW, Layout
from vcore_enhance.taehv.naive import NaiveDecoder

__all__ = ["read_decoder", "write_random"]

_PREFIX = "decoder."
_LTX_CHANNELS = 128
_PATCHES = {3: 1, 12: 2, 48: 4}


def _is_pickle(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError as error:
        raise VcoreError(f"cannot read the decoder {path}: {error.strerror}") from None
    return start.startswith((b"PK", b"\x80")) and not start.endswith(b"{")


def _unpickled(path: Path) -> dict[str, Tensor]:
    try:
        found = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # Damage shows as many kinds of error, and torch's message advises loading the file unsafely.
        raise VcoreError(f"{path} is damaged, or holds more than tensors. Download it again") from None
    if not isinstance(found, Mapping):
        raise VcoreError(f"{path} holds a {type(found).__name__}, not a decoder's tensors by name")
    return {str(name): x for name, x in found.items() if isinstance(x, Tensor) and str(name).startswith(_PREFIX)}


def _layout(shapes: Mapping[str, tuple[int, ...]], path: Path) -> Layout:
    if f"{_PREFIX}1.conv.0.weight" in shapes:
        raise VcoreError(f"{path} is one of TAEHV's super decoders, which vcore does not run. Take the plain one")
    kernels = [f"{_PREFIX}{place}.weight" for place in (FIRST, *(start + NARROW for start in LEVELS), LAST)]
    if absent := [name for name in kernels if len(shapes.get(name, ())) != 4 or not all(shapes[name])]:
        raise VcoreError(f"{path} is not a TAEHV decoder: it lacks the 2-D convolutions {listing(absent)}")
    *widths, outputs = (shapes[name][0] for name in kernels)
    if outputs not in _PATCHES:
        raise VcoreError(f"{path} ends in {outputs} channels, which make no patch of RGB pixels")
    channels = shapes[kernels[0]][1]
    # Some files hold rows for a doubling of time that they do not use, so the rows cannot tell.
    return Layout(channels, _PATCHES[outputs], tuple(widths), (2 if channels == _LTX_CHANNELS else 1, 2, 2))


def read_decoder(path: Path) -> tuple[Layout, dict[str, Tensor]]:
    """The layout, and the state of its `NaiveDecoder`. The encoder, which published files hold too, is left out."""
    if _is_pickle(path):
        tensors = _unpickled(path)
        layout = _layout({name: tuple(x.shape) for name, x in tensors.items()}, path)
    else:
        stored = {name: x for name, x in read_header(path).items() if name.startswith(_PREFIX)}
        layout = _layout({name: x.shape for name, x in stored.items()}, path)
        tensors = {name: read_tensor(x) for name, x in stored.items()}
    with torch.device("meta"):
        wanted = NaiveDecoder(layout).state_dict()
    for name in tensors.keys() & {f"{_PREFIX}{start + GROW}.conv.weight" for start in LEVELS}:
        tensors[name] = torch.atleast_1d(tensors[name])[-len(wanted[name]) :]
    floats = {name: x for name, x in tensors.items() if x.is_floating_point() and x.itemsize > 1}
    faults = {
        "missing tensors": sorted(wanted.keys() - tensors.keys()),
        "surplus tensors": sorted(tensors.keys() - wanted.keys()),
        "tensors of the wrong shape": [
            f"{name} is {list(x.shape)}, not {list(wanted[name].shape)}"
            for name, x in tensors.items()
            if name in wanted and x.shape != wanted[name].shape
        ],
        "quantised tensors": sorted(tensors.keys() - floats.keys()),
        "tensors with NaN or infinity": [name for name, x in floats.items() if not x.isfinite().all()],
    }
    if lines := [f"{fault}: {listing(names, 5)}" for fault, names in faults.items() if names]:
        raise VcoreError("\n  ".join([f"{path} is not a TAEHV decoder that vcore can run", *lines]))
    return layout, tensors


def write_random(path: str | os.PathLike[str], layout: Layout | None = None, seed: int = 0) -> Path:
    """An untrained decoder, by default of taew2_1's size, for tests and benchmarks. Its pixels lie mostly in range."""
    with torch.device("meta"):
        shapes = NaiveDecoder(layout or Layout()).state_dict()
    generator = torch.Generator().manual_seed(seed)
    tensors = {
        name: torch.randn(x.shape, generator=generator) * (x[0].numel() ** -0.5 if x.ndim > 1 else 0.1)
        for name, x in shapes.items()
    }
    tensors[f"{_PREFIX}{LAST}.weight"] *= 0.1
    tensors[f"{_PREFIX}{LAST}.bias"] += 0.5
    write_tensors(Path(path), {name: x.half() for name, x in tensors.items()})
    return Path(path)
