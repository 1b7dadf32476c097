"""MiniMax-H3 for vcore. This module only registers the model; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_layouts() -> list[Component]:
    return [Component("minimax", "vcore_minimax.single_file:find", "A DiT's one file")]


@hookimpl
def vcore_models() -> list[Component]:
    return [Component("minimax", "vcore_minimax.model:MiniMax", "MiniMax-H3 and FastH3: video with sound")]
