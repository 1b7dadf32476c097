"""CUDA kernels for Hopper GPUs, compiled on first use by the NVRTC library that comes with PyTorch.

A kernel's source is compiled after `prelude.cuh`, which wraps Hopper's instructions. No nvcc or C compiler is needed.
"""

from vcore.hopper.compiler import compile_kernel
from vcore.hopper.driver import Kernel, available, tensor_map

__all__ = ["Kernel", "available", "compile_kernel", "tensor_map"]
