"""CUDA kernels for Hopper GPUs, compiled on first use by the NVRTC library that comes with PyTorch.

A kernel's source is compiled after `prelude.cuh`, which wraps Hopper's instructions. No nvcc or C compiler is needed.
It may include files that lie beside it, and this package's `tiles.cuh` and `attention.cuh`.
"""

from vcore.hopper.attention import attend_resources, by_token, token_source
from vcore.hopper.compiler import compile_kernel
from vcore.hopper.driver import Kernel, available, tensor_map

__all__ = ["Kernel", "attend_resources", "available", "by_token", "compile_kernel", "tensor_map", "token_source"]
