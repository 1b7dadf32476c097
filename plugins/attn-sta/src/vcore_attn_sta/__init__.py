"""Sliding Tile Attention (arXiv 2502.04507), as a vcore backend and as a function."""

from typing import TYPE_CHECKING, Any

from vcore.plugins import Component, hookimpl

if TYPE_CHECKING:
    from vcore_attn_sta.attention import sliding_tile_attention

__all__ = ["sliding_tile_attention"]

VCORE_API = 1


@hookimpl
def vcore_attention_backends() -> list[Component]:
    return [Component("sta", "vcore_attn_sta.backend:STA", "Sliding Tile Attention: a local window for each head")]


@hookimpl
def vcore_commands() -> list[Component]:
    return [Component("sta", "vcore_attn_sta.command:sta", "Calibrate Sliding Tile Attention for a model and size")]


def __getattr__(name: str) -> Any:
    # Registration must not import torch.
    if name in __all__:
        from vcore_attn_sta import attention

        return getattr(attention, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
