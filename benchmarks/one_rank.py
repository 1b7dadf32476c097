"""One rank's part of MiniMax-H3's forward among 4 and 8, on one card under torch's fake process group.

Nothing travels. Each collective is counted, and fills its result from what this rank would have sent.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.harness import GIB, Bench, Row
from benchmarks.scaling import Split, run
from vcore.parallel.groups import make_mesh

_DONE = SimpleNamespace(wait=lambda: None)


@contextmanager
def first_of(ranks: int) -> Iterator[list[float]]:
    """Yields the list that gets the bytes that the rank sends in each collective, as a ring would send them."""
    sent: list[float] = []

    def all_reduce(x: Tensor, group: Any) -> None:
        sent.append(2 * x.nbytes * (1 - 1 / group.size()))

    def all_to_all(out: Tensor, x: Tensor, received: Any, sizes: Any, group: Any, async_op: bool = False) -> Any:
        sent.append(sum(sizes[1:]) * x.itemsize)
        count = min(len(out), len(x))
        out[:count], out[count:] = x[:count], 0
        return _DONE

    def all_gather(out: Tensor, x: Tensor, group: Any, async_op: bool = False) -> None:
        sent.append(out.nbytes - x.nbytes)
        out.view(group.size(), -1)[1:] = x  # FSDP's input is the first rank's part of its output already.

    stand_ins = {"all_reduce": all_reduce, "all_to_all_single": all_to_all}
    stand_ins |= {name: all_gather for name in ("all_gather_into_tensor", "all_gather_single") if hasattr(dist, name)}
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    with ExitStack() as stack:
        stack.callback(make_mesh.cache_clear)
        stack.callback(dist.destroy_process_group)
        stack.enter_context(mock.patch.dict(os.environ, RANK="0", WORLD_SIZE=str(ranks)))
        stack.enter_context(mock.patch.multiple(dist, **stand_ins))
        yield sent


def _released(figures: dict[str, float]) -> dict[str, float]:
    gc.collect()
    torch.cuda.empty_cache()
    return figures


def measure(bench: Bench) -> Iterator[Row]:
    """Each peer is one card's figure over the number of ranks."""
    alone = _released(run(Split()))
    yield Row("One card: forward", "s", alone["seconds"])
    yield Row("One card: peak memory", "GiB", alone["peak"])
    cases = sorted(((ranks, split) for ranks in (4, 8) for split in Split.of(ranks)), key=lambda case: case[1].sharded)
    for ranks, split in cases:
        with first_of(ranks) as sent:
            figures, title = _released(run(split, sent.clear)), f"A rank of {ranks}, {split}"
        share = alone["weights"] / ranks
        yield Row(f"{title}: compute", "s", figures["seconds"], alone["seconds"] / ranks)
        yield Row(f"{title}: weights", "GiB", figures["weights"], share, 1 / 1.15 if split.tp_size == ranks else None)
        yield Row(f"{title}: peak memory", "GiB", figures["peak"])
        yield Row(f"{title}: sent", "GiB", sum(sent) / GIB)
