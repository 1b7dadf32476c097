"""What `vcore plugins` prints."""

import dataclasses
import json

from vcore._engine.registry import KINDS, registry
from vcore.cli.terminal import show
from vcore.plugins import API_VERSION


def clashes() -> list[str]:
    found = registry()
    return [clash for kind in KINDS for name in found.claims(kind) if (clash := found.clash(kind, name))]


def list_plugins(as_json: bool) -> None:
    installed = registry().plugins
    if as_json:
        listed = [dataclasses.asdict(plugin) for plugin in installed]
        return show(json.dumps({"api": API_VERSION, "plugins": listed, "clashes": clashes()}, indent=2))
    for plugin in installed:
        show(f"{plugin.distribution} {plugin.version}")
        if plugin.error:
            show(f"  failed to load: {plugin.error}")
        for kind, components in plugin.components.items():
            for component in components:
                show(f"  {kind:<18} {component.name:<14} {component.summary}".rstrip())
    for clash in clashes():
        show(f"error: {clash}")
    return None
