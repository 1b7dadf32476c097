"""Reads a DiT that comes as one safetensors file, as its publisher or ComfyUI saves it."""

import dataclasses
import math
import re
from pathlib import Path

from vcore.errors import VcoreError
from vcore.tensorfile import EIGHT_BITS, StoredTensor, read_header

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "model.", "transformer.")
# The other models in a whole checkpoint that ComfyUI saved.
_BUNDLED = ("vae.", "text_encoders.", "first_stage_model.", "cond_stage_model.", "conditioner.", "clip_vision.")
_SCALES = ("scale_weight", "weight_scale")
# Tensors that tell other programs about the model, and those that only multiplying in FP8 needs.
_MARKERS = re.compile(
    r"(^|\.)((model_type|model_sampling)(\.|$)|(v_pred|ztsnr|__\w+__|scaled_fp8|scale_input|input_scale|comfy_quant)$)"
)
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def is_marker(name: str) -> bool:
    return bool(_MARKERS.search(name))


def unwrapped(name: str) -> str:
    """A tensor's name without what torch.compile and activation checkpointing add."""
    return _WRAPPERS.sub("", name)


def read_single_file(path: Path) -> dict[str, StoredTensor]:
    """The DiT's tensors without their common prefix. Each FP8 one carries its scale."""
    from vcore.weights import read_tensor

    header = {
        unwrapped(name): tensor
        for name, tensor in read_header(path).items()
        if not is_marker(name) and not name.startswith(_BUNDLED) and 0 not in tensor.shape
    }
    # The first of the prefixes is the DiT's own, whatever else the file holds.
    certain = any(name.startswith(_PREFIXES[0]) for name in header)
    prefix = _PREFIXES[0] if certain else next((p for p in _PREFIXES if all(n.startswith(p) for n in header)), "")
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
