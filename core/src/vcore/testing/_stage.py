"""Watches which fields and parts stages really use."""

import inspect
from collections.abc import Iterable, Iterator
from typing import Any, cast

import numpy as np

from vcore.stage import FRAMES, Field, Run, Stage, State, insert
from vcore.testing._common import Settings, component, doing, require
from vcore.testing._videos import Source, generate, open_pipeline, repeat


class _Watch:
    """Stands between a stage and both its state and its run."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self._work, self.stepped = stage, stage.run, False
        self._seen: dict[str, set[Any]] = {"needs": set(), "provides": set(), "uses": set()}
        stage.run = self._watched  # type: ignore[method-assign]

    def _watched(self, state: State, run: Run) -> None:
        self._state, self._run = state, run
        require(
            not inspect.isgeneratorfunction(self._work),
            f"{self._title} has `yield` in `run`, so its body never runs. Set the field to a generator instead",
        )
        self._work(cast(State, self), cast(Run, self))

    def __getitem__(self, field: Field[Any]) -> Any:
        if field not in self._seen["provides"]:
            require(field in self.stage.needs, f"{self._title} reads {field.name!r}. Add it to `needs`")
        self._seen["needs"].add(field)
        return self._state[field]

    def __setitem__(self, field: Field[Any], value: Any) -> None:
        require(field in self.stage.provides, f"{self._title} sets {field.name!r}. Add it to `provides`")
        self._seen["provides"].add(field)
        self._state[field] = self._not_empty(field, value) if field.streamed else value

    def _not_empty(self, field: Field[Any], chunks: Iterable[Any]) -> Iterator[Any]:
        empty = True
        for chunk in chunks:
            empty = False
            yield chunk
        require(not empty, f"{self._title} gave no chunks of {field.name!r}. A stream can be read only once")

    def step(self, *arguments: Any, **keywords: Any) -> None:
        self.stepped = True
        self._run.step(*arguments, **keywords)

    def part(self, name: str) -> Any:
        require(name in self.stage.uses, f"{self._title} takes the part {name!r}. Add it to `uses`")
        self._seen["uses"].add(name)
        return self._run.part(name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._run, name)

    @property
    def _title(self) -> str:
        return repr(self.stage.name)

    def require_all_used(self) -> None:
        for declaration, verb in (("needs", "read"), ("provides", "set"), ("uses", "took")):
            for item in getattr(self.stage, declaration):
                require(
                    item in self._seen[declaration],
                    f"{self._title} never {verb} {getattr(item, 'name', item)!r}. Remove it from `{declaration}`, "
                    "or pass `settings` under which it is used",
                )


class Watcher(Stage):
    """Added last to a pipeline, it takes no place itself, and watches all the others."""

    def place(self, stages: list[Stage]) -> list[Stage]:
        wanted: set[Field[Any]] = {FRAMES}
        for stage in reversed(stages):
            wanted -= {*stage.provides}
            for field in wanted.intersection(stage.needs):
                require(
                    not field.streamed,
                    f"{stage.name!r} uses up the stream {field.name!r}, which is needed after it. Add it to "
                    "`provides`, and set it to a generator that passes the chunks on",
                )
            wanted |= {*stage.needs}
        self.watches = [_Watch(stage) for stage in stages]
        return stages

    def run(self, state: State, run: Run) -> None:
        raise AssertionError("a Watcher is never among the stages")


class _Recut(Stage):
    """Added after `stage`, it hands that one the frames in one chunk, or singly."""

    name, needs, provides = "recut", (FRAMES,), (FRAMES,)

    def __init__(self, stage: Stage, singly: bool) -> None:
        super().__init__()
        self._stage, self._singly = stage, singly

    def place(self, stages: list[Stage]) -> list[Stage]:
        return insert(stages, self, before=self._stage.name)

    def run(self, state: State, run: Run) -> None:
        frames = np.concatenate(list(state[FRAMES]))
        state[FRAMES] = iter(np.split(frames, len(frames) if self._singly else 1))


def check_stage(
    stage: str | type[Stage], options: Settings = None, *, checkpoint: Source = None, settings: Settings = None
) -> None:
    """Check that a stage uses exactly the fields and parts that it declares, and keeps nothing between requests.

    It is added to the pipeline of `checkpoint`, by default the demo's. `settings` are keywords of `generate`.
    """
    title, made = component("stage", stage, options)

    def length(singly: bool) -> int:
        # Only the length is compared, since a stage may rightly draw noise for each chunk.
        twin = component("stage", stage, options)[1]
        return len(generate(open_pipeline(checkpoint, stages=[twin, _Recut(twin, singly)]), settings).frames)

    with doing(title):
        require(hasattr(made, "name") or hasattr(made, "wraps"), "it needs a `name`")
        pipe = open_pipeline(checkpoint, stages=[made, watcher := Watcher()])
        own = [watch for watch in watcher.watches if watch.stage is made]
        require(len(own) == 1, "`place` must return the stages with this one among them, once")
        repeat(pipe, open_pipeline(checkpoint, stages=[component("stage", stage, options)[1]]), settings)
        own[0].require_all_used()
        if FRAMES in made.needs:
            whole, singly = length(False), length(True)
            require(
                whole == singly,
                f"it gave {whole} frames from one chunk, and {singly} when they came singly. Decoders cut a video "
                "differently, so read every chunk, and count frames across them",
            )
