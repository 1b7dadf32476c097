"""Which 8-bit implementation runs, and the calls that backends make."""

import functools
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import torch
from torch import Tensor

from vcore.attention import Case, QKNorm
from vcore.errors import VcoreError
from vcore.runtime import Runtime, triton_obstacle
from vcore_block_sparse.dispatch import choose_kernel
from vcore_block_sparse.int8.granules import GRANULE, Runs, granule_starts, run_table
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

    def _result(self) -> tuple[Any, Tensor]:
        """The module with the kernels, and room for what they give."""
        from vcore_block_sparse.int8 import hopper_attention, triton_attention

        batch, heads, queries, dim = self.packed.q.shape
        out = self.packed.q.new_empty(batch, queries, heads, dim, dtype=self.runtime.dtype)
        return hopper_attention if self.on_hopper else triton_attention, out

    def attend(self, mask: Tensor | None = None, coarse: Tensor | None = None, gate: Tensor | None = None) -> Tensor:
        kernels, out = self._result()
        mask, coarse, gate = (None if x is None else x.contiguous() for x in (mask, coarse, gate))
        with self.runtime.current():
            kernels.attend(self.packed, self.counts, mask, coarse, gate, out)
        return out

    def by_frame(self) -> list[Tensor]:
        return self.packed.by_frame(len(self.counts[1]), self.on_hopper)

    def attend_to_cache(self, cache: Sequence[Tensor], seen: Sequence[range]) -> Tensor:
        kernels, out = self._result()
        with self.runtime.current():
            kernels.attend_to_cache(self.packed, cache, seen, out)
        return out


def _quantised(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    counts: tuple[tuple[int, ...], tuple[int, ...]],
    norm: QKNorm | None,
    kernel: str,
    tiling: Tiling | None = None,
    with_means: bool = False,
    table: Callable[[tuple[int, ...], int, torch.device], Runs] = run_table,
) -> Simulated | _OnKernels:
    if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
        raise VcoreError("8-bit attention has no gradients")
    kernel, runtime = _choose(kernel, q.device, q.dtype, q.shape[-1]), Runtime(q.device, q.dtype)
    if kernel == "torch":
        q, k = norm(q, k) if norm else (q, k)
        return Simulated(q, k, v, *counts)
    from vcore_block_sparse.int8.quantise import pack

    with runtime.current():
        query_runs, key_runs = (table(tiles, GRANULE, q.device) for tiles in counts)
        packed = pack(q, k, v, query_runs, key_runs, norm, with_means, on_hopper=kernel == "hopper")
    return _OnKernels(packed, counts, tiling, runtime, kernel == "hopper")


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
    counts = (tiling.counts, tiling.counts) if tiling else ((q.shape[1],), (k.shape[1],))
    return _quantised(q, k, v, counts, norm, kernel, tiling, with_means)


def dense_int8(q: Tensor, k: Tensor, v: Tensor, norm: QKNorm | None = None, kernel: str = "auto") -> Tensor:
    return quantised(q, k, v, None, norm, kernel).attend()


class Int8Cache:
    """A `KVCache` in 8 bits. The frames of one call are quantised together, and never again.

    So they have their own mean key and ranges of values, which suit them however far a stream drifts.
    """

    def __init__(self, frames: int, kernel: str = "auto") -> None:
        self._frames, self._kernel, self._stored = frames, kernel, list[Tensor]()
        self._table = functools.cache(run_table)  # A recorded pass reads these for as long as the cache lasts.

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, norm: QKNorm | None, slots: Sequence[int], seen: Sequence[range]
    ) -> Tensor:
        counts = (q.shape[1],), (k.shape[1] // len(slots),) * len(slots)
        block = _quantised(q, k, v, counts, norm, self._kernel, table=self._table)
        new = block.by_frame()
        self._stored = self._stored or [x.new_empty(*x.shape[:2], self._frames, *x.shape[3:]) for x in new]
        for shift, run in itertools.groupby(range(len(slots)), lambda frame: slots[frame] - frame):
            start, count = (frames := list(run))[0], len(frames)
            for stored, x in zip(self._stored, new, strict=True):
                _words(stored).narrow(2, start + shift, count).copy_(_words(x).narrow(2, start, count))
        return block.attend_to_cache(self._stored, seen)


def _words(x: Tensor) -> Tensor:
    """PyTorch copies a strided tensor an element at a time, which is slow for bytes."""
    return x.view(torch.int64) if x.dtype == torch.int8 else x
