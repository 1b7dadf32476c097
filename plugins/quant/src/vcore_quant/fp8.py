"""FP8 linear layers: a scale for each output channel of the weights, and one for each token, found as it runs."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.layers import AddNorm, FeedForward, Fusable
from vcore.runtime import Runtime
from vcore.transform import Transform

E4M3 = torch.float8_e4m3fn
# cuBLAS has no kernel with a scale for each row where a wide layer gets only a few hundred rows.
_LEAST_ROWS = 512
Quantised = tuple[Tensor, Tensor]
"""FP8 [rows, width], and the float32 [rows, 1] that it is to be multiplied by."""


def quantise(x: Tensor) -> Quantised:
    rows = x.flatten(0, -2).float()
    scale = rows.abs().amax(1, keepdim=True).clamp_min(1e-12) / torch.finfo(E4M3).max
    return (rows / scale).to(E4M3), scale


class Linear(Fusable):
    def __init__(self, linear: nn.Linear, after_gelu: bool = False) -> None:
        super().__init__()
        self.after_gelu = after_gelu
        weight, scale = quantise(linear.weight)
        self.weight, self.scale = (nn.Parameter(x, requires_grad=False) for x in (weight, scale.view(1, -1)))
        self.bias = linear.bias

    def _input(self, x: Tensor) -> Quantised:
        if not self.on_kernel:
            return quantise(F.gelu(x.float(), approximate="tanh") if self.after_gelu else x)
        from vcore_quant import kernel

        return (not self.after_gelu and AddNorm.fp8_of(x)) or kernel.quantise(x, self.after_gelu)

    def forward(self, x: Tensor) -> Tensor:
        rows, scale = self._input(x)
        if (count := len(rows)) < _LEAST_ROWS:
            padding = 0, 0, 0, _LEAST_ROWS - count
            rows, scale = F.pad(rows.view(torch.uint8), padding).view(E4M3), F.pad(scale, padding, value=1)
        out = torch._scaled_mm(
            rows, self.weight.T, scale, self.scale, self.bias, out_dtype=x.dtype, use_fast_accum=True
        )
        return out[:count].unflatten(0, x.shape[:-1])


def _fits(module: nn.Module) -> bool:
    return type(module) is nn.Linear and module.in_features % 16 == 0 and module.out_features % 16 == 0


def _converted(module: nn.Module) -> nn.Module:
    if isinstance(module, FeedForward) and _fits(module.up) and _fits(module.down):
        return nn.Sequential(Linear(module.up), Linear(module.down, after_gelu=True))
    if isinstance(module, nn.Linear) and _fits(module):
        return Linear(module)
    for name, child in list(module.named_children()):
        setattr(module, name, _converted(child))
    return module


class FP8(Transform):
    """Converts the linear layers whose sides are multiples of 16. Their subclasses are left."""

    def unsupported(self, runtime: Runtime) -> str | None:
        device = runtime.device
        if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) < (8, 9):
            found = torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"
            return f"it needs an NVIDIA GPU of compute capability 8.9 or later (RTX 40, L40, H100), not {found}"
        return "it needs the dtype bfloat16 or float16" if runtime.dtype == torch.float32 else None

    def prepare(self, block: nn.Module) -> None:
        for layer in block.modules():
            if isinstance(layer, AddNorm):
                layer.feeds_fp8 = True

    def sizes(self, block: nn.Module) -> Mapping[str, int]:
        linears = {
            name: layer for name, layer in block.named_modules() if isinstance(layer, nn.Linear) and _fits(layer)
        }
        return {f"{name}.weight": layer.weight.numel() + 4 * layer.out_features for name, layer in linears.items()}

    def apply(self, block: nn.Module, name: str) -> None:
        _converted(block)

    def finish(self, dit: nn.Module) -> None:
        if not any(isinstance(layer, Linear) for layer in dit.modules()):
            raise VcoreError("FP8 needs linear layers whose sides are multiples of 16, and this model has none")
