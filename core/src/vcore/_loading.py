"""Fetches, checks and loads a model's parts, and compiles their kernels meanwhile."""

import logging
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from vcore._execution import explain_memory
from vcore._registry import describe
from vcore.attention import AttentionBackend, SelfAttention
from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.layers import fuse, warm_ups
from vcore.model import Model
from vcore.parts import DiT, Part, Weights
from vcore.runtime import Runtime, triton_obstacle

log = logging.getLogger("vcore")

KERNELS = ("auto", "triton", "torch")
# A smaller model loads too quickly to hide a first compilation, and gains too little to repay it.
_LEAST_PARAMETERS_TO_FUSE = 500_000_000


def build_parts(model: Model, backend: AttentionBackend, runtime: Runtime) -> Mapping[str, Part]:
    """The model's parts on the meta device, with the backend's weights in each DiT."""
    with torch.device("meta"):
        parts = model.parts(runtime)
        for part in parts.values():
            if isinstance(part, Weights) and isinstance(part.module, DiT):
                for block in part.module.repeated_blocks():
                    for layer in [layer for layer in block.modules() if isinstance(layer, SelfAttention)]:
                        layer.weights = backend.layer_weights(layer.heads, layer.head_dim)
    return parts


def count_parameters(part: Part) -> int:
    return sum(parameter.numel() for parameter in part.module.parameters()) if isinstance(part, Weights) else 0


def wants_fusing(kernels: str, parts: Mapping[str, Part], runtime: Runtime) -> bool:
    if kernels != "auto":
        return kernels == "triton"
    large = sum(map(count_parameters, parts.values())) >= _LEAST_PARAMETERS_TO_FUSE
    return large and runtime.device.type == "cuda" and runtime.dtype != torch.float32


def load_parts(
    parts: Mapping[str, Part], checkpoint: Checkpoint, runtime: Runtime, kernels: str
) -> tuple[dict[str, Any], bool]:
    """The loaded parts, and whether they run on fused kernels."""
    fused = wants_fusing(kernels, parts, runtime)
    failure = triton_obstacle(runtime.device) if fused else None
    weights = [part for part in parts.values() if isinstance(part, Weights)]

    def warm(warm_up: Callable[[torch.device, torch.dtype], None], dtype: torch.dtype) -> None:
        with runtime.current():
            warm_up(runtime.device, dtype)

    # Reading files and compiling both release the GIL, so the compiler's time hides behind the disk's.
    with ThreadPoolExecutor(8) as pool, runtime.current(), explain_memory("loading the weights"):
        compiling = []
        if fused and not failure and runtime.device.type == "cuda":
            compiling = [
                pool.submit(warm, job, p.dtype or runtime.dtype) for p in weights for job in warm_ups(p.module)
            ]
        loaded = {name: part.load(checkpoint, runtime) for name, part in parts.items()}
    failure = failure or next((describe(error) for job in compiling if (error := job.exception())), None)
    if failure and kernels == "triton":
        raise VcoreError(f"the Triton kernels cannot run: {failure}")
    if failure:
        log.warning(f"running without fused kernels, which is slower: {failure}")
    for part in weights:
        fuse(part.module, fused and not failure)
    return loaded, fused and not failure
