"""8-bit values with a scale for each row: FP8, and INT8 after a rotation that spreads outliers over their group."""

import functools

import torch
from torch import Tensor

from vcore_quant.packed import Packed, by_rows, frozen

E4M3 = torch.float8_e4m3fn
Quantised = tuple[Tensor, Tensor]
"""8-bit [rows, width], and the float32 [rows, 1] that it is to be multiplied by."""


@functools.cache
def _hadamard(size: int, device: torch.device) -> Tensor:
    matrix, four = torch.ones(1, 1), 0.5 - torch.eye(4).flip(0)
    while len(matrix) < size:
        matrix = torch.kron(matrix, four)
    return matrix.to(device)


def rotate(x: Tensor, group: int) -> Tensor:
    """ComfyUI's ConvRot of float32 [rows, width]: a Hadamard matrix on each run of `group`. It is its own inverse."""
    return x if group == 1 else (x.reshape(-1, group) @ _hadamard(group, x.device)).view(x.shape)


def reverse_groups(x: Tensor, group: int) -> Tensor:
    """The kernels' rotation leaves each group in reverse order, which a product cannot tell if both sides share it."""
    return x if group == 1 else x.unflatten(1, (-1, group)).flip(2).flatten(1)


def group_for(width: int) -> int:
    return next(group for group in (256, 64, 1) if width % group == 0)


def quantise(x: Tensor, dtype: torch.dtype, group: int = 1) -> Quantised:
    """[rows, width] in E4M3 or int8."""

    def some(rows: Tensor) -> Quantised:
        rows = rotate(rows.float(), group)
        scale = rows.abs().amax(1, keepdim=True).clamp_min(1e-12) / (448 if dtype == E4M3 else 127)
        rows = rows / scale
        return (rows if dtype == E4M3 else rows.round_()).to(dtype), scale

    return by_rows(some, x.detach())


class Scaled(Packed):
    def __init__(self, codes: Tensor, scale: Tensor, group: int = 1) -> None:
        super().__init__(*codes.shape)
        self.codes, self.scale, self.group = frozen(codes), frozen(scale), group

    @classmethod
    def of(cls, weight: Packed, dtype: torch.dtype, group: int = 1) -> "Scaled":
        """A weight that is in this format already is not rounded again."""
        if isinstance(weight, Scaled) and (weight.codes.dtype, weight.group) == (dtype, group):
            return weight
        return cls(*quantise(weight.values(), dtype, group), group)

    def widen_into(self, out: Tensor) -> None:
        if self.group > 1:
            torch.mul(rotate(self.codes.float(), self.group), self.scale, out=out)
        else:  # PyTorch has no arithmetic on 8-bit floats, and every wider type holds them exactly.
            torch.mul(out.copy_(self.codes), self.scale, out=out)
