"""NVFP4 linear layers. Blackwell multiplies in 4 bits; other cards keep the weights in 4 bits and widen them."""

import functools
import logging
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore.runtime import Runtime
from vcore_quant import fp4
from vcore_quant.aware import AwareQuantiser
from vcore_quant.fp4 import FP4
from vcore_quant.packed import Packed, frozen
from vcore_quant.quantiser import LowBitLinear, QuantiserOptions, Source, capability, gelu
from vcore_quant.widened import pieces_of

log = logging.getLogger("vcore")

Operand = tuple[Tensor, Tensor, Tensor]
"""The codes, their tiled scales and the global scale."""


class NVFP4Options(QuantiserOptions):
    """`compute` is `fp4` on Blackwell, and elsewhere `widened`. On a CPU, `fp4` runs Blackwell's arithmetic."""

    compute: Literal["auto", "fp4", "widened"] = "auto"


def _operand(x: FP4) -> Operand:
    return x.codes, fp4.tile(x.scales), x.scale


def _values(x: Operand) -> Tensor:
    codes, scales, scale = x
    return FP4(codes, fp4.untile(scales)[: len(codes), : 2 * codes.shape[1] // fp4.BLOCK].contiguous(), scale).values()


def _scaled_mm(x: Operand, weight: Operand, bias: Tensor | None) -> Tensor:
    recipe = [F.ScalingType.BlockWise1x16, F.ScalingType.TensorWise]
    swizzle = [F.SwizzleType.SWIZZLE_32_4_4, F.SwizzleType.NO_SWIZZLE]
    left, right = (codes.view(torch.float4_e2m1fn_x2) for codes, _, _ in (x, weight))
    left_scales, right_scales = ([scales.view(-1), scale] for _, scales, scale in (x, weight))
    bias = None if bias is None else bias.bfloat16()
    return F.scaled_mm(left, right.T, left_scales, recipe, right_scales, recipe, swizzle, swizzle, bias, torch.bfloat16)


@functools.cache
def _multiplies_fp4(device: torch.device) -> bool:
    """Tried once against the widened product, since it depends on how PyTorch was built for the card."""
    if capability(device) < (10, 0):
        return False
    numbers = torch.randn(2, 200, 256, generator=torch.Generator().manual_seed(0)).to(device)
    x, weight, bias = _operand(FP4.quantise(numbers[0])), _operand(FP4.quantise(numbers[1, :128])), numbers[0, 0, :128]
    try:
        expected = F.linear(_values(x), _values(weight), bias)
        torch.testing.assert_close(_scaled_mm(x, weight, bias).float(), expected, rtol=0.02, atol=0.1)
    except (RuntimeError, ValueError, AssertionError) as error:
        log.warning(f"this PyTorch cannot multiply in NVFP4 on this card: {str(error).partition(chr(10))[0]}")
        return False
    return True


class Linear(LowBitLinear):
    def __init__(self, layer: Source, after_gelu: bool = False) -> None:
        super().__init__(layer, after_gelu)
        # A product takes one global scale, so the pieces of a fused layer are quantised together.
        pieces = pieces_of(layer)
        weight = FP4.of(pieces[0]) if len(pieces) == 1 else FP4.quantise(torch.cat([x.values() for x in pieces]))
        self.weight, self.scales, self.scale = map(frozen, _operand(weight))

    def values(self) -> Tensor:
        return _values((self.weight, self.scales, self.scale))

    def product(self, x: Tensor, activate: bool) -> Tensor:
        x, weight = x.reshape(-1, self.in_features), (self.weight, self.scales, self.scale)
        if self.on_kernel:
            from vcore_quant import fp4_kernel

            rows = fp4_kernel.quantise(F.gelu(x, approximate="tanh") if activate else x)
        else:
            rows = _operand(FP4.quantise(gelu(x) if activate else x))
        # cuBLAS wants rows of whole 16 bytes.
        if x.is_cuda and self.in_features % 32 == 0:
            return _scaled_mm(rows, weight, self.bias)
        return F.linear(_values(rows), _values(weight), None if self.bias is None else self.bias.float())


class NVFP4(AwareQuantiser):
    kind = "nvfp4"
    options_type = NVFP4Options
    options: NVFP4Options

    @property
    def rounds_input(self) -> bool:
        return self.options.compute != "widened"

    def unsupported(self, runtime: Runtime) -> str | None:
        if self.options.compute == "fp4" and runtime.device.type != "cpu" and not _multiplies_fp4(runtime.device):
            return "compute=fp4 needs a Blackwell card (RTX 50, B200), or the CPU"
        return None

    def pack(self, weight: Packed) -> Packed:
        return FP4.of(weight)

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * columns * 9 // 16 + 4

    def linear_type(self, device: torch.device) -> type[LowBitLinear] | None:
        compute = self.options.compute
        return Linear if compute == "fp4" or (compute == "auto" and _multiplies_fp4(device)) else None
