"""Norms and gates that write their results in 8 bits alone, since linear layers are usually all that read them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vcore.layers import AddNorm, Gate
from vcore_quant.scaled import Quantised, Scaled, reverse_groups


class Deferred(Tensor):
    """Stands for a tensor of which only the 8-bit form exists. Any other use of it computes the real one."""

    codes: Quantised | None
    compute: Callable[[], Tensor]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
        return func(*_real(args), **{name: _real(value) for name, value in (kwargs or {}).items()})


_ATTRIBUTES = ("shape", "dtype", "device", "is_cuda", "requires_grad")
_DESCRIBING = (Tensor.is_floating_point, *(getattr(Tensor, name).__get__ for name in _ATTRIBUTES))


def _real(value: Any) -> Any:
    if isinstance(value, Deferred):
        value.codes = None  # The real tensor may now be changed in place.
        return value.compute()
    return type(value)(map(_real, value)) if type(value) in (list, tuple) else value


def codes_of(x: Tensor, dtype: torch.dtype) -> Quantised | None:
    return x.codes if isinstance(x, Deferred) and x.codes and x.codes[0].dtype == dtype else None


def _deferred(codes: Quantised, group: int, dtype: torch.dtype, plain: Callable[[], Tensor], *read: Tensor) -> Tensor:
    """In the shape of the first tensor that `plain` reads. If any of them has changed, only the codes are left."""
    versions, shape = [tensor._version for tensor in read], read[0].shape

    def compute() -> Tensor:
        if versions == [tensor._version for tensor in read]:
            return plain()
        return Scaled(reverse_groups(codes[0], group), codes[1], group).values().view(shape).to(dtype)

    out = codes[1].new_full((), torch.nan, dtype=dtype).expand(shape).as_subclass(Deferred)
    out.codes, out.compute = codes, functools.cache(compute)
    return out


class QuantisingGate(Gate):
    def __init__(self, sigmoid: bool, codes: torch.dtype, group_for: Callable[[int], int]) -> None:
        super().__init__(sigmoid)
        self.codes, self.group_for = codes, group_for

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        if not self.on_kernel or torch.is_inference_mode_enabled():
            return super().forward(x, logits)
        from vcore_quant import kernel

        codes = kernel.gate(x, logits, self.sigmoid, self.codes, group := self.group_for(x.shape[-1]))
        return _deferred(codes, group, x.dtype, functools.partial(super().forward, x, logits), x, logits)


class QuantisingNorm(AddNorm):
    def __init__(self, width: int, eps: float, codes: torch.dtype, group: int, centred: bool = True) -> None:
        super().__init__(width, eps)
        self.codes, self.group, self.centred = codes, group, centred

    def forward(
        self,
        x: Tensor,
        update: Tensor | None = None,
        gate: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        rows: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        # Inference mode does not count changes to tensors, which `compute` must know of.
        if not self.on_kernel or scale is None or shift is None or torch.is_inference_mode_enabled():
            return super().forward(x, update, gate, scale, shift, rows, dtype)
        from vcore_quant import kernel

        kind, dtype, plain = (self.eps, self.codes, self.group, self.centred), dtype or x.dtype, super().forward
        total, codes = kernel.add_norm(x, update, gate, scale, shift, rows, *kind)
        real = functools.partial(plain, total, None, None, scale, shift, rows, dtype)
        return total, _deferred(codes, self.group, dtype, lambda: real()[1], total, scale, shift)

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        from vcore_quant import kernel

        super().warm_up(device, dtype)
        x = torch.zeros(1, 2, self.width, device=device)
        for update, gate in ((None, None), (x.to(dtype), None), (x.to(dtype), x[:, :1])):
            kernel.add_norm(x, update, gate, x[:, :1], x[:, :1], None, self.eps, self.codes, self.group, self.centred)


def quantise_norms(block: nn.Module, codes: torch.dtype, group_for: Callable[[int], int] = lambda width: 1) -> None:
    for place, layer in list(block.named_modules()):
        if type(layer) is Gate:
            block.set_submodule(place, QuantisingGate(layer.sigmoid, codes, group_for))
        elif isinstance(layer, AddNorm) and type(layer).forward is AddNorm.forward:
            group = group_for(layer.width)
            block.set_submodule(place, QuantisingNorm(layer.width, layer.eps, codes, group, layer.centred))
