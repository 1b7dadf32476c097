"""The stage that enlarges each frame with a network such as Real-ESRGAN."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import pydantic
from PIL import Image

from vcore.errors import Problem, VcoreError
from vcore.model import Model
from vcore.options import Options
from vcore.request import Request
from vcore.stage import FRAMES, Format, Frames, Run, State
from vcore_enhance.network import Network, NetworkOptions, NetworkStage, Planes, padded, to_frame, to_planes

# Networks with windows of attention, or that fold pixels into channels, need sides that these divide.
_MULTIPLE = 16
# At an inner edge of a tile, so many pixels are context and are thrown away.
_MARGIN = 16
_TRIAL_SIDE = 64


class UpscaleOptions(NetworkOptions):
    """`tile` is the longest side that the network gets at once, unless its size is fixed."""

    tile: int = pydantic.Field(1280, ge=4 * _MARGIN, multiple_of=_MULTIPLE)


class UpscaleRequest(Request):
    """`upscale_by` is by default the network's own factor. For a smaller one, its result is scaled down."""

    upscale_by: float | None = pydantic.Field(None, ge=1)


def _spans(length: int, tile: int) -> Iterator[tuple[slice, slice]]:
    """Along one side, each tile and the part of it that is kept."""
    margin, start = min(_MARGIN, tile // 4), 0
    while start < length:
        first = max(min(start - margin, length - tile), 0)
        end = length if first + tile >= length else first + tile - margin
        yield slice(first, first + tile), slice(start, end)
        start = end


def enlarged(network: Network, planes: Planes, factor: int, tile: int) -> Planes:
    sides = planes.shape[2:]
    size = network.size_for([min(side, tile) for side in sides], _MULTIPLE)
    result = np.empty((1, 3, sides[0] * factor, sides[1] * factor), np.float32)
    for (rows, kept_rows), (columns, kept_columns) in itertools.product(*map(_spans, sides, size)):
        large = network(padded(planes[..., rows, columns], size))
        if large.shape[2:] != (size[0] * factor, size[1] * factor):
            raise VcoreError(f"{network.file} does not enlarge every picture by {factor}")
        top, bottom, left, right = (factor * x for kept in (kept_rows, kept_columns) for x in (kept.start, kept.stop))
        large = large[..., top - factor * rows.start :, left - factor * columns.start :]
        result[..., top:bottom, left:right] = large[..., : bottom - top, : right - left]
    return result


class Upscale(NetworkStage):
    name = "upscale"
    options_type = UpscaleOptions
    options: UpscaleOptions
    request_type = UpscaleRequest

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        if len(shapes := self.network.shapes) != 1 or len(shapes[0]) != 4 or shapes[0][1] not in (3, None):
            raise VcoreError(f"{self.network.file} takes {shapes}. To upscale, it must take [1, 3, height, width]")
        size = self.network.size_for((_TRIAL_SIDE, _TRIAL_SIDE), _MULTIPLE)
        large = self.network(np.zeros((1, 3, *size), np.float32)).shape[2:]
        self.factor = large[0] // size[0]
        if large != (size[0] * self.factor, size[1] * self.factor):
            raise VcoreError(f"{self.network.file} turns {size} pixels into {list(large)}, which is no whole factor")

    def check(self, request: Request, model: Model) -> Iterator[Problem]:
        if (wanted := cast(UpscaleRequest, request).upscale_by or 0) > self.factor:
            yield Problem("upscale_by", f"at most the {self.factor} of {self.network.file.name}", f"{wanted:g}")

    def _size(self, height: int, width: int, request: Request) -> tuple[int, int]:
        """Even, as most video formats need."""
        factor = cast(UpscaleRequest, request).upscale_by or self.factor
        return 2 * round(height * factor / 2), 2 * round(width * factor / 2)

    def output(self, format: Format, request: Request) -> Format:
        height, width = self._size(format.height, format.width, request)
        return replace(format, height=height, width=width)

    def run(self, state: State, run: Run) -> None:
        state[FRAMES] = (self._frame(frame, run)[None] for chunk in state[FRAMES] for frame in chunk)

    def _frame(self, frame: Frames, run: Run) -> Frames:
        planes = enlarged(run.part(self.name), to_planes(frame), self.factor, self.options.tile)
        if planes.shape[2:] != (size := self._size(frame.shape[0], frame.shape[1], run.request)):
            resized = [Image.fromarray(plane).resize(size[::-1], Image.Resampling.LANCZOS) for plane in planes[0]]
            planes = np.array(resized)[None]
        return to_frame(planes, frame.dtype)
