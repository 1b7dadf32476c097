"""The VAE's layers, on channels-last frames: [frames, height, width, channels]. They have no gradients.

All but attention are causal and take their statistics frame by frame. So a chunk can pass through them in runs of
frames, with a `History` that carries the last two frames of each convolution's input from one run to the next.
"""

import itertools
from collections.abc import Callable
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

History = dict[nn.Module, Tensor]

# Past this, cuDNN's fast kernels cannot index a tensor.
MAX_ELEMENTS = 2**31 - 1


def to_channels_last(module: nn.Module) -> None:
    """Lay the weights out as the frames are, or cuDNN would convert them in every call."""
    for parameter in module.parameters():
        if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(parameter.ndim):
            parameter.data = parameter.data.contiguous(memory_format=layout)


def _in_pieces(convolve: Callable[[Tensor], Tensor], x: Tensor, outputs: int, span: int = 1, stride: int = 1) -> Tensor:
    """`convolve(x)`, by several calls if a tensor would be too large. An output frame reads `span` input frames."""
    frames, height, width, inputs = x.shape
    most = max(MAX_ELEMENTS // (height * width * max(inputs, outputs)), span)
    if frames <= most:
        return convolve(x)
    step = ((most - span) // stride + 1) * stride
    return torch.cat([convolve(x[start : start + most]) for start in range(0, frames - span + 1, step)])


class GroupNorm(nn.Module):
    """Statistics for each frame. PyTorch's own would flip the layout there and back, and run one block per group."""

    def __init__(self, groups: int, channels: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        # Summing down the columns reads memory in order. The rest is small, and float64 keeps the variance exact.
        columns = x.sum(1, dtype=torch.float32), torch.linalg.vector_norm(x, dim=1, dtype=torch.float32).square_()
        mean, square = (
            total.sum(1, dtype=torch.float64).view(len(x), self.groups, -1).mean(2, True) / (x.shape[1] * x.shape[2])
            for total in columns
        )
        scale = self.weight.view(self.groups, -1) * ((square - mean**2).clamp_min(0) + 1e-5).rsqrt()
        shift = self.bias.view(self.groups, -1) - mean * scale
        scale, shift = (table.float().view(len(x), 1, 1, -1) for table in (scale, shift))
        return torch.addcmul(shift, x, scale, out=x.new_empty(x.shape) if out is None else out)


class CausalConv(nn.Module):
    """3 x 3 x 3. With a stride of 2, every run but a chunk's last must have an even number of frames."""

    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, 3, stride, (0, 1, 1))

    def _convolve(self, window: Tensor) -> Tensor:
        conv, planes = self.conv, window[None].movedim(-1, 1)
        if not (spare := -conv.out_channels % 8):
            return conv(planes)[0].movedim(0, -1)
        # Tensor cores want channels in eights, and the decoder ends with three.
        weight = F.pad(conv.weight.flatten(1), (0, 0, 0, spare)).unflatten(1, conv.weight.shape[1:])
        y = F.conv3d(planes, weight.contiguous(memory_format=torch.channels_last_3d), None, conv.stride, conv.padding)
        return y[0].movedim(0, -1)[..., :-spare] + cast(Tensor, conv.bias)

    def forward(self, x: Tensor, history: History, norm: GroupNorm | None = None) -> Tensor:
        """The convolution of `x`, or of `silu(norm(x))`, which is written straight behind the frames before it."""
        window = x.new_empty(len(x) + 2, *x.shape[1:])
        window[:2] = history.pop(self, 0)
        if norm is None:
            window[2:] = x
        else:
            F.silu(norm(x, window[2:]), inplace=True)
        history[self] = window[-2:].clone()
        return _in_pieces(self._convolve, window, self.conv.out_channels, 3, self.conv.stride[0])


class FrameConv(nn.Module):
    """3 x 3, on each frame."""

    def __init__(self, channels: int, stride: int, padding: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride, padding)

    def convolve(self, x: Tensor) -> Tensor:
        return _in_pieces(lambda run: self.conv(run.movedim(-1, 1)).movedim(1, -1), x, self.conv.out_channels)


class Pointwise(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv3d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.conv.weight.flatten(1), self.conv.bias)


class ResBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = GroupNorm(groups, inputs), CausalConv(inputs, outputs)
        self.norm2, self.conv2 = GroupNorm(groups, outputs), CausalConv(outputs, outputs)
        self.nin_shortcut = Pointwise(inputs, outputs) if inputs != outputs else None

    def forward(self, x: Tensor, history: History) -> Tensor:
        y = self.conv2(self.conv1(x, history, self.norm1), history, self.norm2)
        return y.add_(x if self.nin_shortcut is None else self.nin_shortcut(x))


def res_blocks(inputs: int, outputs: int, count: int, groups: int) -> nn.ModuleList:
    return nn.ModuleList(ResBlock(a, b, groups) for a, b in itertools.pairwise([inputs] + [outputs] * count))


class Attention(nn.Module):
    """One causal head over every position of a chunk."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.norm = GroupNorm(groups, channels)
        self.q, self.k, self.v, self.proj_out = (Pointwise(channels, channels) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        # The head is too wide for FlashAttention. With four axes and no mask, the memory-efficient kernel takes it.
        h = self.norm(x).view(1, 1, -1, x.shape[-1])
        read = F.scaled_dot_product_attention(self.q(h), self.k(h), self.v(h), is_causal=True)
        return x + self.proj_out(read).view(x.shape)


class Middle(nn.Module):
    """Takes a whole chunk."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.block_1, self.block_2 = ResBlock(channels, channels, groups), ResBlock(channels, channels, groups)
        self.attn_1 = Attention(channels, groups)

    def forward(self, x: Tensor) -> Tensor:
        return self.block_2(self.attn_1(self.block_1(x, {})), {})
