"""INT8 for the convolutions that follow an RMS norm and SiLU, with scales that need no calibration.

SiLU's result over the norm's gain is no larger than the normalised input, whose mean square is one. A single channel
may still hold all of that, so runs of channels are mixed by a Hadamard matrix, which spreads it over the run. One
fixed range then suits any weights and any picture. The convolution's weights take the inverse of both steps.
"""

import math

import torch
from torch import Tensor

_LEAST_RANGE = 4


def run_length(channels: int) -> int:
    """Up to 192 channels `causal_conv.cu` may rotate them itself, where a thread holds 8 neighbours."""
    return math.gcd(channels, 8 if channels <= 192 else 32)


def gain(gamma: Tensor) -> Tensor:
    """What each activated channel is multiplied by before the rotation."""
    channels, run = len(gamma), run_length(len(gamma))
    # The range holds a pixel that lies in one channel. No pixel at all exceeds the square root of the channels.
    limit = min(max(math.sqrt(channels / run), _LEAST_RANGE), math.sqrt(channels))
    # SiLU's results are mostly positive, and would add up in the matrix's row of ones.
    signs = torch.randint(2, (channels,), generator=torch.Generator().manual_seed(0), device="cpu") * 2 - 1
    return signs.to(gamma.device) * (127 / limit / math.sqrt(run)) / gamma.flatten().abs().clamp_min(1e-6)


def _rotated(x: Tensor) -> Tensor:
    """The last axis times Sylvester's Hadamard matrix in runs. Twice over, that multiplies by the run's length."""
    matrix, pair = x.new_ones(1, 1), x.new_tensor([[1, 1], [1, -1]])
    while len(matrix) < run_length(x.shape[-1]):
        matrix = torch.kron(pair, matrix)
    return (x.unflatten(-1, (-1, len(matrix))) @ matrix).flatten(-2)


def activations(x: Tensor, gain: Tensor) -> Tensor:
    """Channels-last `x` in INT8."""
    return _rotated(x * gain).round_().clamp_(-128, 127).to(torch.int8)


def weights(weight: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs, ...] in INT8 for those activations, and what one unit of each output is worth."""
    rotated = _rotated(weight.movedim(1, -1) / (gain * run_length(len(gain)))).movedim(-1, 1)
    steps = rotated.abs().amax((1, 2, 3, 4), keepdim=True).clamp_min(1e-30) / 127
    return rotated.div_(steps).round_().to(torch.int8), steps.flatten()
