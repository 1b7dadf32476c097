"""Decides from estimates which weights stay on the device, which take turns there, and which are streamed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

# One block runs while the next arrives.
SLOTS = 2


def spread(count: int, blocks: int) -> list[int]:
    """Which blocks to stream: evenly spaced, so that the others hide their copies too, and never the first."""
    return [(number + 1) * (blocks - 1) // count for number in range(count)]


@dataclass(frozen=True)
class Footprint:
    """The bytes of a part's weights on the device, and of each of its repeated blocks."""

    total: int
    blocks: tuple[int, ...] = ()
    is_dit: bool = False

    def sharded(self, ranks: int) -> "Footprint":
        """A rank keeps the first block and a share of the others, and has room to gather two."""
        rest = self.blocks[1:]
        return Footprint(self.total - sum(rest) + sum(rest) // ranks + SLOTS * max(rest, default=0), (), self.is_dit)

    def streamed(self, count: int) -> list[int]:
        return [self.blocks[index] for index in spread(count, len(self.blocks))]

    def on_device(self, count: int) -> int:
        sizes = self.streamed(count)
        return self.total - sum(sizes) + min(SLOTS, count) * max(sizes, default=0)


@dataclass(frozen=True)
class Placement:
    """Parts that are not `staying` load for their stage. `streamed` counts each part's blocks that stay on the host."""

    staying: frozenset[str]
    streamed: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class MemoryEstimate:
    """The parts of each stage, and the bytes that each needs to work in. A stage uses its DiTs one at a time."""

    footprints: Mapping[str, Footprint]
    stages: Sequence[Sequence[str]]
    working: Mapping[str, int]
    fixed: frozenset[str] = frozenset()
    """The parts that must stay."""

    def in_stage(self, parts: Sequence[str], placement: Placement) -> int:
        size = {name: part.on_device(placement.streamed.get(name, 0)) for name, part in self.footprints.items()}
        visiting = [name for name in parts if name not in placement.staying]
        dits = [size[name] for name in visiting if self.footprints[name].is_dit]
        weights = sum(size[name] for name in (*placement.staying, *visiting)) - sum(dits) + max(dits, default=0)
        return weights + max((self.working.get(name, 0) for name in parts), default=0)

    def peak(self, placement: Placement) -> int:
        return max((self.in_stage(parts, placement) for parts in self.stages), default=0)

    def on_host(self, placement: Placement) -> int:
        return sum(sum(self.footprints[name].streamed(count)) for name, count in placement.streamed.items())

    def kind(self, placement: Placement) -> str:
        return (
            "streamed" if placement.streamed else "turns" if self.footprints.keys() - placement.staying else "resident"
        )

    def _streaming(self, parts: Sequence[str], room: float) -> dict[str, int]:
        """The fewest streamed blocks with which one stage fits, its largest parts first, or else all that can be."""
        streamed: dict[str, int] = {}
        for name in sorted(parts, key=lambda name: -self.footprints[name].total):
            part = self.footprints[name]
            alike = [other for other in parts if self.footprints[other].is_dit] if part.is_dit else [name]
            for count in range(max(streamed.get(name, 0), SLOTS) + 1, len(part.blocks)):
                if self.in_stage(parts, Placement(self.fixed, streamed)) <= room:
                    return streamed
                streamed |= {other: min(count, len(self.footprints[other].blocks) - 1) for other in alike}
        return streamed

    def choose(self, mode: str, room: float, can_stream: bool) -> Placement:
        """The fastest placement that fits in `room` bytes, or else the smallest, unless `mode` names one."""
        resident = Placement(frozenset(self.footprints))
        if mode == "resident" or (mode == "auto" and self.peak(resident) <= room):
            return resident
        streamed = {name: len(part.blocks) - 1 for name, part in self.footprints.items() if len(part.blocks) > 1}
        if mode != "auto":
            return Placement(self.fixed, streamed if mode == "streamed" else {})
        streamed = {}
        for parts in self.stages if can_stream else ():
            streamed |= {name: max(n, streamed.get(name, 0)) for name, n in self._streaming(parts, room).items()}
        # What does not stay is read again for each request, so the order that keeps more bytes is the quicker.
        names = sorted(self.footprints, key=lambda name: self.footprints[name].total)
        choices = (self._filled(Placement(self.fixed, streamed), order, room) for order in (names, names[::-1]))
        return max(choices, key=lambda choice: sum(self.footprints[name].total for name in choice.staying))

    def _filled(self, placement: Placement, names: Sequence[str], room: float) -> Placement:
        for name in names:
            if self.peak(more := replace(placement, staying=placement.staying | {name})) <= room:
                placement = more
        return placement
