"""Groups of ranks, and the few collectives that vcore needs. A group of one needs no process group."""

import functools
import itertools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from vcore.errors import VcoreError
from vcore.parallel import world_size

__all__ = ["ALONE", "Group", "make_groups", "make_mesh"]

T = TypeVar("T")
# One rank may download a model or write an export while the others wait.
_PATIENCE = timedelta(hours=2)


def shares(total: int, parts: int) -> list[int]:
    """Sizes that differ by at most one, the larger first."""
    return [total // parts + (part < total % parts) for part in range(parts)]


class _Exchange(torch.autograd.Function):
    apply: Any

    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], handle: Any) -> Tensor:
        ctx.back, out = (received, sent, handle), flat.new_empty(sum(received))
        dist.all_to_all_single(out, flat.contiguous(), received, sent, handle)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Exchange.apply(gradient, *ctx.back), None, None, None


class _Sum(torch.autograd.Function):
    apply: Any

    @staticmethod
    def forward(ctx: Any, x: Tensor, handle: Any) -> Tensor:
        ctx.handle, out = handle, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(out, group=handle)
        return out

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _Sum.apply(gradient, ctx.handle), None


@dataclass(frozen=True)
class Group:
    """`rank` is this process's place among `size`. All members must call a method together.

    Gradients are those of the sum of all members' losses. Objects travel over Gloo, and never wait for a GPU.
    """

    rank: int = 0
    size: int = 1
    handle: Any = None

    @property
    def first(self) -> bool:
        return self.rank == 0

    def collect(self, value: T) -> list[T]:
        """Every member's value."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.handle)
        return values

    def collect_on_first(self, value: T) -> list[T]:
        """The same, but empty on the other members."""
        values = [value] * self.size if self.first else []
        if self.size > 1:
            dist.gather_object(value, values or None, group=self.handle, group_dst=0)
        return values

    def by_first(self, work: Callable[[], T]) -> T:
        """The result of work that only the first member does."""
        values = [work() if self.first else None]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.handle, group_src=0)
        return values[0]  # type: ignore[return-value]

    def add_up(self, x: Tensor) -> Tensor:
        """In place, without gradients."""
        if self.size > 1:
            dist.all_reduce(x, group=self.handle)
        return x

    def sum(self, x: Tensor) -> Tensor:
        """With gradients if `x` has them, and otherwise it may be overwritten."""
        return _Sum.apply(x, self.handle) if x.requires_grad and self.size > 1 else self.add_up(x.contiguous())

    def start_exchange(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        """`exchange` beside later work, unless it has gradients. Returns the function that waits for it."""
        if flat.requires_grad or self.size == 1:
            out = self.exchange(flat, sent, received)
            return lambda: out
        out = flat.new_empty(sum(received))
        work = dist.all_to_all_single(out, flat.contiguous(), list(received), list(sent), self.handle, async_op=True)
        return lambda: (work.wait(), out)[1]

    def exchange(self, flat: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        """Each member gets its run of `flat`, and the runs that arrive are joined in the members' order."""
        return _Exchange.apply(flat, list(sent), list(received), self.handle) if self.size > 1 else flat

    def join(self, x: Tensor, sizes: Sequence[int], dim: int = 0) -> Tensor:
        """The members' tensors, which have `sizes` along `dim`, end to end."""
        if self.size == 1:
            return x
        x = x.movedim(dim, 0)
        rest = math.prod(x.shape[1:])
        whole = self.exchange(x.flatten().repeat(self.size), [x.numel()] * self.size, [size * rest for size in sizes])
        return whole.view(sum(sizes), *x.shape[1:]).movedim(0, dim)

    def map(self, work: Callable[[T], Tensor], items: Sequence[T]) -> Iterator[Tensor]:
        """Every member gets each result, in order. Item i is worked on by member i modulo the size."""
        if self.size == 1:
            yield from map(work, items)
            return
        for start in range(0, len(items), self.size):
            own = work(items[start + self.rank]) if start + self.rank < len(items) else None
            found = self.collect(None if own is None else (own.shape, own.dtype, own.device.type))
            assert found[0] is not None
            flat = torch.empty(0, dtype=found[0][1], device=found[0][2]) if own is None else own.flatten()
            sizes = [math.prod(entry[0]) if entry else 0 for entry in found]
            runs = self.join(flat, sizes).split(sizes)
            yield from (run.view(entry[0]) for run, entry in zip(runs, found, strict=True) if entry)


ALONE = Group()


def join(device: str | torch.device | None = None) -> Group:
    """All ranks. On a GPU, each takes the card of its local rank unless `device` names one."""
    if world_size() == 1:
        return ALONE
    if str(device or "auto") in ("auto", "cuda") and torch.cuda.is_available():
        if (local := int(os.environ.get("LOCAL_RANK", 0))) >= torch.cuda.device_count():
            raise VcoreError(f"there are more ranks on this machine than its {torch.cuda.device_count()} GPUs")
        torch.cuda.set_device(local)
    _start()
    return Group(dist.get_rank(), dist.get_world_size(), dist.group.WORLD)


def _start() -> None:
    if not dist.is_initialized():
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        alone: dict[str, Any] = (
            {"store": torch._C._distributed_c10d.HashStore(), "rank": 0, "world_size": 1} if world_size() == 1 else {}
        )
        dist.init_process_group(backend, timeout=_PATIENCE, **alone)


@functools.cache
def make_mesh(device_type: str, *sizes: int) -> DeviceMesh:
    """All ranks, with neighbours along the last dimension. This starts a process group even for one rank."""
    _start()
    return init_device_mesh(device_type, sizes, mesh_dim_names=tuple(map(str, range(len(sizes)))))


def make_groups(device_type: str, *sizes: int) -> list[Group]:
    """This rank's group along each dimension of such a mesh."""
    real, dims = [size for size in sizes if size > 1], itertools.count()
    handles = [make_mesh(device_type, *real).get_group(next(dims)) if size > 1 else None for size in sizes]
    return [Group(handle.rank(), handle.size(), handle) if handle else ALONE for handle in handles]
