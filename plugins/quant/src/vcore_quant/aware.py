"""Quantisation-aware training. Layers round as they will in use, and gradients pass straight through the rounding."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore_quant.fp4 import FP4
from vcore_quant.layout import stored_layer
from vcore_quant.quantiser import Quantiser, convertible
from vcore_quant.scaled import E4M3, Scaled, group_for, quantise


def _rounded(x: Tensor, kind: str, largest: Tensor | None) -> Tensor:
    """[rows, width] in float32. A weight comes with the `largest` magnitude of all that share its scale."""
    if kind == "nvfp4":
        return FP4.quantise(x, largest).values()
    if kind == "int8":
        return Scaled(*quantise(x, torch.int8, group := group_for(x.shape[1])), group).values()
    if largest is None:
        return Scaled(*quantise(x, E4M3)).values()
    return (x.float() / (scale := largest.clamp_min(1e-12) / 448)).to(E4M3).float() * scale


@torch.compiler.disable
def _straight_through(x: Tensor, kind: str, largest: Tensor | None = None) -> Tensor:
    rounded = _rounded(x.detach().reshape(-1, x.shape[-1]), kind, largest).view(x.shape).to(x.dtype)
    return rounded + (x - x.detach())


class AwareLinear(nn.Linear):
    """`together` are the layers whose weights share a stored tensor with this one's, itself included."""

    kind: str
    rounds_input: bool
    together: Sequence[nn.Linear]

    def forward(self, input: Tensor) -> Tensor:
        largest = torch.stack([layer.weight.detach().abs().max().float() for layer in self.together]).max()
        x = _straight_through(input, self.kind) if self.rounds_input else input
        return F.linear(x, _straight_through(self.weight, self.kind, largest), self.bias)


class AwareQuantiser(Quantiser):
    """Implements `vcore.training.Simulated`, in the layout that `vcore quantize` writes."""

    kind: ClassVar[str]

    @property
    def rounds_input(self) -> bool:
        return True

    def simulate(self, block: nn.Module, groups: Iterable[Sequence[str]]) -> Sequence[str]:
        if "text_encoder" in self.options.model_fields_set:
            raise VcoreError("training leaves the text encoder as it is, so leave out the option text_encoder")
        layers: dict[str, Any] = {f"{place}.weight": layer for place, layer in convertible(block)}
        chosen = {name: group for group in groups if layers.keys() >= set(group) for name in group}
        for name, group in chosen.items():
            layer = layers[name]
            layer.__class__, layer.kind, layer.rounds_input = AwareLinear, self.kind, self.rounds_input
            layer.together = [layers[other] for other in group]
        return list(chosen)

    def stored(self, name: str, weight: Tensor, largest: Tensor) -> Mapping[str, Tensor]:
        tensors = stored_layer(weight.float(), self.kind, largest.float())
        return {name.removesuffix("weight") + ending: x.detach() for ending, x in tensors.items()}
