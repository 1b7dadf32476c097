"""The layers that only LTX-2 has. Like the core's, each is plain PyTorch until it is fused."""

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore.dense import dense_attention
from vcore.layers import AddNorm, Fusable, HeadNorm


class AddRMSNorm(AddNorm):
    centred = False


class RotaryNorm(HeadNorm):
    """Each head's two halves turn as pairs, by angles of that head's own. The result has each pair side by side."""

    takes_angles = True

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__(heads, head_dim, 1e-6)
        self.halves, self.first_head = (head_dim,), 0

    def forward(self, x: Tensor, rope: Tensor | None = None) -> Tensor:
        """[batch, tokens, width] to [batch, tokens, heads, head_dim]. `rope` is [tokens, heads, head_dim / 2]."""
        if rope is not None and rope.shape[1] > self.heads:  # This rank has only some of them.
            rope = rope.narrow(1, self.first_head, self.heads)
        if self.on_kernel:
            from vcore_ltx2 import kernels

            return kernels.rotary_norm(x, self.weight, rope, self.heads, self.eps)
        y = F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.eps).unflatten(-1, (self.heads, -1))
        a, b = y.chunk(2, -1)
        if rope is not None:
            cos, sin = rope.cos(), rope.sin()
            a, b = a * cos - b * sin, b * cos + a * sin
        return torch.stack([a, b], -1).flatten(-2).to(x.dtype)

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        from vcore_ltx2 import kernels

        x = torch.zeros(1, 2, self.heads * self.head_dim, device=device, dtype=dtype)
        kernels.rotary_norm(x, x[0, 0], None, self.heads, self.eps)


class PlainAttention(Fusable):
    """All attention but the video's to itself, which is the backend's."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return dense_attention(q, k, v, "auto" if self.on_kernel else "torch")
