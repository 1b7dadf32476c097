"""The VAE's layers, on channels-last frames: [frames, height, width, channels].

A layer computes in its input's type, so that float32 weights also serve a pass in 16 bits. On Hopper none of them
calls cuDNN, which plans anew for each size.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore import hopper
from vcore.layers import Fusable
from vcore_wan.vae import causal_conv, int8

Cache = dict[Any, Any]


@dataclass
class Planes:
    """What the Hopper kernel reads for `count` new frames: those after their history, or the terms of their pairs."""

    frames: Sequence[Tensor]
    count: int


Window = Tensor | Planes
"""Two frames of history and the new ones."""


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

    def __init__(self, conv: causal_conv.PackedConv, window: Sequence[Tensor], count: int) -> None:
        self.conv, self._window, self._count = conv, window, count
        self.skip: Tensor | None = None
        self._total: Tensor | None = None

    @property
    def can_activate(self) -> bool:
        return bool(self._window) and self.conv.block == self.conv.outputs

    def run(self, gamma: Tensor | None, gain: Tensor | None, keep: bool) -> list[Tensor]:
        self._total, activated = self.conv(self._window, self._count, self.skip, gamma, gain, keep)
        self._window, self.skip = [], None
        return activated

    def total(self) -> Tensor:
        if self._window:
            self.run(None, None, True)
        assert self._total is not None
        return self._total


Pending = Sum | Deferred


def with_history(x: Tensor, owner: nn.Module, cache: Cache) -> Tensor:
    """`x` after the two frames that came before it, which are zero at the start of a clip."""
    window = torch.cat([cache[owner] if owner in cache else x.new_zeros(2, *x.shape[1:]), x])
    cache[owner] = window[-2:].clone()
    return window


def _on_hopper(device: torch.device, dtype: torch.dtype) -> bool:
    return dtype != torch.float32 and hopper.available(device)


class Layer(nn.Module):
    """A convolution's stored weights."""

    def __init__(self, inputs: int, outputs: int, *kernel: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, *kernel), requires_grad=False)
        self.bias = nn.Parameter(torch.empty(outputs), requires_grad=False)

    def prepare(self, dtype: torch.dtype) -> None:
        """Turn the stored float32 weights into what `forward` needs."""
        raise NotImplementedError


