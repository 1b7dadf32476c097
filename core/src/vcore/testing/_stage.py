"""Watches which fields and parts stages really use, and checks the parts that they or a model bring."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from vcore.errors import VcoreError, listing
from vcore.model import Model
from vcore.namemap import NameMap
from vcore.parts import Weights
from vcore.pipeline import Pipeline
from vcore.stage import FRAMES, Field, Run, Stage, State, insert
from vcore.testing._common import Settings, component, doing, require
from vcore.testing._videos import Source, generate, open_pipeline, repeat, same, small


class _Watch:
    """Stands between a stage and both its state and its run."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self._work, self._title = stage, stage.run, repr(stage.name)
        self._seen: dict[str, set[Any]] = {"needs": set(), "provides": set(), "uses": set()}
        stage.run = self._watched  # type: ignore[method-assign]

    def _watched(self, state: State, run: Run) -> None:
        self._state, self._run = state, run
        advice = "has `yield` in `run`, so its body never runs. Set the field to a generator instead"
        require(not inspect.isgeneratorfunction(self._work), f"{self._title} {advice}")
        self._work(cast(State, self), cast(Run, self))

    def __getitem__(self, field: Field[Any]) -> Any:
        if field not in self._seen["provides"]:
            require(field in self.stage.needs, f"{self._title} reads {field.name!r}. Add it to `needs`")
        self._seen["needs"].add(field)
        return self._state[field]

    def __setitem__(self, field: Field[Any], value: Any) -> None:
        self._seen["provides"].add(field)
        self._state[field] = value

    def part(self, name: str) -> Any:
        self._seen["uses"].add(name)
        return self._run.part(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    def require_all_used(self, parts: bool = True) -> None:
        for declaration, verb in (("needs", "read"), ("provides", "set"), ("uses", "took"))[: 2 + parts]:
            for item in getattr(self.stage, declaration):
                require(
                    item in self._seen[declaration],
                    f"{self._title} never {verb} {getattr(item, 'name', item)!r}. Remove it from `{declaration}`, "
                    "or pass `settings` under which it is used",
                )


class Watcher(Stage):
    """Added last to a pipeline, it takes no place itself, and watches all the others."""

    def place(self, stages: list[Stage]) -> list[Stage]:
        self.watches = [_Watch(stage) for stage in stages]
        return stages

    def run(self, state: State, run: Run) -> None:
        raise AssertionError("a Watcher is never among the stages")


class _Recut(Stage):
    """Added after the stage named `before`, it hands that one the frames in one chunk, or singly."""

    name, needs, provides = "recut", (FRAMES,), (FRAMES,)

    def __init__(self, before: str, singly: bool) -> None:
        super().__init__()
        self._before, self._singly = before, singly

    def place(self, stages: list[Stage]) -> list[Stage]:
        return insert(stages, self, before=self._before)

    def run(self, state: State, run: Run) -> None:
        frames = np.concatenate(list(state[FRAMES]))
        state[FRAMES] = iter(np.split(frames, len(frames) if self._singly else 1))


def check_parts(owner: Model | Stage, pipe: Pipeline) -> None:
    with torch.device("meta"):
        parts, again = (owner.parts(pipe.runtime) for _ in range(2))
    for name, part in parts.items():
        if isinstance(part, Weights) and isinstance(twin := again[name], Weights):
            require(part.module is not twin.module, f"`parts` must build {name!r} anew each time")
            for dialect, names in {"names": part.names, **part.other_names}.items():
                with doing(f"the name map {dialect!r} of the part {name!r}"):
                    lost = listing(_lost(names, dict(part.module.named_parameters())))
                    require(not lost, f"{lost} did not come back. Give each tensor a stored name of its own")
    with doing("the parts and their name maps must fit their files"):
        pipe.check_files()


def _lost(names: NameMap, parameters: dict[str, Tensor]) -> Iterator[str]:
    """The tensors that a round trip changes. A map moves whole rows, so one number can stand for each."""
    rows = [math.prod(parameter.shape[:1]) for parameter in parameters.values()]
    ours = dict(zip(parameters, torch.arange(sum(rows)).split(rows), strict=True))
    back = names.from_stored(names.to_stored(ours), ours)
    return (name for name in ours if not torch.equal(back[name], ours[name]))


@doing("in bfloat16, the default on a GPU")
def check_bfloat16(opened: Callable[..., Pipeline], settings: Settings) -> None:
    try:
        pipe = opened(dtype=torch.bfloat16)
        pipe.load_weights(pipe.request(**small(pipe, settings)))
    except VcoreError:  # The model or its backend refuses it.
        return
    try:
        generate(pipe, settings)
    except RuntimeError as error:
        if "not implemented for 'BFloat16'" not in str(error):  # The CPU lacks some kernels that a GPU has.
            raise


def check_stage(
    stage: str | type[Stage],
    options: Settings = None,
    *,
    varies: Mapping[str, Any] = {},
    checkpoint: Source = None,
    settings: Settings = None,
) -> None:
    """Check that a stage keeps to the fields, parts and output that it declares, and keeps nothing between requests.

    It is added to the pipeline of `checkpoint`, by default the demo's. `settings` are keywords of `generate`.
    `varies` has another value for each setting of its `request_type`, which must change the result.
    """
    title, made = component("stage", stage, options)

    def opened(*further: Stage, **load: Any) -> Pipeline:
        return open_pipeline(checkpoint, stages=[component("stage", stage, options)[1], *further], **load)

    with doing(title):
        require(hasattr(made, "name") or hasattr(made, "wraps"), "it needs a `name`")
        pipe = opened(watcher := Watcher())
        own = [watch for watch in watcher.watches if type(watch.stage) is type(made)]
        require(len(own) == 1, "`place` must return the stages with this one among them, once")
        placed = own[0].stage
        check_parts(made, pipe)
        video = repeat(pipe, opened(), settings)
        own[0].require_all_used()
        untried = made.request_type.model_fields.keys() - pipe.model.request_type.model_fields.keys() - {*varies}
        require(not untried, f"pass `varies`, with another value for each of its settings {sorted(untried)}")
        for change in ({}, *({name: value} for name, value in varies.items())):
            other = generate(pipe, changed := {**(settings or {}), **change})
            require(not change or not same(video, other), f"{change} changed nothing. Read it from each `run.request`")
            declared = pipe.describe(pipe.request(**small(pipe, changed)))
            found, wanted = other.frames.shape[1:3], (declared["height"], declared["width"])
            require(found == wanted, f"its frames are {found}, not {wanted}. Declare their size in `output`")
        if placed.uses:
            check_bfloat16(opened, settings)
        if FRAMES in placed.needs:
            # The engine counts the frames. Their values may differ, since a stage may draw noise for each chunk.
            for singly, cut in ((False, "in one chunk"), (True, "singly")):
                with doing(f"with the frames {cut} (decoders cut a video differently, so count across all chunks)"):
                    generate(opened(_Recut(placed.name, singly)), settings)
