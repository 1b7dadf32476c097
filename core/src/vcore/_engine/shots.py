"""Makes a long video shot after shot, each going on from the last frame so far."""

import logging
import os
import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor

from vcore._engine.execute import Execution
from vcore._engine.joining import Join
from vcore._engine.plan import RequestPlan, describe_output, output_names
from vcore.errors import VcoreError
from vcore.media.clips import eight_bits
from vcore.media.inputs import Clip
from vcore.media.write import write_video
from vcore.request import Request
from vcore.stage import Frames

log = logging.getLogger("vcore")


def _shot(request: Request, number: int, before: Clip | None) -> Request:
    prompts = request.prompt, *(request.then or ())
    changes: dict[str, Any] = {"prompt": prompts[number], "seed": (request.seed + number) % 2**64, "then": None}
    changes |= {"extend": before, "image": Image.fromarray(before.frames[-1])} if before else {}
    changes |= {"last_image": None} if number < len(prompts) - 1 and hasattr(request, "last_image") else {}
    return request.model_copy(update=changes)


class Shots:
    """Stands in for an `Execution`. The stages after the join, such as an upscaler, run once, on the whole video."""

    endless = False

    def __init__(
        self, plan: RequestPlan, plan_of: Callable[[Request], RequestPlan], start: Callable[[RequestPlan], Execution]
    ) -> None:
        self.plan, self.ranks, self._plan_of, self._start = plan, plan.ranks, plan_of, start
        self.timings: dict[str, float] = {}
        self.outputs: dict[str, Any] = dict.fromkeys(output_names(plan.stages))
        self.streams: dict[str, Tensor] = {}
        self.chunks_decoded: list[Tensor] = []
        end = [*map(type, plan.stages)].index(Join) + 1
        self._joining, self._later = plan.stages[:end], {stage.name for stage in plan.stages[end:]}
        self._finished: tuple[int, Frames, Clip] | None = None

    def send(self, inputs: Mapping[str, Any]) -> None:
        raise VcoreError("a video of several shots cannot be steered")

    def _run(self, number: int, before: Clip | None, frames: Frames | None, is_last: bool) -> Execution:
        plan = self._plan_of(shot := _shot(self.plan.request, number, before))
        stages = [Join(frames) if isinstance(stage, Join) else stage for stage in plan.stages]
        stages = [stage for stage in stages if is_last or stage.name not in self._later]
        run = self._start(replace(plan, stages=stages, settings={**plan.settings, **describe_output(shot, stages)}))
        self.streams, self.chunks_decoded = run.streams, run.chunks_decoded
        return run

    def _count(self, run: Execution) -> None:
        self.timings |= {name: self.timings.get(name, 0) + seconds for name, seconds in run.timings.items()}

    def frames(self) -> Iterator[Frames]:
        request, before, frames = self.plan.request, self.plan.request.extend, None
        for number in range(last := len(request.then or ())):
            run = self._run(number, before, frames, is_last=False)
            frames = np.concatenate(list(run.frames()))
            before = Clip(eight_bits(frames), request.fps, run.outputs.get("sound"))
            self._finished = number + 1, frames, before
            self._count(run)
        run = self._run(last, before, frames, is_last=True)
        for chunk in run.frames():
            self.outputs |= run.outputs
            yield chunk
        self._count(run)

    def keep(self, stem: Path) -> None:
        """After a failure, write the finished shots under a new name. ProRes loses least when extended."""
        if not self._finished:
            return
        (count, frames, clip), request = self._finished, self.plan.request
        prompts = list(request.then or ())
        done = request.model_copy(update={"then": prompts[: count - 1]})
        settings = {name: x for name, x in self.plan.settings.items() if name not in ("last_image", "generated")}
        settings |= {"then": done.then or None, **describe_output(done, self._joining)}
        path = stem.with_name(f"{stem.name[:100]}.unfinished.mov")
        path = path.with_stem(f"{path.stem}-{secrets.token_hex(3)}") if os.path.lexists(path) else path
        try:
            write_video(path, [frames], settings, outputs={"sound": clip.sound} if clip.sound else {})
        except VcoreError as reason:
            log.warning(f"the finished shots could not be kept: {reason}")
        else:
            log.warning(
                f"the video up to shot {count} of {len(prompts) + 1} is kept in {path}. "
                f"To go on, --extend it with the remaining prompts and --seed {(request.seed + count) % 2**64}"
            )
