"""Finds the file of each clip's actions, for a model that is trained on them."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from vcore_train.prepare.sources import Input

# What follows a clip's stem, by preference. FastVideo's examples have `_action.npy`.
_ENDINGS = (
    *(f".actions.{kind}" for kind in ("txt", "csv", "tsv", "npy", "npz")),
    "_action.npy",
    ".npy",
    ".npz",
    ".csv",
)


def _with_actions(item: Input) -> Input:
    if not item.file or item.problem:
        return item
    beside = [item.actions] if item.actions else [item.file.with_name(item.file.stem + ending) for ending in _ENDINGS]
    if found := next(filter(os.path.isfile, beside), None):
        return replace(item, actions=found)
    return replace(
        item, problem=f"no actions ({'their file is missing' if item.actions else 'as in NAME.actions.txt'})"
    )


def with_actions(listed: Sequence[Input]) -> list[Input]:
    """The files of actions themselves are no longer listed as unusable."""
    items = [_with_actions(item) for item in listed]
    used = {item.actions.name for item in items if item.actions}
    return [item for item in items if item.file or PurePosixPath(item.name).name not in used]
