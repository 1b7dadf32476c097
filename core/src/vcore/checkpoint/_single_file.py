"""Finds a part in one file, as its publisher or ComfyUI saves it."""

import re
from collections.abc import Mapping

from vcore.tensorfile import StoredTensor

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "model.model.", "model.", "transformer.")
# The other models in a whole checkpoint that ComfyUI saved.
_BUNDLED = ("vae.", "text_encoders.", "first_stage_model.", "cond_stage_model.", "conditioner.", "clip_vision.")
# Tensors that tell other programs about the model, and those that only multiplying in FP8 needs.
_MARKERS = re.compile(
    r"(^|\.)((model_type|model_sampling)(\.|$)|(v_pred|ztsnr|logit_scale|__\w+__|scaled_fp8|scale_input|input_scale|comfy_quant)$)"
)
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


def is_marker(name: str) -> bool:
    return bool(_MARKERS.search(name))


def unwrapped(name: str) -> str:
    """A tensor's name without what torch.compile and activation checkpointing add."""
    return _WRAPPERS.sub("", name)


def part_tensors(stored: Mapping[str, StoredTensor], prefix: str) -> dict[str, StoredTensor]:
    """Those of a text encoder or a VAE, which have `prefix` if the file holds a whole checkpoint."""
    prefix = prefix if any(name.startswith(prefix) for name in stored) else ""
    return {
        name.removeprefix(prefix): x for name, x in stored.items() if name.startswith(prefix) and not is_marker(name)
    }


def dit_tensors(stored: Mapping[str, StoredTensor]) -> dict[str, StoredTensor]:
    """The DiT's tensors without their common prefix."""
    header = {
        unwrapped(name): tensor
        for name, tensor in stored.items()
        if not is_marker(name) and not name.startswith(_BUNDLED) and 0 not in tensor.shape
    }
    # The first of the prefixes is the DiT's own, whatever else the file holds.
    certain = any(name.startswith(_PREFIXES[0]) for name in header)
    prefix = _PREFIXES[0] if certain else next((p for p in _PREFIXES if all(n.startswith(p) for n in header)), "")
    return {name.removeprefix(prefix): tensor for name, tensor in header.items() if name.startswith(prefix)}
