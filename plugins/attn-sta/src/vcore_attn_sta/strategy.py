"""Strategy files: a window for every step, layer and head.

FastVideo's is one JSON object from "step_layer_head" to a window, and does not say what it was made for. Ours holds
that object under "windows", beside "version", "grid" and "tile". Either may be gzipped.
"""

import itertools
import json
import logging
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from vcore.attention import Case
from vcore.errors import VcoreError
from vcore.files import atomic_write, read_json
from vcore_attn_sta.attention import Window, spans, tile_grid_of
from vcore_block_sparse import three_sizes

log = logging.getLogger("vcore")

VERSION = 1
_KEY = re.compile(r"([0-9]{1,6})_([0-9]{1,6})_([0-9]{1,6})")


def _times(sizes: tuple[int, ...]) -> str:
    return " x ".join(map(str, sizes))


@dataclass(frozen=True)
class Strategy:
    windows: list[list[tuple[Window, ...]]]
    """By step, layer and head."""
    grid: Window | None = None
    tile: Window | None = None

    @classmethod
    def read(cls, path: Path) -> Self:
        entries = read_json(path)
        try:
            if "version" not in entries:
                return cls(_table(entries))
            if entries["version"] != VERSION:
                raise VcoreError(f"this vcore reads version {VERSION}, not {entries['version']!r:.20}")
            grid, tile = (three_sizes(entries.get(name), name) for name in ("grid", "tile"))
            return cls(_table(entries.get("windows")), grid, tile)
        except VcoreError as error:
            raise VcoreError(f"{path} is not an STA strategy: {error}") from None

    def write(self, path: Path, overwrite: bool) -> None:
        entries = {
            f"{step}_{layer}_{head}": window
            for step, layers in enumerate(self.windows)
            for layer, heads in enumerate(layers)
            for head, window in enumerate(heads)
        }
        with atomic_write(path, overwrite) as partial:
            partial.write_text(
                json.dumps({"version": VERSION, "grid": self.grid, "tile": self.tile, "windows": entries})
            )

    def for_steps(self, steps: int) -> Self:
        """A strategy of one step holds at every step."""
        return replace(self, windows=self.windows * steps) if len(self.windows) == 1 else self

    def distinct(self, steps: slice = slice(None)) -> set[Window]:
        return {window for layers in self.windows[steps] for heads in layers for window in heads}

    def sparsity(self, tile_grid: Window) -> list[float]:
        """At each step, the share of pairs of tiles that is left out."""
        seen = {window: math.prod(spans(window, tile_grid)) / math.prod(tile_grid) for window in self.distinct()}
        steps = [[seen[window] for heads in layers for window in heads] for layers in self.windows]
        return [1 - sum(step) / len(step) for step in steps]

    def misfit(self, case: Case, tile: Window) -> str | None:
        """Why this strategy is not for a case, or None if it is."""
        geometry = case.geometry
        steps, layers, heads = len(self.windows), len(self.windows[0]), len(self.windows[0][0])
        if (layers, heads) != (geometry.layers, geometry.heads):
            return f"is for {layers} layers of {heads} heads, and this model has {geometry.layers} of {geometry.heads}"
        if steps not in (1, case.steps):
            return f"is for {steps} steps, not {case.steps}"
        if self.grid:
            return (
                None
                if self.grid == geometry.grid
                else f"is for {_times(self.grid)} tokens, not {_times(geometry.grid)}"
            )
        # Without a header, the dense window that a search leaves in the first step tells the canvas.
        tile_grid, windows = tile_grid_of(geometry.grid, tile), self.distinct()
        largest = tuple(map(max, zip(*windows, strict=True)))
        starts_dense = len(windows) > 1 and self.distinct(slice(1)) == {largest}
        if largest == tile_grid:
            return None
        if starts_dense or any(a > b | 1 for a, b in zip(largest, tile_grid, strict=True)):
            return (
                f"has windows for a canvas of {_times(largest)} tiles, and this video has {_times(tile_grid)}. "
                'If it is meant for this one, put its object under "windows", beside "version", "grid" and "tile"'
            )
        log.warning(f"the STA strategy does not show its canvas, and is taken to be for {_times(tile_grid)} tiles")
        return None


def _table(entries: object) -> list[list[tuple[Window, ...]]]:
    if not isinstance(entries, dict) or not entries:
        raise VcoreError("it holds no windows")
    found: dict[tuple[int, ...], Window] = {}
    for key, window in entries.items():
        if not (match := _KEY.fullmatch(key.strip())):
            raise VcoreError(f"the key {key!r:.60} is not of the form step_layer_head")
        if (place := tuple(map(int, match.groups()))) in found:
            raise VcoreError(f"the key {key!r} repeats another")
        found[place] = three_sizes(window, f"the window of {key}")
    steps, layers, heads = (range(max(numbers) + 1) for numbers in zip(*found, strict=True))
    for place in itertools.product(steps, layers, heads):
        if place not in found:
            raise VcoreError(f"the key {'_'.join(map(str, place))} is missing")
    return [[tuple(found[step, layer, head] for head in heads) for layer in layers] for step in steps]
