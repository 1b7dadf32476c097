"""TAEHV's decoder for inference: `NaiveDecoder`'s result, a few frames at a time and in fewer passes over memory.

Activations are [frames, h, w, channels] throughout, which is the order that tensor cores read.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.decoding import exact_convolutions
from vcore_enhance.taehv.layout import BLOCKS, FIRST, GROW, LAST, LEVELS, NARROW, Layout

__all__ = ["TinyDecoder"]

# Latent positions in one pass: three frames at 480 x 832. That fills a large GPU, and bounds the memory.
POSITIONS = 20_000
# cuDNN's fast kernels need channels in multiples of this.
_ALIGNMENT = 8
# After nearest upsampling, the three taps of an even row fall on two source rows as (0 | 1, 2), and an odd row's as
# (0, 1 | 2). Indexed by [parity, source row, tap].
_TAPS = (((1, 0, 0), (0, 1, 1)), ((1, 1, 0), (0, 0, 1)))


def _copy(target: Tensor, source: Tensor) -> None:
    """A strided copy moves one element at a time, so it is given elements of 16 bytes."""
    if source.shape[-1] * source.itemsize % 16 == 0:
        target, source = target.view(torch.complex128), source.view(torch.complex128)
    target.copy_(source)


def _fold(grow: Tensor, narrow: Tensor) -> Tensor:
    """The kernel of an `Upsample`, whose outputs run over new frames, parities of row and column, and channels."""
    taps, grow = narrow.new_tensor(_TAPS), grow.flatten(1).unflatten(0, (-1, narrow.shape[1]))
    narrow = torch.einsum("ayr,bxc,omrc->abomyx", taps, taps, narrow)
    return torch.einsum("abomyx,gmi->gaboiyx", narrow, grow).flatten(0, 3)


class Convolution(nn.Module):
    """With padding 1, and its residual and ReLU in the same kernel."""

    def __init__(self, inputs: int, outputs: int, size: int = 3, relu: bool = True) -> None:
        super().__init__()
        self.weight, self.bias = (
            nn.Parameter(torch.empty(outputs, inputs, size, size)),
            nn.Parameter(torch.empty(outputs)),
        )
        self.relu = relu

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x, residual = x.permute(0, 3, 1, 2), None if residual is None else residual.permute(0, 3, 1, 2)
        geometry = (1, 1), (1, 1), (1, 1), 1
        if not (self.relu and x.is_cuda and torch.version.cuda):
            y = F.conv2d(x, self.weight, self.bias, *geometry)
            y = y if residual is None else y.add_(residual)
            y = y.relu_() if self.relu else y
        elif residual is None:
            y = torch.cudnn_convolution_relu(x, self.weight, self.bias, *geometry)
        else:
            y = torch.cudnn_convolution_add_relu(x, self.weight, residual, 1, self.bias, *geometry)
        return y.permute(0, 2, 3, 1).contiguous()


class MemoryBlock(nn.Module):
    """Sees each frame beside the one before, which for a pass's first frame waits in `cache`."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.ModuleList(Convolution(inputs, width) for inputs in (2 * width, width, width))

    def forward(self, x: Tensor, cache: dict[Any, Any], key: int) -> Tensor:
        both = x.new_empty(*x.shape[:-1], 2 * x.shape[-1])
        now, before = both.chunk(2, -1)
        _copy(now, x)
        _copy(before[1:], x[:-1])
        _copy(before[0], cache[key] if key in cache else torch.zeros_like(x[0]))
        cache[key] = x[-1].clone()
        return self.conv[2](self.conv[1](self.conv[0](both)), x)


