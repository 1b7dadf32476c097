"""Which implementation runs."""

import logging
from collections.abc import Sequence
from typing import Literal

import torch

from vcore import hopper
from vcore.attention import Case
from vcore.errors import VcoreError
from vcore.runtime import triton_obstacle
from vcore_block_sparse.tiling import check_tile

log = logging.getLogger("vcore")

KernelChoice = Literal["auto", "hopper", "triton", "torch"]


@torch.compiler.assume_constant_result
def choose_kernel(wanted: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    """The fastest of "hopper", "triton" and "torch" that can run. A named one that cannot is an error.

    "hopper" has CUDA kernels for the attention, and Triton's for pooling and selection.
    """
    if wanted not in ("auto", "hopper", "triton", "torch"):
        raise VcoreError(f"kernel must be auto, hopper, triton or torch, not {wanted!r}")
    half = dtype in (torch.bfloat16, torch.float16)
    if wanted == "torch" or (wanted == "auto" and not (half and device.type == "cuda")):
        return "torch"
    why = triton_obstacle(device) if head_dim in (64, 128) else f"they take heads of 64 or 128, not {head_dim}"
    fastest = "torch" if why else "hopper" if half and hopper.available(device) else "triton"
    if wanted == "auto":
        return fastest
    if why or (wanted == "hopper" and fastest != "hopper"):
        raise VcoreError(f"the {wanted} kernels cannot run: {why or 'they need a Hopper GPU and 16-bit inputs'}")
    return wanted


def kernel_name(case: Case, wanted: str) -> str:
    """For a backend's `kernel`."""
    names = {"hopper": "Hopper CUDA", "triton": "Triton", "torch": "sparse PyTorch"}
    kernel = choose_kernel(wanted, case.device, case.dtype, case.geometry.head_dim)
    if wanted == "auto" and case.device.type == "cuda" and (why := triton_obstacle(case.device)):
        log.warning(f"sparse attention runs without its kernels, which is much slower: {why}")
    return names[kernel]


def obstacle(case: Case, tile: Sequence[int], wanted: str) -> str | None:
    """For a backend's `unsupported`."""
    try:
        check_tile(case.geometry.grid, tile)
        kernel_name(case, wanted)
    except VcoreError as error:
        return str(error)
    return None
