"""One quantised layer in ComfyUI's layout."""

import json

import torch
from torch import Tensor

from vcore_quant import fp4
from vcore_quant.scaled import E4M3, group_for, quantise


def stored_layer(weight: Tensor, kind: str, largest: Tensor | None = None) -> dict[str, Tensor]:
    """A layer's tensors by their endings. `largest` takes the place of the weight's own largest magnitude."""
    mark: dict[str, object]
    if kind == "fp8":  # ComfyUI takes one scale for the whole weight.
        scale = (weight.abs().max() if largest is None else largest).clamp_min(1e-12) / 448
        mark, tensors = {"format": "float8_e4m3fn"}, {"weight": (weight / scale).to(E4M3), "weight_scale": scale}
    elif kind == "int8":
        codes, scale = quantise(weight, torch.int8, group := group_for(weight.shape[1]))
        mark = {"format": "int8_tensorwise", **({"convrot": True, "convrot_groupsize": group} if group > 1 else {})}
        tensors = {"weight": codes, "weight_scale": scale}
    else:
        packed, mark = fp4.FP4.quantise(weight, largest), {"format": "nvfp4"}
        tensors = {"weight": packed.codes, "weight_scale": fp4.tile(packed.scales), "weight_scale_2": packed.scale}
    return tensors | {"comfy_quant": torch.tensor(list(json.dumps(mark).encode()), dtype=torch.uint8)}
