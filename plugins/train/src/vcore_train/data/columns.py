"""FastVideo's column layout, in which a tensor `x` is `x_bytes`, `x_shape` and `x_dtype`."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vcore.trainable import LATENT, STATE_TIMESTEPS, STATES

TEXT, MASK = "text_embedding", "text_attention_mask"
Shape = tuple[int, ...]

_RANKS = {LATENT: 4, "first_frame_latent": 4, STATES: 5, STATE_TIMESTEPS: 1, "audio_latent": 3}
_RANKS |= dict.fromkeys((TEXT, "clip_feature", "keyboard_cond", "mouse_cond"), 2)
_DTYPES = {
    name: getattr(torch, name)
    for name in ("float64", "float32", "float16", "bfloat16", "int64", "int32", "uint8", "bool")
}


def tensor_names(columns: Iterable[str]) -> list[str]:
    """`pil_image` is left out: it is the first frame again, and no model reads it."""
    names = {column.removesuffix("_bytes") for column in columns if column.endswith("_bytes")}
    return sorted(names - {"pil_image"})


def shape_of(name: str, stored: Sequence[int] | None) -> Shape:
    """Without the batch dimension that some writers leave on. Empty for an absent tensor."""
    shape = tuple(stored or ())
    if not all(isinstance(size, int) and size >= 0 for size in shape):
        raise ValueError(f"{name} has the shape {list(shape)}")
    if not all(shape):
        return ()
    return shape[1:] if len(shape) - 1 == _RANKS.get(name) and shape[0] == 1 else shape


def to_cells(name: str, tensor: Tensor) -> dict[str, Any]:
    """Floats are stored as float32, which is all that FastVideo reads."""
    array = (tensor.float() if tensor.is_floating_point() else tensor).cpu().numpy()
    return {f"{name}_bytes": array.tobytes(), f"{name}_shape": list(array.shape), f"{name}_dtype": array.dtype.name}


def _tensor(name: str, cells: Mapping[str, Any]) -> Tensor | None:
    if not (shape := shape_of(name, cells[f"{name}_shape"])):
        return None
    data, label = cells[f"{name}_bytes"] or b"", str(cells.get(f"{name}_dtype")).removeprefix("torch.")
    # FastVideo ignores the label and reads float32, so a wrong label can go unnoticed there.
    for dtype in (_DTYPES.get(label, torch.float32), torch.float32):
        if len(data) == math.prod(shape) * dtype.itemsize:
            return torch.frombuffer(bytearray(data), dtype=dtype).view(shape)
    raise ValueError(f"{name} has {len(data):,} bytes, which is not {label} of the shape {list(shape)}")


def from_cells(cells: Mapping[str, Any], foreign: bool) -> dict[str, Tensor]:
    """A row's tensors. In a `foreign` set, rows of zeros at the text's end are taken for padding."""
    tensors = {name: tensor for name in tensor_names(cells) if (tensor := _tensor(name, cells)) is not None}
    mask = tensors.pop(MASK, None)
    if (text := tensors.get(TEXT)) is not None and (mask is not None or foreign):
        real = (text.flatten(1).ne(0).any(1) if mask is None else mask.flatten()[: len(text)] != 0).nonzero()[:, 0]
        first, last = (int(real[0]), int(real[-1])) if len(real) else (0, 0)
        tensors[TEXT] = text[0 if mask is None else first : last + 1].clone()
    if foreign and (timesteps := tensors.get(STATE_TIMESTEPS)) is not None and timesteps[-1] != 0:
        # FastVideo stores the state after every step, under the timestep from before it.
        tensors[STATE_TIMESTEPS] = torch.cat([timesteps[1:], timesteps.new_zeros(1)])
    for name, tensor in tensors.items():
        # NaN spreads to both extremes, and finding them is much quicker than testing every value.
        if tensor.is_floating_point() and not all(map(math.isfinite, tensor.aminmax())):
            raise ValueError(f"{name} holds values that are not finite")
    return {name: tensor for name, tensor in tensors.items() if not name.endswith("_mask")}
