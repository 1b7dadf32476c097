"""Weight matrices in memory, as their formats pack them. They hold parameters, since only those are streamed."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

# The values that are converted at a time, which bounds the float32 temporaries.
CHUNK = 1 << 23


def frozen(x: Tensor) -> nn.Parameter:
    return nn.Parameter(x, requires_grad=False)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, which not every device has for 8-bit floats."""
    return parts[0] if len(parts) == 1 else torch.cat([x.view(torch.uint8) for x in parts]).view(parts[0].dtype)


def by_rows(function: Callable[[Tensor], tuple[Tensor, Tensor]], x: Tensor) -> tuple[Tensor, Tensor]:
    """Apply a function to a matrix, a few rows at a time."""
    first, second = zip(*map(function, x.split(max(CHUNK // x.shape[1], 1))), strict=True)
    return joined(first), joined(second)


class Packed(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.rows, self.columns = rows, columns

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def widen_into(self, out: Tensor) -> None:
        """Fill a contiguous [rows, columns]. Values are computed in float32, and rounded once."""
        raise NotImplementedError

    def values(self) -> Tensor:
        """The matrix, without rounding."""
        self.widen_into(out := torch.empty(self.rows, self.columns, dtype=torch.float32, device=self.device))
        return out


class Plain(Packed):
    """Weights that are not quantised, as one projection of a fused layer may be."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(*weight.shape)
        self.weight = frozen(weight)

    def widen_into(self, out: Tensor) -> None:
        out.copy_(self.weight)

    def values(self) -> Tensor:
        return self.weight


class Smoothed(Packed):
    """AWQ scales a layer's inputs by channel, which is to scale the columns of its weight."""

    def __init__(self, weight: Packed, factors: Tensor) -> None:
        super().__init__(weight.rows, weight.columns)
        self.weight, self.factors = weight, frozen(factors)

    def widen_into(self, out: Tensor) -> None:
        torch.mul(self.weight.values(), self.factors, out=out)
