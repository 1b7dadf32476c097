"""Step-Video-T2V for vcore. This module only registers the model; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_models() -> list[Component]:
    return [Component("stepvideo", "vcore_stepvideo.model:StepVideo", "Step-Video-T2V and Turbo: text to video")]