class Conv(Layer, Fusable):
    """A 3 x 3 x 3 convolution that keeps height and width, and uses up the two frames of history before its input."""

    def __init__(self, inputs: int, outputs: int, is_int8: bool = False, pairs: bool = False) -> None:
        super().__init__(inputs, outputs, 3, 3, 3)
        self.is_int8, self.pairs, self.block = is_int8, pairs, causal_conv.block_size(outputs)
        self._steps: Tensor | None = None
        self._packed: causal_conv.PackedConv | None = None

    def extra_repr(self) -> str:
        return f"block={self.block}, is_int8={self.is_int8}, pairs={self.pairs}, fits_kernel={self._fits_kernel}"

    @property
    def _fits_kernel(self) -> bool:
        return self.weight.shape[1] % (32 if self.is_int8 else 16) == 0

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        if self._fits_kernel and _on_hopper(device, dtype):
            causal_conv.kernel(device, dtype, self.block, self.is_int8, False, self.pairs)

    def quantise(self, gain: Tensor) -> None:
        """Before `prepare`, if `is_int8`. `gain` is that of the norm before it."""
        self.weight.data, self._steps = int8.weights(self.weight, gain)

    def prepare(self, dtype: torch.dtype) -> None:
        if self.pairs and _on_hopper(self.weight.device, dtype):
            self._pack(dtype)  # Now, so that the sums of weights are rounded only once.
        # Tensor cores want channels in eights, and the last convolution has three or twelve.
        spare, self._dtype = -len(self.weight) % 8, dtype
        weight = torch.cat([self.weight, self.weight.new_zeros(spare, *self.weight.shape[1:])])
        self.weight.data = weight.to(torch.int8 if self.is_int8 else dtype, memory_format=torch.channels_last_3d)

    def _pack(self, dtype: torch.dtype) -> causal_conv.PackedConv:
        if self._packed is None:
            weight = causal_conv.pair_weights(self.weight) if self.pairs else self.weight
            self._packed = causal_conv.PackedConv(
                weight if self.is_int8 else weight.to(dtype), self.bias, dtype, self._steps
            )
        return self._packed

    def forward(self, window: Window) -> Pending:
        if isinstance(window, Planes):
            dtype = self._dtype if self.is_int8 else window.frames[0].dtype
            return Deferred(self._pack(dtype), window.frames, window.count)
        dtype = self._dtype if self.is_int8 else window.dtype
        if self.on_kernel and self._fits_kernel and _on_hopper(self.weight.device, dtype):
            return Deferred(self._pack(dtype), window.unbind(), len(window) - 2)
        # Without the kernel, float32 stands in for INT8 arithmetic.
        y = self._convolve(window.float() if self.is_int8 else window)[..., : len(self.bias)]
        return Sum((y if self._steps is None else (y * self._steps).to(dtype)).contiguous(), self.bias)

    def _convolve(self, window: Tensor) -> Tensor:
        weight = self.weight.to(window.dtype)
        if window.is_cuda:
            return F.conv3d(window[None].movedim(-1, 1), weight, padding=(0, 1, 1))[0].movedim(0, -1)
        # For one short clip, PyTorch's 3D convolution on a CPU is several times slower than three 2D ones.
        frames, planes = len(window) - 2, window.movedim(-1, 1)
        y = F.conv2d(planes[:frames], weight[:, :, 0], padding=1)
        for tap in (1, 2):
            y += F.conv2d(planes[tap : tap + frames], weight[:, :, tap], padding=1)
        return y.movedim(1, -1)


class Pointwise(Layer):
    """A convolution as a matrix product. Its input has each tap's channels side by side."""

    def prepare(self, dtype: torch.dtype) -> None:
        self.weight.data = self.weight.movedim(1, -1).flatten(1).to(dtype).contiguous()
        self.bias.data = self.bias.to(dtype)

    def forward(self, window: Tensor) -> Sum:
        return Sum(F.linear(window, self.weight.to(window.dtype), self.bias.to(window.dtype)))


class AlongTime(Pointwise):
    """A convolution over three frames, without padding."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, 3, 1, 1)
        self.stride = stride

    def forward(self, window: Tensor) -> Sum:
        return super().forward(torch.cat([window[tap : len(window) - 2 + tap : self.stride] for tap in range(3)], -1))


class HalveSize(Pointwise):
    """A 3 x 3 convolution of every other pixel, padded below and on the right."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels, 3, 3)

    def forward(self, window: Tensor) -> Sum:
        patches = F.pad(window, (0, 0, 0, 1, 0, 1)).unfold(1, 3, 2).unfold(2, 3, 2)
        return super().forward(patches.movedim(3, -1).flatten(3))


