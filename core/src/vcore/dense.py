"""Exact attention on the fastest kernel that PyTorch has for the device."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from vcore.attention import AttentionBackend, Call, Case

__all__ = ["Dense", "dense_attention"]

_KERNELS = {
    SDPBackend.CUDNN_ATTENTION: ("cuDNN", cuda.can_use_cudnn_attention),
    SDPBackend.FLASH_ATTENTION: ("FlashAttention", cuda.can_use_flash_attention),
    SDPBackend.EFFICIENT_ATTENTION: ("memory-efficient", cuda.can_use_efficient_attention),
}


def _preference(device: torch.device) -> list[SDPBackend]:
    cudnn, flash, efficient = _KERNELS
    # PyTorch's FlashAttention predates Hopper and leaves its matrix units idle.
    first = [cudnn, flash] if torch.cuda.get_device_capability(device) >= (9, 0) else [flash, cudnn]
    return [*first, efficient, SDPBackend.MATH]


def dense_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Unmasked attention on [batch, tokens, heads, head_dim]."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if not q.is_cuda:
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    with sdpa_kernel(_preference(q.device), set_priority=True):
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


class Dense(AttentionBackend):
    def kernel(self, case: Case) -> str:
        if case.device.type != "cuda":
            return f"PyTorch {case.device.type.upper()}"
        frames, height, width = case.geometry.grid
        shape = (1, 1, frames * height * width + case.geometry.text_length, case.geometry.head_dim)
        x = torch.empty(shape, device=case.device, dtype=case.dtype, requires_grad=case.needs_grad)
        order = _preference(case.device)
        with sdpa_kernel(order):
            params = cuda.SDPAParams(x, x, x, None, 0.0, False, False)
            return next((_KERNELS[kernel][0] for kernel in order[:-1] if _KERNELS[kernel][1](params)), "PyTorch math")

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        return dense_attention(q, k, v)
