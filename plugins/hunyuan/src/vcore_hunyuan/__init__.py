"""HunyuanVideo for vcore. This module only registers the model; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_layouts() -> list[Component]:
    return [Component("hunyuan", "vcore_hunyuan.single_file:find", "A DiT's one file")]


@hookimpl
def vcore_models() -> list[Component]:
    return [Component("hunyuan", "vcore_hunyuan.model:Hunyuan", "HunyuanVideo and FastHunyuan: text or image to video")]
