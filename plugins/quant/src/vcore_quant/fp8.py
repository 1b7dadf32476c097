"""FP8 linear layers: a scale for each output channel of the weights, and one for each token, found as it runs."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.runtime import Runtime
from vcore_quant.aware import AwareQuantiser
from vcore_quant.norm import codes_of, quantise_norms
from vcore_quant.packed import Packed, frozen, joined
from vcore_quant.quantiser import LowBitLinear, Source, capability, gelu
from vcore_quant.scaled import E4M3, Quantised, Scaled, quantise
from vcore_quant.widened import pieces_of

# cuBLAS has no kernel with a scale for each row where a wide layer gets only a few hundred rows.
_LEAST_ROWS = 512


class Linear(LowBitLinear):
    def __init__(self, layer: Source, after_gelu: bool = False) -> None:
        super().__init__(layer, after_gelu)
        pieces = [Scaled.of(piece, E4M3) for piece in pieces_of(layer)]
        self.weight = frozen(joined([piece.codes for piece in pieces]))
        self.scale = frozen(torch.cat([piece.scale for piece in pieces]).view(1, -1))

    def values(self) -> Tensor:
        return self.weight.float().mul_(self.scale.T)

    def _input(self, x: Tensor, activate: bool) -> Quantised:
        if not self.on_kernel:
            return quantise((gelu(x) if activate else x).reshape(-1, self.in_features), E4M3)
        from vcore_quant import kernel

        return (not activate and codes_of(x, E4M3)) or kernel.quantise(x, activate)

    def product(self, x: Tensor, activate: bool) -> Tensor:
        rows, scale = self._input(x, activate)
        if not x.is_cuda:
            out = F.linear(rows.float(), self.weight.float()) * scale * self.scale
            return out if self.bias is None else out + self.bias
        if (count := len(rows)) < _LEAST_ROWS:
            padding = 0, 0, 0, _LEAST_ROWS - count
            rows, scale = F.pad(rows.view(torch.uint8), padding).view(E4M3), F.pad(scale, padding, value=1)
        dtype = torch.float16 if x.dtype == torch.float16 else torch.bfloat16
        bias = None if self.bias is None else self.bias.to(dtype)
        out = torch._scaled_mm(rows, self.weight.T, scale, self.scale, bias, out_dtype=dtype, use_fast_accum=True)
        return out[:count]


class FP8(AwareQuantiser):
    kind = "fp8"

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        """On Hopper and on Blackwell's server cards, whose INT8 is no quicker."""
        return {"text_encoder": False} if capability(runtime.device)[0] in (9, 10) else None

    def unsupported(self, runtime: Runtime) -> str | None:
        device = runtime.device
        if device.type != "cpu" and capability(device) < (8, 9):
            found = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
            return f"it needs an NVIDIA GPU of compute capability 8.9 or later (RTX 40, H100), not {found}. Try int8"
        return None

    def prepare(self, block: nn.Module) -> None:
        quantise_norms(block, E4M3)

    def pack(self, weight: Packed) -> Packed:
        return Scaled.of(weight, E4M3)

    def linear_type(self, device: torch.device) -> type[LowBitLinear]:
        return Linear
