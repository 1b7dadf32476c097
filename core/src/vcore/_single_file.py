"""Reads a DiT that comes as one safetensors file, as its publisher or ComfyUI saves it."""

import dataclasses
import math
from pathlib import Path

from vcore.errors import VcoreError
from vcore.tensorfile import EIGHT_BITS, StoredTensor, read_header

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "model.", "transformer.")
_SCALES = ("scale_weight", "weight_scale")
# A marker, and what only multiplying in FP8 needs.
_NOTES = ("scaled_fp8", "scale_input", "input_scale", "comfy_quant")


def read_single_file(path: Path) -> dict[str, StoredTensor]:
    """The DiT's tensors without their common prefix. Each FP8 one carries its scale."""
    from vcore.weights import read_tensor

    header = {name: tensor for name, tensor in read_header(path).items() if name.rpartition(".")[2] not in _NOTES}
    # A file may bundle other models beside the DiT, but then the DiT has the first of the prefixes.
    bundled = any(name.startswith(_PREFIXES[0]) for name in header)
    prefix = _PREFIXES[0] if bundled else next((p for p in _PREFIXES if all(n.startswith(p) for n in header)), "")
    tensors = {name.removeprefix(prefix): tensor for name, tensor in header.items() if name.startswith(prefix)}
    for name, tensor in list(tensors.items()):
        scales = [key for ending in _SCALES if name.endswith(".weight") and (key := name[:-6] + ending) in tensors]
        if scales:
            values = read_tensor(tensors.pop(scales[0])).float()
            if values.numel() != 1 or not math.isfinite(scale := float(values)):
                raise VcoreError(f"{path}: {scales[0]} must be one finite number. Scales by row or block are not read")
            tensors[name] = dataclasses.replace(tensor, scale=scale)
        elif tensor.dtype in EIGHT_BITS:
            tensors[name] = dataclasses.replace(tensor, scale=1.0)
    return tensors
