"""The stage that puts new frames between the model's, with a network such as RIFE."""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
import pydantic

from vcore.errors import Problem, VcoreError
from vcore.model import Model
from vcore.options import Options
from vcore.request import Request
from vcore.stage import FRAMES, Format, Frames, Run, State
from vcore_enhance.network import Network, NetworkStage, Planes, padded, to_frame, to_planes

# RIFE halves a picture up to six times.
_MULTIPLE = 64


class InterpolateRequest(Request):
    """`interpolate_by` multiplies the frame rate."""

    interpolate_by: int = pydantic.Field(2, ge=1, le=8)


def between(network: Network, first: Planes, second: Planes, time: float) -> Planes:
    """The picture at `time`, from 0 at the first to 1 at the second."""
    height, width = first.shape[2:]
    size = network.size_for((height, width), _MULTIPLE)
    if height > size[0] or width > size[1]:
        raise VcoreError(f"{network.file} takes frames of up to {size[0]} x {size[1]}, not {height} x {width}")
    pictures, plane = [padded(first, size), padded(second, size)], np.full((1, 1, *size), time, np.float32)
    if len(network.shapes) == 1:
        result = network(np.concatenate([*pictures, plane], 1))
    else:
        shape = network.shapes[2]
        free = plane.shape if len(shape) == plane.ndim else [1] * len(shape)
        result = network(*pictures, np.full([fixed or side for fixed, side in zip(shape, free, strict=True)], time))
    if list(result.shape[2:]) != size:
        raise VcoreError(f"{network.file} changes the size of pictures, so it does not interpolate")
    return result[:, :, :height, :width]


class Interpolate(NetworkStage):
    name = "interpolate"
    request_type = InterpolateRequest

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        shapes = self.network.shapes
        channels = [shape[1] if len(shape) == 4 else 0 for shape in shapes]
        if channels != [7] and not (len(shapes) == 3 and {*channels[:2]} <= {3, None}):
            raise VcoreError(
                f"{self.network.file} takes {shapes}. To interpolate, it must take two pictures and a time, "
                "as three inputs or as seven channels of one"
            )
        between(self.network, blank := np.zeros((1, 3, 1, 1), np.float32), blank, 0.5)

    def applies(self, request: Request) -> bool:
        return cast(InterpolateRequest, request).interpolate_by > 1

    def check(self, request: Request, model: Model) -> Iterator[Problem]:
        height, width = self.network.size_for((request.height, request.width), _MULTIPLE)
        if request.height > height or request.width > width:
            expected = f"at most the {height} x {width} that {self.network.file.name} takes"
            yield Problem("size", expected, f"{request.height} x {request.width}")

    def output(self, format: Format, request: Request) -> Format:
        factor = cast(InterpolateRequest, request).interpolate_by
        return replace(format, num_frames=(format.num_frames - 1) * factor + 1, fps=format.fps * factor)

    def run(self, state: State, run: Run) -> None:
        state[FRAMES] = self._frames(state[FRAMES], run)

    def _frames(self, chunks: Iterator[Frames], run: Run) -> Iterator[Frames]:
        factor = cast(InterpolateRequest, run.request).interpolate_by
        before: Planes | None = None
        for frame in (frame for chunk in chunks for frame in chunk):
            now, times = to_planes(frame), np.arange(1, factor) / factor
            added = [] if before is None else [between(run.part(self.name), before, now, time) for time in times]
            yield np.stack([*(to_frame(planes, frame.dtype) for planes in added), frame])
            before = now