class Upsample(nn.Module):
    """A file's upsampling, 1 x 1 convolution and 3 x 3 convolution, with nothing nonlinear between them.

    Together they are one 2 x 2 convolution of the small frame for each new frame and parity of row and column. That is
    under half the arithmetic, and nothing wide is written at the large size.
    """

    def __init__(self, inputs: int, outputs: int, growth: int, relu: bool) -> None:
        super().__init__()
        self.conv, self.growth = Convolution(inputs, 4 * growth * outputs, 2, relu), growth

    def forward(self, x: Tensor) -> Tensor:
        (frames, height, width, _), y = x.shape, self.conv(x).unflatten(-1, (self.growth, 2, 2, -1))
        frame, row, column, copy, odd_row, odd_column, _ = y.stride()
        shape = frames, self.growth, height, 2, width, 2, y.shape[-1]
        # Output i of the convolution covers the rows i - 1 and i, so an odd row takes the next one.
        _copy(
            large := x.new_empty(shape),
            y.as_strided(shape, (frame, copy, row, odd_row + row, column, odd_column + column, 1)),
        )
        return large.view(frames * self.growth, 2 * height, 2 * width, -1)


class TinyDecoder(nn.Module):
    """Implements `vcore.decoding.Decoder`."""

    tileable = True

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, widths, outputs = layout, layout.widths, 3 * layout.patch**2
        self.first = Convolution(layout.channels, widths[0])
        self.blocks = nn.ModuleList(MemoryBlock(width) for width in widths[:-1] for _ in range(BLOCKS))
        self.upsamples = nn.ModuleList(
            Upsample(widths[level], widths[level + 1], growth, relu=level == len(LEVELS) - 1)
            for level, growth in enumerate(layout.growth)
        )
        self.last = Convolution(widths[-1], outputs + -outputs % _ALIGNMENT, relu=False)

    def load(self, tensors: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> "TinyDecoder":
        """From the state of a `NaiveDecoder`."""

        def stored(name: str) -> Tensor:
            return tensors[f"decoder.{name}"].float()

        names = {"first": f"{FIRST}"} | {
            f"blocks.{BLOCKS * level + block}.conv.{conv}": f"{start + block}.conv.{2 * conv}"
            for level, start in enumerate(LEVELS)
            for block in range(BLOCKS)
            for conv in range(3)
        }
        state = {f"{ours}.{x}": stored(f"{theirs}.{x}") for ours, theirs in names.items() for x in ("weight", "bias")}
        for level, start in enumerate(LEVELS):
            weight = _fold(stored(f"{start + GROW}.conv.weight"), stored(f"{start + NARROW}.weight"))
            state[f"upsamples.{level}.conv.weight"] = weight
            state[f"upsamples.{level}.conv.bias"] = torch.zeros(len(weight))
        # The file's pixels run from 0 to 1, and a decoder's from -1 to 1.
        weight, bias = 2 * stored(f"{LAST}.weight"), 2 * stored(f"{LAST}.bias") - 1
        spare = len(self.last.bias) - len(bias)
        state |= {"last.weight": F.pad(weight, (0,) * 7 + (spare,)), "last.bias": F.pad(bias, (0, spare))}
        state = {name: x.to(memory_format=torch.channels_last) if x.ndim == 4 else x for name, x in state.items()}
        self.load_state_dict(state, assign=True)
        return self.requires_grad_(False).to(device, dtype).eval()

    def forward(self, latents: Tensor, cache: dict[Any, Any]) -> Tensor:
        """Latents [channels, frames, h, w] to `time_stride` times as many frames of [height, width, 3]."""
        x = self.first((3 * torch.tanh(latents.movedim(0, -1) / 3)).to(self.first.weight.dtype).contiguous())
        for level, upsample in enumerate(self.upsamples):
            for number in range(BLOCKS * level, BLOCKS * (level + 1)):
                x = self.blocks[number](x, cache, number)
            x = upsample(x)
        (frames, height, width, _), patch = x.shape, self.layout.patch
        pixels = self.last(x)[..., : 3 * patch**2].unflatten(-1, (3, patch, patch))
        return pixels.permute(0, 1, 4, 2, 5, 3).reshape(frames, height * patch, width * patch, 3).contiguous()

    def decode(self, latents: Tensor, cache: dict[Any, Any]) -> Iterator[Tensor]:
        for chunk in latents[0].split(frames_a_pass(latents.shape[-2] * latents.shape[-1]), 1):
            # A clip's first latent frame stands for a single frame.
            surplus = 0 if cache else self.layout.time_stride - 1
            with exact_convolutions():
                pixels = self(chunk, cache)
            yield pixels[surplus:]


def frames_a_pass(positions: int) -> int:
    return max(POSITIONS // positions, 1)
