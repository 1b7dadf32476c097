"""The layers that the DiT and the video decoder share."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.layers import AddNorm, Gate


class AddRMSNorm(AddNorm):
    centred = False


class Gain(nn.Module):
    """An RMS norm's weight, which goes to `AddRMSNorm` as its scale."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self) -> Tensor:
        """Float32 [1, 1, width]."""
        return self.weight.float().view(1, 1, -1)


class SwiGLU(nn.Module):
    """Files hold `gate` and `value` as one layer, and disagree on which half comes first."""

    def __init__(self, width: int, hidden: int, bias: bool) -> None:
        super().__init__()
        self.gate, self.value = nn.Linear(width, hidden, bias), nn.Linear(width, hidden, bias)
        self.gated, self.down = Gate(), nn.Linear(hidden, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gated(self.value(x), self.gate(x)))


def rotation(angles: Tensor, head_dim: int) -> Tensor:
    """`PerHeadNorm`'s rope, for [tokens, n] angles that turn the first n pairs and leave the rest."""
    angles = F.pad(angles, (0, head_dim // 2 - angles.shape[1]))
    return torch.stack([angles.cos(), angles.sin()], -1)
