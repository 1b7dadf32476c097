"""Plugin templates for vcore. This module only registers its components; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_commands() -> list[Component]:
    return [Component("new-plugin", "vcore_scaffold.command:new_plugin", "Start a plugin from a working example")]