class DoubleSize(Layer, Fusable):
    """Nearest-neighbour doubling and a 3 x 3 convolution, as one transposed convolution with 4/9 of the work.

    After doubling, two of a row's three taps read the same source pixel, so their weights can be added first.
    """

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, 3)
        self.block = causal_conv.block_size(outputs) if inputs % 32 == 0 else None
        self._packed: causal_conv.PackedConv | None = None

    def extra_repr(self) -> str:
        return f"block={self.block}"

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        if self.block and _on_hopper(device, dtype):
            causal_conv.kernel(device, dtype, self.block, False, True, False)

    def prepare(self, dtype: torch.dtype) -> None:
        weight: Tensor = self.weight
        for axis in (2, 3):
            left, middle, right = weight.unbind(axis)
            weight = torch.stack([right, middle + right, left + middle, left], axis)
        self.weight.data = weight.transpose(0, 1).to(dtype).contiguous(memory_format=torch.channels_last)

    def forward(self, window: Tensor, skip: Tensor | None = None) -> Pending:
        """`skip` is [frames, 1 or 2, 1 or 2, height, width, channels]: by row and column within a doubled pixel."""
        if self.on_kernel and self.block and _on_hopper(window.device, window.dtype):
            if self._packed is None:
                # In the flipped weights, even output pixels take the even taps, and odd ones the odd.
                taps = self.weight.flip(2, 3).unflatten(3, (2, 2)).unflatten(2, (2, 2))
                phases = taps.permute(1, 0, 3, 5, 2, 4).flatten(2, 3)
                self._packed = causal_conv.PackedConv(phases, self.bias, window.dtype)
            deferred = Deferred(self._packed, window.contiguous().unbind(), len(window))
            deferred.skip = skip
            return deferred
        y = F.conv_transpose2d(window.movedim(-1, 1), self.weight, stride=2, padding=1).movedim(1, -1).contiguous()
        if skip is not None:
            y.unflatten(2, (-1, 2)).unflatten(1, (-1, 2)).add_(skip.permute(0, 3, 1, 4, 2, 5))
        return Sum(y, self.bias)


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

    def __init__(self, channels: int, pairs: bool = False) -> None:
        super().__init__(channels, 1, 1, 1)
        self.pairs = pairs
        """Whether the next convolution's kernel takes frames in pairs."""
        self.gain: Tensor | None = None
        """If set, the result is in INT8."""

    def extra_repr(self) -> str:
        return f"{len(self.gamma)}, pairs={self.pairs}"

    def _makes_planes(self, device: torch.device, dtype: torch.dtype) -> bool:
        return len(self.gamma) % 32 == 0 and _on_hopper(device, dtype)

    def window(self, x: Pending, cache: Cache, keep: bool) -> Window:
        """The next convolution's input. With `keep`, `x.total()` still gives the sum afterwards."""
        if isinstance(x, Deferred) and x.can_activate:
            return self._after_history(x.run(self.gamma, self.gain, keep), cache)
        if isinstance(x, Deferred):
            x, keep = Sum(x.total().contiguous()), False
        if self.on_kernel and self._makes_planes(x.value.device, x.value.dtype):
            return self._planes(x.total(), cache)
        if self.gain is not None or not self.on_kernel:
            y = F.silu(self(x.total()), inplace=True)
            y = y.to(x.value.dtype) if self.gain is None else int8.activations(y, self.gain)
            return with_history(y, self, cache)
        from vcore_wan.vae import kernel

        if self not in cache:
            cache[self] = x.value.new_zeros(2, *x.value.shape[1:])
        window = kernel.activate(x.value, x.bias, x.skip, self.gamma, cache[self], keep)
        x.bias = x.skip = None
        return window

    def _planes(self, x: Tensor, cache: Cache) -> Planes:
        if not self.pairs:
            return self._after_history(causal_conv.norm_planes(x, self.gamma, self.gain), cache)
        if self not in cache:
            cache[self] = x.new_zeros(2, x[0].numel())
        return Planes(causal_conv.norm_pairs(x, self.gamma, cache[self]), len(x))

    def _after_history(self, frames: list[Tensor], cache: Cache) -> Planes:
        frames = [*(cache.get(self) or 2 * [torch.zeros_like(frames[0])]), *frames]
        cache[self] = frames[-2:]
        return Planes(frames, len(frames) - 2)

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        if self._makes_planes(device, dtype):
            causal_conv.norm_kernel(device, dtype, self.pairs)
            return
        from vcore_wan.vae import kernel

        x = torch.zeros(2, 1, 1, len(self.gamma), device=device, dtype=dtype)
        kernel.activate(x, None, None, x[0, 0, 0].float(), x.clone(), False)
