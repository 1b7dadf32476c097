"""Fetches, checks and loads a model's parts, and compiles their kernels meanwhile."""

import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from vcore import _fp8
from vcore._execution import explain_memory
from vcore._registry import describe
from vcore.attention import AttentionBackend, Geometry, SelfAttention
from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.layers import fuse, warm_ups
from vcore.model import Model
from vcore.parts import DiT, Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime, triton_obstacle

log = logging.getLogger("vcore")

KERNELS = ("auto", "triton", "torch")
# A smaller model loads too quickly to hide a first compilation, and gains too little to repay it.
_LEAST_PARAMETERS_TO_FUSE = 500_000_000
# What a first compilation may add to a run, when the weights come from memory and so hide little of it.
COMPILING_SECONDS = 1.5


def _dits(parts: Mapping[str, Part]) -> list[tuple[Weights, DiT]]:
    return [(p, p.module) for p in parts.values() if isinstance(p, Weights) and isinstance(p.module, DiT)]


def _attention_layers(dit: DiT) -> Iterator[tuple[str, SelfAttention]]:
    return ((name, layer) for name, layer in dit.named_modules() if isinstance(layer, SelfAttention))


def build_parts(model: Model, backend: AttentionBackend, runtime: Runtime) -> Mapping[str, Part]:
    """The model's parts on the meta device, with the backend's weights in each DiT."""
    with torch.device("meta"):
        parts = model.parts(runtime)
        for _, dit in _dits(parts):
            for _, layer in list(_attention_layers(dit)):
                layer.weights = backend.layer_weights(layer.heads, layer.head_dim)
    return parts


def drop_absent_weights(parts: Mapping[str, Part], backend: AttentionBackend, checkpoint: Checkpoint) -> None:
    """Take the backend's weights out of each DiT whose files hold none of them, if it can do without."""
    for part, dit in _dits(parts) if backend.without_weights else ():
        layers = dict(_attention_layers(dit))
        own = {name: p for prefix, layer in layers.items() for name, p in layer.named_parameters(prefix)}
        wanted = {piece.stored for piece in part.names.pieces(own)}
        if wanted and wanted.isdisjoint(checkpoint.tensors(part.folder)):
            log.warning(backend.without_weights)
            for layer in layers.values():
                layer.weights = None


def count_parameters(part: Part) -> int:
    return sum(parameter.numel() for parameter in part.module.parameters()) if isinstance(part, Weights) else 0


def wants_fusing(kernels: str, parts: Mapping[str, Part], runtime: Runtime) -> bool:
    if kernels != "auto":
        return kernels == "triton"
    large = sum(map(count_parameters, parts.values())) >= _LEAST_PARAMETERS_TO_FUSE
    return large and runtime.device.type == "cuda" and runtime.dtype != torch.float32


def seconds_saved(request: Request, geometry: Geometry) -> float:
    """Roughly what fused kernels save on a request, at the rates of Wan2.1 1.3B on an H200."""
    pixels, passes = request.num_frames * request.height * request.width, request.num_inference_steps
    activations = math.prod(geometry.grid) * geometry.layers * geometry.heads * geometry.head_dim
    return 4e-8 * pixels + 2e-10 * activations * passes * (2 if request.guided else 1)


def load_parts(
    parts: Mapping[str, Part],
    backend: AttentionBackend,
    checkpoint: Checkpoint,
    runtime: Runtime,
    kernels: str,
    fp8: bool,
) -> tuple[dict[str, Any], bool]:
    """The loaded parts, and whether they run on fused kernels."""
    fused = wants_fusing(kernels, parts, runtime)
    failure = triton_obstacle(runtime.device) if fused else None
    weights = [part for part in parts.values() if isinstance(part, Weights)]

    dits = [dit for _, dit in _dits(parts)]
    for dit in dits if fp8 else ():
        _fp8.announce(dit)

    def load(part: Part) -> Any:
        loaded = part.load(checkpoint, runtime)
        if fp8 and isinstance(loaded, DiT) and not _fp8.convert(loaded):
            raise VcoreError("FP8 needs linear layers whose sides are multiples of 16, and this model has none")
        return loaded

    def warm(warm_up: Callable[[torch.device, torch.dtype], None], dtype: torch.dtype) -> None:
        with runtime.current(), torch.no_grad():
            warm_up(runtime.device, dtype)

    if fused and not failure:
        import triton  # noqa: F401 (its circular imports are not safe on several threads at once)

    # Reading files and compiling both release the GIL, so the compiler's time hides behind the disk's.
    with ThreadPoolExecutor(8) as pool, runtime.current(), explain_memory("loading the weights"):
        compiling = []
        if fused and not failure and runtime.device.type == "cuda":
            compiling = [
                pool.submit(warm, job, p.dtype or runtime.dtype) for p in weights for job in warm_ups(p.module)
            ]
        if runtime.device.type == "cuda":
            # A backend that fails here will fail again in its first call, which reports it.
            for shape in {(layer.heads, layer.head_dim) for dit in dits for _, layer in _attention_layers(dit)}:
                pool.submit(warm, functools.partial(backend.warm_up, *shape), runtime.dtype)
        for part in parts.values():
            if not isinstance(part, Weights):  # Their slow imports, too, leave the compiler time.
                part.check(checkpoint)
        loaded = {name: load(part) for name, part in parts.items()}
    failure = failure or next((describe(error) for job in compiling if (error := job.exception())), None)
    if failure and kernels == "triton":
        raise VcoreError(f"the Triton kernels cannot run: {failure}")
    if failure:
        log.warning(f"running without fused kernels, which is slower: {failure}")
    for part in weights:
        fuse(part.module, fused and not failure)
    return loaded, fused and not failure
