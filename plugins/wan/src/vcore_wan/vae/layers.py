"""The decoder's layers, on channels-last frames: [frames, height, width, channels]."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore import hopper
from vcore.layers import Fusable
from vcore_wan.vae import causal_conv

Cache = dict[Any, Any]
Window = Tensor | Sequence[Tensor]
"""Two frames of history and the new ones. Only the Hopper kernel makes and takes them as a list."""


@dataclass
class Sum:
    """`value + bias + skip`, left unsummed so that the next norm adds it up in the pass that it makes anyway."""

    value: Tensor
    bias: Tensor | None = None
    skip: Tensor | None = None

    def total(self) -> Tensor:
        """Add up, in place."""
        for term in (self.bias, self.skip):
            if term is not None:
                self.value += term
        self.bias = self.skip = None
        return self.value


class Deferred:
    """A `Sum` whose convolution has yet to run, so that the Hopper kernel can do the next norm as well."""

    def __init__(self, conv: causal_conv.PackedConv, window: Window) -> None:
        self.conv, self._window = conv, list(window)
        self.skip: Tensor | None = None
        self._total: Tensor | None = None

    def run(self, gamma: Tensor | None, keep: bool) -> list[Tensor]:
        self._total, activated = self.conv(self._window, self.skip, gamma, keep)
        self._window, self.skip = [], None
        return activated

    def total(self) -> Tensor:
        if self._window:
            self.run(None, True)
        assert self._total is not None
        return self._total


Pending = Sum | Deferred


def with_history(x: Tensor, owner: nn.Module, cache: Cache) -> Tensor:
    """`x` after the two frames that came before it, which are zero at the start of a clip."""
    window = torch.cat([cache[owner] if owner in cache else x.new_zeros(2, *x.shape[1:]), x])
    cache[owner] = window[-2:].clone()
    return window


class Layer(nn.Module):
    """A convolution's stored weights."""

    def __init__(self, inputs: int, outputs: int, *kernel: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, *kernel))
        self.bias = nn.Parameter(torch.empty(outputs))

    def prepare(self, dtype: torch.dtype) -> None:
        """Turn the stored float32 weights into what `forward` needs."""
        raise NotImplementedError


class Conv(Layer, Fusable):
    """A convolution that keeps height and width, and uses up the two frames of history before its input."""

    def __init__(self, inputs: int, outputs: int, *kernel: int) -> None:
        super().__init__(inputs, outputs, *kernel)
        self.block = causal_conv.block_size(self.weight)
        self._packed: causal_conv.PackedConv | None = None

    def extra_repr(self) -> str:
        return str(self.block)

    def _has_kernel(self, device: torch.device, dtype: torch.dtype) -> bool:
        return self.block is not None and dtype != torch.float32 and hopper.available(device)

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        if self._has_kernel(device, dtype):
            causal_conv.kernel(device, dtype, self.block)

    def prepare(self, dtype: torch.dtype) -> None:
        # Tensor cores want channels in eights, and the last convolution has three or twelve.
        spare = -len(self.weight) % 8
        weight = torch.cat([self.weight, self.weight.new_zeros(spare, *self.weight.shape[1:])])
        self.weight.data = weight.to(dtype, memory_format=torch.channels_last_3d)

    def forward(self, window: Window) -> Pending:
        if self.on_kernel and self.block and self._has_kernel(self.weight.device, self.weight.dtype):
            self._packed = self._packed or causal_conv.PackedConv(self.weight, self.bias, self.block)
            return Deferred(self._packed, window)
        assert isinstance(window, Tensor)
        padding = self.weight.shape[-1] // 2
        if window.is_cuda:
            y = F.conv3d(window[None].movedim(-1, 1), self.weight, padding=(0, padding, padding))[0].movedim(0, -1)
        else:
            # For one short clip, PyTorch's 3D convolution on a CPU is several times slower than three 2D ones.
            frames, planes = len(window) - 2, window.movedim(-1, 1)
            y = F.conv2d(planes[:frames], self.weight[:, :, 0], padding=padding)
            for tap in (1, 2):
                y += F.conv2d(planes[tap : tap + frames], self.weight[:, :, tap], padding=padding)
            y = y.movedim(1, -1)
        return Sum(y[..., : len(self.bias)].contiguous(), self.bias)


class Pointwise(Layer):
    def prepare(self, dtype: torch.dtype) -> None:
        self.weight.data, self.bias.data = self.weight.flatten(1).to(dtype), self.bias.to(dtype)

    def forward(self, window: Tensor) -> Sum:
        return Sum(F.linear(window, self.weight, self.bias))


class DoubleSize(Layer):
    """Nearest-neighbour doubling and a 3 x 3 convolution, as one transposed convolution with 4/9 of the work.

    After doubling, two of a row's three taps read the same source pixel, so their weights can be added first.
    """

    def prepare(self, dtype: torch.dtype) -> None:
        weight: Tensor = self.weight
        for axis in (2, 3):
            left, middle, right = weight.unbind(axis)
            weight = torch.stack([right, middle + right, left + middle, left], axis)
        self.weight.data = weight.transpose(0, 1).to(dtype).contiguous(memory_format=torch.channels_last)

    def forward(self, window: Tensor) -> Sum:
        y = F.conv_transpose2d(window.movedim(-1, 1), self.weight, stride=2, padding=1)
        return Sum(y.movedim(1, -1).contiguous(), self.bias)


class Norm(nn.Module):
    """An RMS norm over channels."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.ones(shape))

    def forward(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32).clamp_min_(1e-12)
        return (x / length).mul_(self.gamma.view(-1) * len(self.gamma) ** 0.5)


class Activate(Norm, Fusable):
    """Everything between two convolutions: the pending sum, the norm, SiLU and the causal history."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, 1, 1, 1)

    def extra_repr(self) -> str:
        return str(len(self.gamma))

    def window(self, x: Pending, cache: Cache, keep: bool) -> Window:
        """The next convolution's input. With `keep`, `x.total()` still gives the sum afterwards."""
        if isinstance(x, Deferred) and x.conv.block == x.conv.outputs:
            frames = x.run(self.gamma, keep)
            frames = [*(cache.get(self) or 2 * [torch.zeros_like(frames[0])]), *frames]
            cache[self] = frames[-2:]
            return frames
        if isinstance(x, Deferred):
            x, keep = Sum(x.total()), False
        if not self.on_kernel:
            return with_history(F.silu(self(x.total()), inplace=True).to(x.value.dtype), self, cache)
        from vcore_wan.vae import kernel

        if self not in cache:
            cache[self] = x.value.new_zeros(2, *x.value.shape[1:])
        window = kernel.activate(x.value, x.bias, x.skip, self.gamma, cache[self], keep)
        x.bias = x.skip = None
        return window

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        from vcore_wan.vae import kernel

        x = torch.zeros(2, 1, 1, len(self.gamma), device=device, dtype=dtype)
        kernel.activate(x, None, None, x[0, 0, 0].float(), x.clone(), False)
