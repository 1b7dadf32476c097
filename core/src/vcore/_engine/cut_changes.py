"""What LoRAs do to a rank's slices under tensor parallelism."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vcore.lora._methods import DoRA
from vcore.parallel.cuts import Cut
from vcore.transform import Change


@dataclass(frozen=True, kw_only=True)
class _Taken(Change):
    """The rows `taken` of a change that does not depend on the base, worked out whole and then cut."""

    whole: Change
    taken: range
    cut: Cut

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + len(self.taken))

    def add_to(self, rows: Tensor, base: Tensor) -> None:
        added = rows.new_zeros(self.whole.rows.stop - self.whole.row, self.cut.shape[1])
        self.whole.add_to(added, added)
        rows.add_(self.cut.columns(added[self.taken.start : self.taken.stop]))


@dataclass(frozen=True, kw_only=True)
class _Rescaled(Change):
    """A DoRA whose lengths span the ranks' slices. `up` holds what they multiply its rows or its columns by."""

    direction: Change

    @property
    def rows(self) -> slice:
        return self.direction.rows

    def add_to(self, rows: Tensor, base: Tensor) -> None:
        self.direction.add_to(changed := base.to(rows, copy=True), base)
        rows.add_(changed.mul_(self.up.to(rows)).sub_(base), alpha=self.scale)


def cut_change(change: Change, cut: Cut, read: Callable[[], Tensor]) -> Iterator[Change]:
    """What a change does to a slice. `read` gives the whole parameter in float32, which only a DoRA needs."""
    overlaps = list(cut.overlaps(change.row, change.rows.stop - change.row))
    if isinstance(change, DoRA):
        base, lengths = read()[change.rows], change.up.flatten(1)
        change.direction.add_to(changed := base.clone(), base)
        by_column = lengths.shape[1] > 1
        norms = torch.linalg.vector_norm(changed, dim=int(not by_column), keepdim=True).clamp_min(1e-12)
        factors = lengths.to(norms) / norms
        for (row, run), direction in zip(overlaps, cut_change(change.direction, cut, read), strict=True):
            own = cut.columns(factors) if by_column else factors[run.start : run.stop]
            yield _Rescaled(change.name, row, own, None, change.scale, direction=direction)
        return
    for row, run in overlaps:
        up = change.up[run.start : run.stop]
        if type(change) is not Change:
            yield _Taken(change.name, row, torch.empty(0), None, 1, whole=change, taken=run, cut=cut)
        elif change.down is None:
            yield replace(change, row=row, up=cut.columns(up))
        else:
            yield replace(change, row=row, up=up, down=cut.columns(change.down))


def cut_changes(changes: Sequence[Change], cuts: dict[str, Cut], read: Callable[[str], Tensor]) -> list[Change]:
    def own(change: Change) -> Iterator[Change] | list[Change]:
        return cut_change(change, cuts[change.name], lambda: read(change.name)) if change.name in cuts else [change]

    return [x for change in changes for x in own(change)]
