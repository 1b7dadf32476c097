"""The weights that a DiT computes with in one call: fetched, widened, cast, and with a LoRA beside them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from vcore.parallel.cuts import cut_of
from vcore.parts import DiT
from vcore.transform import Adaptable
from vcore_train.adapter import Adapter, Beside
from vcore_train.copies import StreamedBlocks

Slot = tuple[dict[str, Any], str, str]
"""A module's table of parameters or of modules, an entry's name there, and its name in the DiT."""


def _slots(modules: Mapping[str, nn.Module], table: str) -> list[Slot]:
    return [
        (entries, name, f"{prefix}.{name}".lstrip("."))
        for prefix, entries in ((prefix, getattr(module, table)) for prefix, module in modules.items())
        for name, entry in entries.items()
        if entry is not None
    ]


@contextmanager
def _standing_in(slots: Sequence[Slot], derive: Callable[[str, Any], Any]) -> Iterator[None]:
    """Gradients flow back through `derive`."""
    own = [entries[name] for entries, name, _ in slots]
    try:
        for (entries, name, whole), entry in zip(slots, own, strict=True):
            entries[name] = derive(whole, entry)
        yield
    finally:
        for (entries, name, _), entry in zip(slots, own, strict=True):
            entries[name] = entry


class WorkingWeights:
    """A block's linear layers take a LoRA as two thin products.

    Any other weight, and a wide slice under tensor parallelism, has it added for the call.
    """

    def __init__(
        self, dit: DiT, dtypes: Mapping[str, torch.dtype], adapter: Adapter | None, streamed: StreamedBlocks | None
    ) -> None:
        self._dtypes, self._adapter, self._streamed = dtypes, adapter, streamed
        self._cuts = {name: cut_of(x) for name, x in dit.named_parameters()}
        names = {module: name for name, module in dit.named_modules()}
        blocks = [dict(block.named_modules(prefix=names[block])) for block in dit.repeated_blocks()]
        inside = {name for block in blocks for name in block}
        self._outside = _slots({name: x for x, name in names.items() if name not in inside}, "_parameters")
        self._parameters = [_slots(block, "_parameters") for block in blocks]
        self._layers = [[x for x in _slots(own, "_modules") if self._replaces(x[2], own[x[2]])] for own in blocks]
        self._thin = {f"{name}.weight" for layers in self._layers for _, _, name in layers}

    def _replaces(self, name: str, layer: nn.Module) -> bool:
        adapted = self._adapter is not None and f"{name}.weight" in self._adapter.pieces
        plain = type(layer).forward is nn.Linear.forward and not self._cuts.get(f"{name}.weight")
        return isinstance(layer, Adaptable) or (adapted and plain)

    def _parameter(self, name: str, x: Tensor) -> Tensor:
        x = x if x.requires_grad else x.detach()  # So that streamed blocks and the others share a compilation.
        if self._adapter and name not in self._thin:
            x = self._adapter.merged(name, x, self._adapter.factors, self._cuts.get(name))
        return x.to(self._dtypes.get(name, x.dtype))

    def _layer(self, name: str, layer: Any) -> nn.Module:
        weight = layer.weight  # A low-bit one is widened here.
        cut = cut_of(layer)
        like = weight.new_empty(cut.shape[0], 0) if cut else weight
        factors = self._adapter.thin(f"{name}.weight", like) if self._adapter else None
        if cut and factors:
            factors = (cut.take(factors[0]), factors[1]) if cut.dim else (factors[0], cut.take(factors[1]))
        beside = Beside(weight, layer.bias, factors)
        if cut:  # Its hook adds up or gathers the ranks' results.
            beside._forward_hooks = layer._forward_hooks
        return beside

    def outside_blocks(self) -> AbstractContextManager[None]:
        return _standing_in(self._outside, self._parameter)

    @contextmanager
    def in_block(self, index: int, backwards: bool) -> Iterator[None]:
        fetched = self._streamed.fetch(index, backwards) if self._streamed else {}
        with (
            _standing_in(self._parameters[index], lambda name, x: self._parameter(name, fetched.get(id(x), x))),
            _standing_in(self._layers[index], self._layer),
        ):
            yield
