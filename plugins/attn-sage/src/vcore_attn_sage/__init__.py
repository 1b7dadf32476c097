"""Dense attention in 8-bit integers. This module only registers its backend; nothing in the package is public."""

from vcore.plugins import Component, hookimpl

__all__: list[str] = []

VCORE_API = 1


@hookimpl
def vcore_attention_backends() -> list[Component]:
    return [Component("sage", "vcore_attn_sage.backend:Sage", "Dense attention in INT8, after SageAttention")]
