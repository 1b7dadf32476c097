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


def rotation(angles: Tensor, head_dim: int) -> tuple[Tensor, Tensor]:
    """`PerHeadNorm`'s rope and order, for [tokens, n] angles that turn channel i with i + n and leave the rest."""
    turned, channels = angles.shape[1], torch.arange(head_dim, dtype=torch.int32, device=angles.device)
    order = torch.cat([channels[: 2 * turned].view(2, turned).T.flatten(), channels[2 * turned :]])
    angles = F.pad(angles, (0, head_dim // 2 - turned))
    return torch.stack([angles.cos(), angles.sin()], -1), order
