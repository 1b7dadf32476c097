"""One table between a module's tensor names and a checkpoint's, which serves both directions."""

import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from vcore.parallel.cuts import Cut, cut_of

__all__ = ["NameMap", "Piece", "Rule"]

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Rule:
    """Pairs dotted prefixes. `{x}` stands for one segment, and whatever follows the prefix is kept.

    Several stored names fuse into one of ours, along the first dimension, in the proportions `shares` (equal by
    default). Several of ours split one stored tensor likewise, by their own sizes.
    """

    ours: str | tuple[str, ...]
    stored: str | tuple[str, ...]
    shares: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        ours, stored = _several(self.ours), _several(self.stored)
        if min(len(ours), len(stored)) != 1 or len(self.shares) not in (0, len(stored)):
            raise ValueError(f"a rule has one name on one side, and a share for each stored name or none: {self}")


@dataclass(frozen=True)
class Piece:
    """`rows` rows that lie at `our_row` of our tensor and at `stored_row` of the stored one."""

    ours: str
    stored: str
    stored_shape: Shape
    rows: int
    our_row: int = 0
    stored_row: int = 0

    def within(self, cut: Cut | None) -> list["Piece"]:
        """The rows of it that a rank's slice has, at their places there."""
        runs = cut.overlaps(self.our_row, self.rows) if cut else [(self.our_row, range(self.rows))]
        return [replace(self, rows=len(run), our_row=row, stored_row=self.stored_row + run.start) for row, run in runs]


def _several(names: str | tuple[str, ...]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else names


def _pattern(prefix: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\\{(\w+)\\\}", r"(?P<\1>[^.]+)", re.escape(prefix)) + r"(?P<_rest>\..*|)")


def _rows(shape: Shape) -> int:
    return shape[0] if shape else 1


class NameMap:
    """The first rule that matches applies; a name that none matches is the same on both sides.

    `unused` holds glob patterns of stored tensors that the module is known not to need.
    """

    def __init__(self, *rules: Rule, unused: Sequence[str] = ()) -> None:
        self._rules = [(_pattern(prefix), rule) for rule in rules for prefix in _several(rule.ours)]
        self._unused = tuple(unused)

    def is_unused(self, stored: str) -> bool:
        return any(fnmatchcase(stored, pattern) for pattern in self._unused)

    def _pieces(self, name: str, shapes: Mapping[str, Shape]) -> Iterator[Piece]:
        shape = shapes[name]
        for pattern, rule in self._rules:
            if match := pattern.fullmatch(name):
                fields = match.groupdict()
                ours, stored = (
                    [prefix.format_map(fields) + fields["_rest"] for prefix in _several(side)]
                    for side in (rule.ours, rule.stored)
                )
                break
        else:
            rule, ours, stored = Rule(name, name), [name], [name]
        if len(ours) > 1:
            sizes = [shapes[sibling][0] for sibling in ours]
            yield Piece(name, stored[0], (sum(sizes), *shape[1:]), shape[0], 0, sum(sizes[: ours.index(name)]))
        elif len(stored) > 1:
            shares = rule.shares or (1,) * len(stored)
            if any(shape[0] * share % sum(shares) for share in shares):
                raise ValueError(f"the {shape[0]} rows of {name} do not divide in the proportions {shares}")
            sizes = [shape[0] * share // sum(shares) for share in shares]
            for part, size, start in zip(stored, sizes, itertools.accumulate(sizes, initial=0), strict=False):
                yield Piece(name, part, (size, *shape[1:]), size, start)
        else:
            yield Piece(name, stored[0], shape, _rows(shape))

    def pieces(self, ours: Mapping[str, Tensor]) -> list[Piece]:
        """How a module's tensors, which may be on the meta device, lie in a checkpoint. Slices count as whole."""
        shapes = {name: tuple((cut_of(tensor) or tensor).shape) for name, tensor in ours.items()}
        return [piece for name in shapes for piece in self._pieces(name, shapes)]

    def by_stored(self, ours: Mapping[str, Tensor]) -> dict[str, list[Piece]]:
        """The pieces of each stored tensor, in the order of its rows."""
        groups: dict[str, list[Piece]] = {}
        for piece in sorted(self.pieces(ours), key=lambda piece: piece.stored_row):
            groups.setdefault(piece.stored, []).append(piece)
        return groups

    def to_stored(self, ours: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A module's state under the checkpoint's names."""
        groups = self.by_stored(ours).items()
        return {name: _join([_cut(ours[x.ours], x.our_row, x.rows) for x in pieces]) for name, pieces in groups}

    def from_stored(self, stored: Mapping[str, Tensor], like: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """A checkpoint's tensors under the names, and in the shapes, of the state `like`."""
        groups: dict[str, list[Tensor]] = {}
        for piece in self.pieces(like):
            groups.setdefault(piece.ours, []).append(_cut(stored[piece.stored], piece.stored_row, piece.rows))
        return {name: _join(parts) for name, parts in groups.items()}


def _cut(tensor: Tensor, start: int, rows: int) -> Tensor:
    return tensor[start : start + rows] if tensor.ndim else tensor


def _join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)
