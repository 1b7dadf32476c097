"""What the quantisers share: which layers they convert, and all of a low-bit layer but its product."""

from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.layers import FeedForward, Fusable
from vcore.options import Options
from vcore.transform import Adaptable, Transform, merged
from vcore_quant.packed import Packed, Smoothed
from vcore_quant.widened import Widened, WidenedInEncoder, adapters_of, check_input, pieces_of

Source = nn.Linear | Widened
"""A layer as it was loaded, from wide weights or from packed ones."""


class QuantiserOptions(Options):
    """With `text_encoder`, its weights are quantised too. That saves memory, and no time."""

    text_encoder: bool = True


def gelu(x: Tensor) -> Tensor:
    return F.gelu(x.float(), approximate="tanh")


class LowBitLinear(Fusable, Adaptable):
    """Quantises its input too. With `after_gelu` it first applies a tanh GELU, in the same pass."""

    def __init__(self, layer: Source, after_gelu: bool = False) -> None:
        super().__init__()
        self.in_features, self.out_features, self.after_gelu = layer.in_features, layer.out_features, after_gelu
        self.bias, self.adapters = layer.bias, nn.ModuleList(adapters_of(layer))

    def product(self, x: Tensor, activate: bool) -> Tensor:
        """[..., in_features] to [rows, out_features], with the bias."""
        raise NotImplementedError

    def values(self) -> Tensor:
        """The weight, in float32."""
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        check_input(x)
        changes = [*(adapter.change for adapter in adapters_of(self)), *self.changes]
        if self.after_gelu and changes:
            x = F.gelu(x, approximate="tanh")
        if not all(change.low_rank for change in changes):
            # Such a change costs a whole wide product anyway, which may as well be the only one.
            bias = None if self.bias is None else self.bias.to(x.dtype)
            return F.linear(x, merged(self.values(), changes).to(x.dtype), bias)
        out = self.product(x, self.after_gelu and not changes).to(x.dtype)
        for change in changes:
            assert change.down is not None
            low = F.linear(x.reshape(-1, self.in_features), change.down.to(x.dtype))
            out[:, change.rows].addmm_(low, change.up.to(x.dtype).T, alpha=change.scale)
        return out.view(*x.shape[:-1], self.out_features)


def convertible(block: nn.Module) -> Iterator[tuple[str, Source]]:
    """The linear layers whose sides are multiples of 16. Their subclasses are left."""
    for place, layer in list(block.named_modules()):
        plain = (layer.stands_for if isinstance(layer, Widened) else type(layer)) is nn.Linear
        if plain and isinstance(layer, Source) and layer.in_features % 16 == layer.out_features % 16 == 0:
            yield place, layer


def capability(device: torch.device) -> tuple[int, int]:
    """An NVIDIA card's compute capability, and zero for any other device."""
    return torch.cuda.get_device_capability(device) if device.type == "cuda" and not torch.version.hip else (0, 0)


class Quantiser(Transform):
    options_type = QuantiserOptions
    options: QuantiserOptions
    takes_packed = shardable = True

    @abstractmethod
    def pack(self, weight: Packed) -> Packed:
        """A weight in this format."""

    @abstractmethod
    def linear_type(self, device: torch.device) -> type[LowBitLinear] | None:
        """The layer that multiplies in this format, or None if weights are to be widened."""

    def weight_bytes(self, rows: int, columns: int) -> int:
        return rows * (columns + 4)

    def _repacked(self, weight: Packed) -> Packed:
        """AWQ's scales stay apart, since rounding their product with the weight would undo what they gained."""
        return Smoothed(self.pack(weight.weight), weight.factors) if isinstance(weight, Smoothed) else self.pack(weight)

    def widened(self, layer: Source, kind: type[Widened] = Widened) -> Widened:
        dtype = layer.dtype if isinstance(layer, Widened) else layer.weight.dtype
        return kind(layer, [self._repacked(piece) for piece in pieces_of(layer)], dtype, adapters_of(layer))

    def sizes(self, block: nn.Module) -> Mapping[str, int]:
        return {f"{place}.weight": self.weight_bytes(x.out_features, x.in_features) for place, x in convertible(block)}

    def apply(self, block: nn.Module, name: str) -> None:
        if not (layers := dict(convertible(block))):
            return
        linear = self.linear_type(next(block.parameters()).device)
        for place, module in list(block.named_modules()):
            up, down = f"{place}.up", f"{place}.down"
            if linear and isinstance(module, FeedForward) and up in layers and down in layers:
                pair = OrderedDict[str, nn.Module](up=linear(layers.pop(up)), down=linear(layers.pop(down), True))
                block.set_submodule(place, nn.Sequential(pair))
        for place, layer in layers.items():
            block.set_submodule(place, linear(layer) if linear else self.widened(layer))

    def finish(self, dit: nn.Module) -> None:
        if not any(isinstance(layer, LowBitLinear | Widened) for layer in dit.modules()):
            name = type(self).__name__
            raise VcoreError(f"{name} needs linear layers whose sides are multiples of 16, and this model has none")

    def for_text_encoder(self) -> Transform | None:
        """A text encoder has too few tokens to gain from low-bit products, and its activations have large outliers."""
        return _WeightsOnly(self, WidenedInEncoder) if self.options.text_encoder else None

    def weights_only(self) -> Transform:
        """Implements `vcore.memory.Packs`."""
        return _WeightsOnly(self, Widened)


class _WeightsOnly(Transform):
    takes_packed = True

    def __init__(self, quantiser: Quantiser, kind: type[Widened]) -> None:
        super().__init__()
        self._quantiser, self._kind = quantiser, kind

    def sizes(self, block: nn.Module) -> Mapping[str, int]:
        return self._quantiser.sizes(block)

    def apply(self, block: nn.Module, name: str) -> None:
        for place, layer in convertible(block):
            block.set_submodule(place, self._quantiser.widened(layer, self._kind))
