"""Packs weights for `causal_conv.cu`, and launches it and the norms that feed it.

All write activated frames as planes: [channels / 8, height, width, 8], or with 16 for 8 in INT8.
"""

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore import hopper
from vcore_wan.vae import int8

SOURCE = Path(__file__).with_name("causal_conv.cu")
_MAX_FRAMES, _NORM_THREADS = 8, 256


def block_size(outputs: int) -> int:
    """How many output channels the kernel computes at once."""
    return 192 if outputs == 192 else next((block for block in (96, 128) if outputs % block == 0), 32)


@functools.cache
def kernel(
    device: torch.device, dtype: torch.dtype, block: int, is_int8: bool, doubles: bool, pairs: bool
) -> hopper.Kernel:
    constants = {"BLOCK": block, "MAX_FRAMES": _MAX_FRAMES, "INT8": is_int8, "DOUBLES": doubles, "PAIRS": pairs}
    return hopper.Kernel(SOURCE, device, dtype, 384, 227 << 10, **constants)


@functools.cache
def norm_kernel(device: torch.device, dtype: torch.dtype, pairs: bool) -> hopper.Kernel:
    source = SOURCE.with_name("norm_pairs.cu" if pairs else "norm_planes.cu")
    return hopper.Kernel(source, device, dtype, _NORM_THREADS, 0, MAX_FRAMES=_MAX_FRAMES)


def _planes(shape: Sequence[int], device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    (count, height, width, channels), depth = shape, 16 // dtype.itemsize
    return [torch.empty(channels // depth, height, width, depth, device=device, dtype=dtype) for _ in range(count)]


def _addresses(frames: Sequence[Tensor], room: int) -> list[int]:
    if len(frames) > room:
        raise ValueError(f"the kernel takes up to {room} frames at once, not {len(frames)}")
    return [frame.data_ptr() for frame in frames] + [0] * (room - len(frames))


def norm_planes(x: Tensor, gamma: Tensor, gain: Tensor | None) -> list[Tensor]:
    """The normalised, activated frames of a channels-last `x`, in INT8 if there is a `gain`."""
    count, height, width, channels = x.shape
    activated = _planes(x.shape, x.device, x.dtype if gain is None else torch.int8)
    frames = (ctypes.c_void_p * _MAX_FRAMES)(*_addresses(activated, _MAX_FRAMES))
    grid = math.ceil(4 * height * width / _NORM_THREADS), count, 1
    sizes = height * width, channels // 8, int8.run_length(channels) == 32
    norm_kernel(x.device, x.dtype, False)(grid, frames, x.contiguous(), gamma, gain, *sizes)
    return activated


def norm_pairs(x: Tensor, gamma: Tensor, history: Tensor) -> list[Tensor]:
    """Four sums and differences of activated frames for each two of `x`. `history` is two frames, and is updated."""
    count, height, width, channels = x.shape
    terms = _planes((4 * math.ceil(count / 2), height, width, channels), x.device, x.dtype)
    frames = (ctypes.c_void_p * (2 * _MAX_FRAMES))(*_addresses(terms, 2 * _MAX_FRAMES))
    grid = math.ceil(4 * height * width / _NORM_THREADS), 1, 1
    norm_kernel(x.device, x.dtype, True)(
        grid, frames, x.contiguous(), gamma, history, count, height * width, channels // 8
    )
    return terms


def pair_weights(weight: Tensor) -> Tensor:
    """The four 3 x 3 filters that those terms are convolved with, in float32."""
    oldest, middle, newest = weight.float().unbind(2)
    return torch.stack([(oldest + middle + newest) / 2, (oldest - middle + newest) / 2, oldest, newest], 2)


class PackedConv:
    """Weights in the order in which the kernel's shared memory holds them.

    `weight` is [outputs, inputs, 3, 3, 3], with 4 x 2 x 2 for the phases of a doubling, or from `pair_weights`. With
    `steps` it is INT8. `dtype` is that of the sums.
    """

    def __init__(self, weight: Tensor, bias: Tensor, dtype: torch.dtype, steps: Tensor | None = None) -> None:
        self.outputs, self.inputs, self.dtype = len(bias), weight.shape[1], dtype
        self.block, self.doubles, self.depth = block_size(len(bias)), weight.shape[-1] == 2, 16 // weight.itemsize
        self.pairs = weight.shape[2:] == (4, 3, 3)
        self.bias = F.pad(bias, (0, -len(bias) % self.block))
        self.steps = None if steps is None else F.pad(steps, (0, len(self.bias) - len(steps)))
        shape = self.inputs // (2 * self.depth), 2, self.depth, weight.shape[2], weight.shape[-1] ** 2
        weight = F.pad(weight.flatten(1), (0, 0, 0, len(self.bias) - len(weight)))
        # Output channels are shuffled within each 32, so that a thread's accumulators are 8 neighbours.
        weight = weight.reshape(-1, self.block // 32, 4, 4, 2, *shape)
        self.weight = weight.permute(0, 8, 5, 9, 6, 1, 3, 2, 4, 7).contiguous()

    def __call__(
        self,
        window: Sequence[Tensor],
        count: int,
        skip: Tensor | None,
        gamma: Tensor | None,
        gain: Tensor | None,
        keep: bool,
    ) -> tuple[Tensor | None, list[Tensor]]:
        """`count` frames of `conv(window) + bias + skip` if `keep`, and their activation if there is a `gamma`.

        A frame of `window` is [height, width, channels] or planes. A doubling has no history in its window, and its
        `skip` is [frames, 1 or 2, 1 or 2, height, width, channels], by the row and column of the phase.
        """
        first, groups = window[0], math.ceil(self.outputs / 8)
        device, (height, width) = first.device, first.shape[-3:-1]
        zoom, rounds = 2 if self.doubles else 1, math.ceil(count / 2) if self.pairs else count
        shape = count, zoom * height, zoom * width, 8 * groups
        total = first.new_empty(shape, dtype=self.dtype) if keep else None
        activated = [] if gamma is None else _planes(shape, device, self.dtype if gain is None else torch.int8)
        addresses = _addresses(window, 2 * _MAX_FRAMES) + _addresses(activated, _MAX_FRAMES)
        frames = (ctypes.c_void_p * len(addresses))(*addresses)
        tiles = len(self.weight) * zoom**2 * rounds * math.ceil(height / 16) * math.ceil(width / 16)
        grid = min(tiles, torch.cuda.get_device_properties(device).multi_processor_count), 1, 1
        spare = first.new_empty(grid[0], 256, self.block, dtype=torch.float32) if self.pairs else None
        strides = (self.inputs // self.depth, 1) if first.ndim == 3 else (1, height * width)
        skip_phases = math.prod(skip.shape[1:3]) if skip is not None and self.doubles else 1
        tensors = self.weight, self.steps, self.bias, None if skip is None else skip.contiguous(), gamma, gain, total
        sizes = count, height, width, self.inputs // self.depth, groups, *strides, skip_phases
        launch = kernel(device, self.dtype, self.block, self.steps is not None, self.doubles, self.pairs)
        launch(grid, frames, *tensors, spare, *sizes)
        return None if total is None else total[..., : self.outputs], activated
