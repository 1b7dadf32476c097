"""A norm that writes its result in 8 bits alone, since linear layers are usually all that read it."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from vcore.layers import AddNorm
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


class QuantisingNorm(AddNorm):
    def __init__(self, width: int, eps: float, codes: torch.dtype, group: int) -> None:
        super().__init__(width, eps)
        self.codes, self.group = codes, group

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

        total, codes = kernel.add_norm(x, update, gate, scale, shift, rows, self.eps, self.codes, self.group)
        inputs, dtype, plain = (total, scale, shift), dtype or x.dtype, super().forward
        versions = [tensor._version for tensor in inputs]

        def compute() -> Tensor:
            if versions == [tensor._version for tensor in inputs]:
                return plain(total, None, None, scale, shift, rows, dtype)[1]
            return Scaled(reverse_groups(codes[0], self.group), codes[1], self.group).values().view_as(total).to(dtype)

        out = total.new_full((), torch.nan, dtype=dtype).expand(total.shape).as_subclass(Deferred)
        out.codes, out.compute = codes, functools.cache(compute)
        return total, out

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        from vcore_quant import kernel

        super().warm_up(device, dtype)
        x = torch.zeros(1, 2, self.width, device=device)
        for update, gate in ((None, None), (x.to(dtype), None), (x.to(dtype), x[:, :1])):
            kernel.add_norm(x, update, gate, x[:, :1], x[:, :1], None, self.eps, self.codes, self.group)


def quantise_norms(block: nn.Module, codes: torch.dtype, group_for: Callable[[int], int] = lambda width: 1) -> None:
    for place, layer in list(block.named_modules()):
        if type(layer) is AddNorm:
            block.set_submodule(place, QuantisingNorm(layer.width, layer.eps, codes, group_for(layer.width)))
