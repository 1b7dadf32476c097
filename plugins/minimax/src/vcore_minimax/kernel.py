"""The kernel behind `SwiGLU`."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048


@triton.jit
def _swiglu(gate_ptr, value_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_ptr + at, at < count, 0.0).to(tl.float32)
    value = tl.load(value_ptr + at, at < count, 0.0).to(tl.float32)
    tl.store(gate_ptr + at, gate * tl.sigmoid(gate) * value, at < count)


def swiglu_(gate: Tensor, value: Tensor) -> Tensor:
    """`silu(gate) * value` in one pass, written over `gate`."""
    gate = gate.contiguous()
    _swiglu[(triton.cdiv(gate.numel(), _BLOCK),)](
        gate, value.contiguous(), gate.numel(), _BLOCK, num_warps=8, enable_fp_fusion=True
    )
    return gate
