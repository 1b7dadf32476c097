"""Sources for a model that trains on files of its own kind, such as meshes, and turns them into frames itself."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from vcore import Pipeline
from vcore.errors import CheckFailed, VcoreError
from vcore.trainable import Trainable
from vcore_train.prepare.segments import WHOLE
from vcore_train.prepare.sizes import Sizes
from vcore_train.prepare.sources import Input

_FOR_CLIPS = ("buckets", "min_frames", "fps", "clips")


def _with_links(item: Input, trainable: Trainable) -> Input:
    if item.problem or not item.file or item.segment != WHOLE:
        return replace(item, problem=item.problem or ("only a video has segments" if item.file else "no file"))
    try:
        return replace(item, file=item.file.absolute(), links=tuple(trainable.linked_files(item.file)))
    except VcoreError as error:
        return replace(item, problem=str(error).replace(str(item.file.absolute()), "it"))


def checked(listed: Sequence[Input], given: Mapping[str, Any], trainable: Trainable) -> list[Input]:
    flags = [name for name in _FOR_CLIPS if given[name] is not None]
    if flags := flags + [name for name in ("text_only", "trajectories") if given[name]]:
        kinds = " and ".join(trainable.asset_suffixes)
        raise VcoreError(f"this model trains on {kinds} files, so leave out --{flags[0].replace('_', '-')}")
    return [_with_links(item, trainable) for item in listed]


def size_of(pipe: Pipeline, given: Mapping[str, Any]) -> Sizes:
    """The one size of all the rows."""
    size = {name: given[name] for name in ("height", "width", "num_frames")}
    target = pipe.defaults(**size)
    problems = (*pipe.model.size_rule.check(target), *pipe.model.check(target))
    if wrong := [problem for problem in problems if problem.field in size]:
        raise CheckFailed(wrong)
    return Sizes(((target.height, target.width),), (target.num_frames,), target.fps)
