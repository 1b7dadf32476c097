"""A server for vcore. This module only registers its commands; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_commands() -> list[Component]:
    return [
        Component("serve", "vcore_serve.command:serve", "Serve OpenAI's video API and a studio page"),
        Component("worker", "vcore_serve.command:worker", "Take a server's jobs on this machine"),
        Component("comfyui", "vcore_serve.command:comfyui", "Install the ComfyUI nodes"),
    ]
