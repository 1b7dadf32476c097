"""Names the plugin's components without importing them, so that `vcore --help` never waits for torch."""

from vcore.plugins import Component, hookimpl

VCORE_API = 1


@hookimpl
def vcore_models() -> list[Component]:
    return [
        Component(
            name="released-model",
            target=f"{__name__}.model:Toy",
            summary="A tiny DiT that works on a small copy of the pixels",
        )
    ]


@hookimpl
def vcore_commands() -> list[Component]:
    return [
        Component(
            name="released-model-checkpoint",
            target=f"{__name__}.checkpoint:write_checkpoint",
            summary="Write a checkpoint with random weights",
        )
    ]
