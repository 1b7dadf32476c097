"""Video Sparse Attention (arXiv 2505.13389), as a vcore backend and as a function."""

from typing import TYPE_CHECKING, Any

from vcore.plugins import Component, hookimpl

if TYPE_CHECKING:
    from vcore_attn_vsa.attention import video_sparse_attention

__all__ = ["video_sparse_attention"]

VCORE_API = 1


@hookimpl
def vcore_attention_backends() -> list[Component]:
    return [Component("vsa", "vcore_attn_vsa.backend:VSA", "Video Sparse Attention: each tile picks its key tiles")]


def __getattr__(name: str) -> Any:
    # Registration must not import torch.
    if name in __all__:
        from vcore_attn_vsa import attention

        return getattr(attention, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
