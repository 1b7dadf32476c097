"""Low-bit weights for vcore. This module only registers its components; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_transforms() -> list[Component]:
    return [Component("fp8", "vcore_quant.fp8:FP8", "Linear layers in E4M3")]
