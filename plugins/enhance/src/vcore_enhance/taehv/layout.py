"""The sizes that tell one TAEHV from another."""

import math
from dataclasses import dataclass

__all__ = ["Layout"]

# The places of the layers in a file's `decoder.N`. Each level has three memory blocks, and then doubles the sides.
FIRST, LEVELS, LAST = 1, (3, 9, 15), 22
BLOCKS, GROW, NARROW = 3, 4, 5


@dataclass(frozen=True)
class Layout:
    """The defaults are those of taew2_1 and taehv. Each level turns one frame into `growth` frames."""

    channels: int = 16
    patch: int = 1
    widths: tuple[int, ...] = (256, 128, 64, 64)
    growth: tuple[int, ...] = (1, 2, 2)

    @property
    def space_stride(self) -> int:
        return 2 ** len(LEVELS) * self.patch

    @property
    def time_stride(self) -> int:
        return math.prod(self.growth)
