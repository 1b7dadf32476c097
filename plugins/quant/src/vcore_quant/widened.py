"""A linear layer whose weight stays packed, and is widened for the moment of each product."""

from collections.abc import Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.transform import Adaptable, Change, merged
from vcore_quant.packed import Packed, Plain, frozen


def check_input(x: Tensor) -> None:
    if not x.is_floating_point():
        raise VcoreError(f"a low-bit layer takes floating-point inputs, not {x.dtype}")


class Adapter(nn.Module):
    """A LoRA's factors. Rounding a weight back onto the grid that it came from would undo a small change."""

    def __init__(self, change: Change, device: torch.device) -> None:
        super().__init__()
        self.change = change.map(lambda x: frozen(x.to(device, copy=True)))
        self.factors = nn.ParameterList(self.change.tensors)


class Widened(Adaptable):
    """It stands for `layer`. A fused layer has a piece for each stored tensor, with its own format and scales."""

    def __init__(
        self, layer: "nn.Linear | Widened", pieces: Sequence[Packed], dtype: torch.dtype, adapters: Iterable[nn.Module]
    ) -> None:
        super().__init__()
        self.in_features: int = layer.in_features
        self.out_features: int = layer.out_features
        self.stands_for: type[nn.Module] = layer.stands_for if isinstance(layer, Widened) else type(layer)
        self.bias: nn.Parameter | None = layer.bias
        self.pieces, self.adapters, self.dtype = nn.ModuleList(pieces), nn.ModuleList(adapters), dtype

    def _widen(self, dtype: torch.dtype) -> Tensor:
        pieces = pieces_of(self)
        shape, exact = (self.out_features, self.in_features), torch.float32 if self.adapters else dtype
        weight = torch.empty(shape, dtype=exact, device=pieces[0].device)
        for piece, rows in zip(pieces, weight.split([piece.rows for piece in pieces]), strict=True):
            piece.widen_into(rows)
        return merged(merged(weight, [adapter.change for adapter in adapters_of(self)]).to(dtype), self.changes)

    @property
    def weight(self) -> Tensor | None:
        """For a model that multiplies by it itself."""
        return self._widen(self.dtype)

    def forward(self, x: Tensor) -> Tensor:
        check_input(x)
        return F.linear(x, self._widen(x.dtype), None if self.bias is None else self.bias.to(x.dtype))


class WidenedInEncoder(Widened):
    """T5 asks three times for the dtype of a weight, if there is one, and each would widen it."""

    weight = None


def pieces_of(layer: nn.Linear | Widened) -> list[Packed]:
    if isinstance(layer, nn.Linear):
        return [Plain(layer.weight)]
    return [piece for piece in layer.pieces if isinstance(piece, Packed)]


def adapters_of(layer: nn.Module) -> list[Adapter]:
    return [adapter for adapter in getattr(layer, "adapters", ()) if isinstance(adapter, Adapter)]
