"""Step caches for vcore. This module only registers its components; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_step_caches() -> list[Component]:
    return [
        Component("teacache", "vcore_cache.teacache:TeaCache", "Judges a step by its timestep or input"),
        Component("first-block", "vcore_cache.first_block:FirstBlock", "Judges a step by its first block"),
    ]


@hookimpl
def vcore_commands() -> list[Component]:
    return [Component("teacache", "vcore_cache.command:teacache", "Fit TeaCache to a checkpoint")]
