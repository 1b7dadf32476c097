"""LTX-2 for vcore. This module only registers the model and its guidance; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_layouts() -> list[Component]:
    return [Component("ltx2", "vcore_ltx2.single_file:find", "A DiT's one file")]


@hookimpl
def vcore_models() -> list[Component]:
    return [Component("ltx2", "vcore_ltx2.model:LTX2", "LTX-2, 2.3 and 2.5: text or images to video with sound")]


@hookimpl
def vcore_guidance() -> list[Component]:
    return [Component("ltx2", "vcore_ltx2.guidance:Multimodal", "LTX-2's own: CFG, STG and isolated modalities")]
