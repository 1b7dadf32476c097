"""INT8 linear layers: weights and activations are rotated alike, then scaled by output channel and by token."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.runtime import Runtime
from vcore_quant.aware import AwareQuantiser
from vcore_quant.norm import codes_of, quantise_norms
from vcore_quant.packed import CHUNK, Packed, frozen
from vcore_quant.quantiser import LowBitLinear, Source, capability, gelu
from vcore_quant.scaled import Scaled, group_for, quantise, reverse_groups
from vcore_quant.widened import pieces_of


def _packed(weight: Packed) -> Scaled:
    return Scaled.of(weight, torch.int8, group_for(weight.columns))


def _integer_product(rows: Tensor, weight: Tensor) -> Tensor:
    if not rows.is_cuda:
        return F.linear(rows.float(), weight.float())
    # On Turing, cuBLAS wants both counts of rows to be multiples of 32.
    left, right = (F.pad(x, (0, 0, 0, -len(x) % 32)) if len(x) % 32 else x for x in (rows, weight))
    return torch._int_mm(left, right.T)[: len(rows), : len(weight)]


class Linear(LowBitLinear):
    def __init__(self, layer: Source, after_gelu: bool = False) -> None:
        super().__init__(layer, after_gelu)
        pieces, self.group = list(map(_packed, pieces_of(layer))), group_for(layer.in_features)
        self.weight = frozen(reverse_groups(torch.cat([piece.codes for piece in pieces]), self.group))
        self.scale = frozen(torch.cat([piece.scale for piece in pieces]).view(1, -1))

    def values(self) -> Tensor:
        return Scaled(reverse_groups(self.weight, self.group), self.scale.T, self.group).values()

    def product(self, x: Tensor, activate: bool) -> Tensor:
        if self.on_kernel:
            from vcore_quant import int8_kernel, kernel

            quantised = (not activate and codes_of(x, torch.int8)) or kernel.quantise(
                x, activate, torch.int8, self.group
            )
            return int8_kernel.product(*quantised, self.weight, self.scale, self.bias, x.dtype)
        x = x.reshape(-1, self.in_features)
        # A few rows at a time, since the 32-bit sums of all would take more memory than the weights save.
        out, step = x.new_empty(len(x), self.out_features), max(CHUNK // max(self.weight.shape) // 32, 1) * 64
        for some, target in zip(x.split(step), out.split(step), strict=True):
            rows, scale = quantise(gelu(some) if activate else some, torch.int8, self.group)
            sums = _integer_product(reverse_groups(rows, self.group), self.weight) * scale
            target.copy_(sums * self.scale if self.bias is None else torch.addcmul(self.bias, sums, self.scale))
        return out


class INT8(AwareQuantiser):
    kind = "int8"

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        """Where FP8 is absent or no quicker. Turing has no fused kernels, so it gains only on float32."""
        card = capability(runtime.device)
        gains = card[0] in (8, 12) or (card == (7, 5) and runtime.dtype == torch.float32)
        return {"text_encoder": False} if gains else None

    def unsupported(self, runtime: Runtime) -> str | None:
        device = runtime.device
        if (0, 0) < capability(device) < (7, 5):
            return f"it needs compute capability 7.5 or later (RTX 20, T4), not {torch.cuda.get_device_name(device)}"
        return None

    def prepare(self, block: nn.Module) -> None:
        quantise_norms(block, torch.int8, group_for)

    def pack(self, weight: Packed) -> Packed:
        return _packed(weight)

    def linear_type(self, device: torch.device) -> type[LowBitLinear]:
        return Linear
