"""A rank's slice of a parameter under tensor parallelism.

Slices are plain tensors, so that kernels and quantisers take them as they take whole weights. A fused projection's
slice has a run of rows for each of its parts.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from vcore.parallel.groups import Group

__all__ = ["Cut", "cut_of", "with_cut"]

T = TypeVar("T", bound=Tensor | nn.Module)


@dataclass(frozen=True)
class Cut:
    """The whole tensor has `shape`. `spans` holds each rank's runs along `dim`, which it keeps end to end."""

    shape: tuple[int, ...]
    dim: int
    spans: tuple[tuple[range, ...], ...]
    group: Group

    @property
    def own(self) -> tuple[range, ...]:
        return self.spans[self.group.rank]

    @property
    def sizes(self) -> list[int]:
        return [sum(map(len, runs)) for runs in self.spans]

    def overlaps(self, first: int, count: int) -> Iterator[tuple[int, range]]:
        """Of `count` rows from `first` on, the slice's runs: each one's place in it, and among those rows."""
        runs = self.own if self.dim == 0 else (range(self.shape[0]),)
        for run, place in zip(runs, itertools.accumulate(map(len, runs), initial=0), strict=False):
            if shared := range(max(run.start, first), min(run.stop, first + count)):
                yield place + shared.start - run.start, range(shared.start - first, shared.stop - first)

    def columns(self, x: Tensor) -> Tensor:
        """The slice's columns of a matrix with any number of rows."""
        return self.take(x) if self.dim else x

    def take(self, whole: Tensor) -> Tensor:
        return torch.cat([whole.narrow(self.dim, run.start, len(run)) for run in self.own], self.dim)

    def gather(self, own: Tensor) -> Tensor:
        """Undo `take`. All ranks must ask."""
        runs = [run for each in self.spans for run in each]
        parts = self.group.join(own, self.sizes, self.dim).split(list(map(len, runs)), self.dim)
        return torch.cat([parts[at] for at in sorted(range(len(runs)), key=lambda at: runs[at].start)], self.dim)


def cut_of(tensor: Tensor | nn.Module) -> Cut | None:
    """None unless it is a slice."""
    return getattr(tensor, "_cut", None)


def with_cut(tensor: T, cut: Cut | None) -> T:
    """Mark a tensor as that slice, or a layer that keeps one in a form of its own."""
    if cut:
        vars(tensor)["_cut"] = cut
    return tensor
