"""vcore generates video with diffusion transformers. `vcore.load` is the way in."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vcore.errors import Cancelled, OutOfMemory, VcoreError

if TYPE_CHECKING:
    from vcore.lora import Lora
    from vcore.pipeline import Pipeline, load
    from vcore.video import Stream, Video

__all__ = ["Cancelled", "Lora", "OutOfMemory", "Pipeline", "Stream", "VcoreError", "Video", "load"]

_HOMES = {"Lora": "lora", "Pipeline": "pipeline", "load": "pipeline", "Stream": "video", "Video": "video"}


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    # These names need torch, which `vcore --help` and plugin registration must not wait for.
    if name in _HOMES:
        return getattr(import_module(f"vcore.{_HOMES[name]}"), name)
    if name == "__version__":
        from importlib.metadata import version

        return version("vcore-engine")
    raise AttributeError(f"module 'vcore' has no attribute {name!r}")
