"""Exact attention on the fastest kernel for the device: PyTorch's, or for inference on Hopper our own."""

import functools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel

from vcore import hopper
from vcore.attention import AttentionBackend, Call, Case
from vcore.hopper import attention as on_hopper
from vcore.options import Options

__all__ = ["Dense", "DenseOptions", "dense_attention"]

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


@functools.cache
def _settle_default(device: torch.device) -> None:
    """PyTorch orders its kernels at its first choice, and leaving `sdpa_kernel` would undo that for all other code."""
    x = torch.empty(1, 1, 8, 8, device=device)
    torch._fused_sdp_choice(x, x, x)


def _suits_hopper(device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
    return dtype in (torch.bfloat16, torch.float16) and head_dim == 128 and hopper.available(device)


def dense_attention(q: Tensor, k: Tensor, v: Tensor, kernel: str = "auto") -> Tensor:
    """Unmasked attention on [batch, tokens, heads, head_dim], to any number of keys. `kernel` may be "torch"."""
    traced = torch.compiler.is_compiling() or (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
    shape = len(q), max(k.shape[1], 1), *q.shape[2:]
    alike = all((x.shape, x.dtype, x.device) == (shape, q.dtype, q.device) for x in (k, v))
    if kernel == "auto" and not traced and alike and q.numel() and _suits_hopper(q.device, q.dtype, q.shape[-1]):
        return on_hopper.dense(q, k, v)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    if not q.is_cuda or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    _settle_default(q.device)
    with sdpa_kernel(_preference(q.device), set_priority=True):
        return F.scaled_dot_product_attention(q, k, v).transpose(1, 2)


class DenseOptions(Options):
    kernel: Literal["auto", "torch"] = "auto"


class Dense(AttentionBackend):
    options_type = DenseOptions
    options: DenseOptions
    reads_hidden = False
    steady = in_rounds = True

    def _on_hopper(self, device: torch.device, dtype: torch.dtype, head_dim: int) -> bool:
        return self.options.kernel == "auto" and _suits_hopper(device, dtype, head_dim)

    def warm_up(self, heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        if self._on_hopper(device, dtype, head_dim):
            on_hopper.dense_kernel(device, dtype, head_dim)

    def kernel(self, case: Case) -> str:
        if not case.needs_grad and self._on_hopper(case.device, case.dtype, case.geometry.head_dim):
            return "Hopper CUDA"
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
        return dense_attention(q, k, v, self.options.kernel)
