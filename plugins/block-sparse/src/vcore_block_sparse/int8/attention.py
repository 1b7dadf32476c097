"""Which 8-bit implementation runs, and the calls that backends make."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from vcore.attention import Case, QKNorm
from vcore.errors import VcoreError
from vcore.runtime import Runtime, triton_obstacle
from vcore_block_sparse.dispatch import choose_kernel
from vcore_block_sparse.int8.granules import granule_starts
from vcore_block_sparse.int8.naive import Simulated
from vcore_block_sparse.tiling import Tiling

if TYPE_CHECKING:
    from vcore_block_sparse.int8.quantise import Packed

log = logging.getLogger("vcore")

Precision = Literal["exact", "int8"]


def _choose(wanted: str, device: torch.device, dtype: torch.dtype, head_dim: int) -> str:
    kernel = choose_kernel(wanted, device, dtype, head_dim)
    if head_dim != 128 and wanted == "hopper":
        raise VcoreError(f"the 8-bit hopper kernel takes heads of 128, not {head_dim}")
    return "triton" if head_dim != 128 and kernel == "hopper" else kernel


def int8_obstacle(case: Case, wanted: str) -> str | None:
    """For a backend's `unsupported`."""
    try:
        _choose(wanted, case.device, case.dtype, case.geometry.head_dim)
    except VcoreError as error:
        return str(error)
    return "8-bit attention has no gradients" if case.needs_grad else None


def int8_kernel(case: Case, wanted: str) -> str:
    """For a backend's `kernel`."""
    kernel = _choose(wanted, case.device, case.dtype, case.geometry.head_dim)
    if kernel == "torch" and wanted == "auto" and case.device.type == "cuda":
        why = triton_obstacle(case.device) or "they take 16-bit heads of 64 or 128"
        log.warning(f"8-bit attention runs without its kernels, which is much slower than exact attention: {why}")
    return {"hopper": "Hopper CUDA INT8", "triton": "Triton INT8", "torch": "PyTorch, simulating INT8"}[kernel]


def fast_options(runtime: Runtime) -> Mapping[str, Any] | None:
    """For a backend's `fast`: 8 bits wherever kernels run."""
    return None if choose_kernel("auto", runtime.device, runtime.dtype, 128) == "torch" else {"precision": "int8"}


@dataclass
class _OnKernels:
    packed: "Packed"
    counts: tuple[tuple[int, ...], tuple[int, ...]]
    tiling: Tiling | None
    runtime: Runtime
    on_hopper: bool

    def means(self) -> list[Tensor]:
        from vcore_block_sparse import triton_tiles

        assert self.tiling and self.packed.sums is not None
        sums = self.packed.sums.flatten(2, 3)
        pooled = sums.new_empty(len(sums), self.tiling.tiles, *sums.shape[2:])
        with self.runtime.current():
            triton_tiles.pool(sums, granule_starts(self.counts[1], sums.device), False, pooled)
        return list((pooled / self.tiling.starts.diff()[:, None, None]).to(self.runtime.dtype).chunk(3, 2))

    def attend(self, mask: Tensor | None = None, coarse: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        from vcore_block_sparse.int8 import hopper_attention, triton_attention

        batch, heads, queries, dim = self.packed.q.shape
        out = self.packed.q.new_empty(batch, queries, heads, dim, dtype=self.runtime.dtype)
        mask, coarse, gate = (None if x is None else x.contiguous() for x in (mask, coarse, gate))
        kernels = hopper_attention if self.on_hopper else triton_attention
        with self.runtime.current():
            kernels.attend(self.packed, self.counts, mask, coarse, gate, out)
        return out


def quantised(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    tiling: Tiling | None = None,
    norm: QKNorm | None = None,
    kernel: str = "auto",
    with_means: bool = False,
) -> Simulated | _OnKernels:
    """Inputs of [batch, tokens, heads, head_dim] in 8 bits. The pass that quantises q and k first applies any `norm`.

    The result's `attend(mask, coarse, gate)` takes those of `block_sparse_attention`, in the inputs' precision. Without
    a tiling it takes none, and there may be any number of keys. `with_means`, its `means()` are `pool_tiles` of q, k
    and v before quantising.
    """
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise VcoreError("8-bit attention has no gradients")
    counts = (tiling.counts, tiling.counts) if tiling else ((q.shape[1],), (k.shape[1],))
    kernel, runtime = _choose(kernel, q.device, q.dtype, q.shape[-1]), Runtime(q.device, q.dtype)
    if kernel == "torch":
        q, k = norm(q, k) if norm else (q, k)
        return Simulated(q, k, v, *counts)
    from vcore_block_sparse.int8.quantise import pack

    with runtime.current():
        packed = pack(q, k, v, counts, norm, with_means, on_hopper=kernel == "hopper")
    return _OnKernels(packed, counts, tiling, runtime, kernel == "hopper")


def dense_int8(q: Tensor, k: Tensor, v: Tensor, norm: QKNorm | None = None, kernel: str = "auto") -> Tensor:
    return quantised(q, k, v, None, norm, kernel).attend()
