"""Packs weights for `causal_conv.cu`, and launches it."""

import ctypes
import functools
import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore import hopper

SOURCE = Path(__file__).with_name("causal_conv.cu")
_MAX_FRAMES = 8


def block_size(weight: Tensor) -> int | None:
    """How many output channels the kernel would compute at once, or None for a convolution that it cannot do."""
    outputs, inputs, *size = weight.shape
    if size != [3, 3, 3] or inputs % 16:
        return None
    if outputs % 96 == 0:
        return 192 if outputs == 192 else 96
    return 32 if outputs <= 16 and inputs % 96 == 0 else None


@functools.cache
def kernel(device: torch.device, dtype: torch.dtype, block: int) -> hopper.Kernel:
    return hopper.Kernel(SOURCE, device, dtype, 384, 227 << 10, BLOCK=block, MAX_FRAMES=_MAX_FRAMES)


class PackedConv:
    """Weights in the order in which the kernel's shared memory holds them."""

    def __init__(self, weight: Tensor, bias: Tensor, block: int) -> None:
        self.block, self.outputs, self.inputs = block, len(bias), weight.shape[1]
        self.bias = F.pad(bias, (0, -len(bias) % block))
        weight = F.pad(weight.flatten(1), (0, 0, 0, len(self.bias) - len(weight)))
        # Output channels are shuffled within each 32, so that a thread's accumulators are 8 neighbours.
        weight = weight.reshape(-1, block // 32, 4, 4, 2, self.inputs // 16, 2, 8, 3, 9)
        self.weight = weight.permute(0, 8, 5, 9, 6, 1, 3, 2, 4, 7).contiguous()

    def __call__(
        self, window: Sequence[Tensor], skip: Tensor | None, gamma: Tensor | None, keep: bool
    ) -> tuple[Tensor | None, list[Tensor]]:
        """The sum `conv(window) + bias + skip` if `keep`, and its normalised, activated frames if there is a `gamma`.

        A frame of `window` is [height, width, channels], or [channels / 8, height, width, 8] as the activated ones are.
        """
        first, count, groups = window[0], len(window) - 2, math.ceil(self.outputs / 8)
        if count > _MAX_FRAMES:
            raise ValueError(f"the kernel takes up to {_MAX_FRAMES} frames at once, not {count}")
        height, width = first.shape[-3:-1]
        strides = (self.inputs // 8, 1) if first.ndim == 3 else (1, height * width)
        total = first.new_empty(count, height, width, 8 * groups) if keep else None
        activated = [] if gamma is None else [first.new_empty(groups, height, width, 8) for _ in range(count)]
        frames = (ctypes.c_void_p * (2 * _MAX_FRAMES + 2))(*(frame.data_ptr() for frame in window))
        for index, frame in enumerate(activated, _MAX_FRAMES + 2):
            frames[index] = frame.data_ptr()
        tiles = len(self.weight) * count * math.ceil(height / 16) * math.ceil(width / 16)
        grid = min(tiles, torch.cuda.get_device_properties(first.device).multi_processor_count), 1, 1
        sizes = count, height, width, self.inputs // 8, groups, *strides
        kernel(first.device, first.dtype, self.block)(grid, frames, self.weight, self.bias, skip, gamma, total, *sizes)
        return None if total is None else total[..., : self.outputs], activated
