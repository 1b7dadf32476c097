"""Builds, measures and loads a model's parts, and compiles their kernels meanwhile."""

import functools
import itertools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import nn

from vcore._engine.options import LoadOptions
from vcore._engine.placement import Footprint
from vcore._engine.registry import describe
from vcore._engine.resolve import Components
from vcore.attention import Geometry, SelfAttention
from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.layers import warm_ups
from vcore.parts import DiT, Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime, triton_obstacle
from vcore.stage import unwrapped
from vcore.transform import Change, Transform, make_transform
from vcore.weights import tensors_of

log = logging.getLogger("vcore")

# A smaller model loads too quickly to hide a first compilation, and gains too little to repay it.
_LEAST_PARAMETERS_TO_FUSE = 500_000_000
# What a first compilation may add to a run, when the weights come from memory and so hide little of it.
COMPILING_SECONDS = 1.5


def dits(parts: Mapping[str, Part]) -> dict[str, Weights]:
    return {name: p for name, p in parts.items() if isinstance(p, Weights) and isinstance(p.module, DiT)}


def _attention_layers(dit: nn.Module) -> Iterator[tuple[str, SelfAttention]]:
    return ((name, layer) for name, layer in dit.named_modules() if isinstance(layer, SelfAttention))


def build_parts(components: Components) -> Mapping[str, Part]:
    """The model's and the stages' parts on the meta device, with the backend's weights in each DiT."""
    with torch.device("meta"):
        parts = dict(components.model.parts(components.runtime))
        for part in dits(parts).values():
            for _, layer in list(_attention_layers(part.module)):
                layer.weights = components.backend.layer_weights(layer.heads, layer.head_dim)
            for transform, block in itertools.product(components.transforms.values(), part.named_blocks().values()):
                transform.prepare(block)
        for stage in unwrapped(components.stages):
            own = stage.parts(components.runtime)
            if taken := sorted(own.keys() & parts.keys()):
                raise VcoreError(
                    f"the stage {stage.name!r} brings a part {taken[0]!r}, and the pipeline has one already"
                )
            parts |= own
        for part in (x for x in parts.values() if isinstance(x, Weights)):
            if part.transform:
                if why := (transform := make_transform(part.transform)).unsupported(components.runtime):
                    raise VcoreError(f"{part.transform} cannot run: {why}")
                for block in part.blocks:
                    transform.prepare(block)
    return parts


def check_single_files(parts: Mapping[str, Part], checkpoint: Checkpoint, options: LoadOptions) -> None:
    """Refuse a file of the user's that no part would read."""
    for folder, file in checkpoint.single_files.items():
        owners = [part for part in parts.values() if isinstance(part, Weights) and part.folder == folder]
        if not owners and getattr(options, folder, None):
            raise VcoreError(f"this model has no {folder} for a file to replace")
        if any(
            part.files(checkpoint) or all(x.path != file for x in part.stored(checkpoint).values()) for part in owners
        ):
            raise VcoreError(f"this model cannot take its {folder} from {file}")


def drop_absent_weights(
    parts: Mapping[str, Part], components: Components, changes: Mapping[str, Sequence[Change]]
) -> bool:
    """Take the backend's weights out of each DiT whose files and LoRAs hold none of them, if it can do without."""
    backend, dropped = components.backend, False
    for name, part in dits(parts).items():
        layers = dict(_attention_layers(part.module))
        own = {name: p for prefix, layer in layers.items() for name, p in layer.named_parameters(prefix)}
        supplied = own.keys() & {change.name for change in changes.get(name, ()) if change.replaces}
        if not (supplied or (own and backend.without_weights)):
            continue
        stored = part.stored(components.model.checkpoint)
        if any(piece.stored in stored for piece in part.naming(stored).pieces(own)):
            continue
        if supplied:
            part._absent = set(own) if backend.without_weights else supplied
        else:
            dropped = True
            for layer in layers.values():
                layer.weights = None
    return dropped


def footprint(part: Weights, runtime: Runtime, transforms: Collection[Transform]) -> Footprint:
    blocks, is_dit = part.named_blocks(), isinstance(part.module, DiT)
    sizes = {name: x.numel() * part.dtype_of(name, runtime).itemsize for name, x in tensors_of(part.module).items()}
    sizes |= dict.fromkeys(part.left_in_files(), 0)
    for transform, (prefix, block) in itertools.product(transforms, blocks.items()):
        sizes |= {f"{prefix}.{name}": size for name, size in transform.sizes(block).items()}
    streamed = sizes.keys() - dict(part.module.named_buffers()).keys()
    each = tuple(sum(sizes[name] for name in streamed if name.startswith(f"{prefix}.")) for prefix in blocks)
    return Footprint(sum(sizes.values()), each, is_dit)


def wants_fusing(kernels: str, parts: Mapping[str, Part], runtime: Runtime) -> bool:
    if kernels != "auto":
        return kernels == "triton"
    modules = [part.module for part in parts.values() if isinstance(part, Weights)]
    large = sum(p.numel() for module in modules for p in module.parameters()) >= _LEAST_PARAMETERS_TO_FUSE
    return large and runtime.device.type == "cuda" and runtime.dtype != torch.float32


def seconds_saved(request: Request, geometry: Geometry) -> float:
    """Roughly what fused kernels save on a request, at the rates of a DiT of 1.3 B parameters on an H200."""
    pixels, passes = request.num_frames * request.height * request.width, request.num_inference_steps
    activations = math.prod(geometry.grid) * geometry.layers * geometry.heads * geometry.head_dim
    return 4e-8 * pixels + 2e-10 * activations * passes * (2 if request.guided else 1)


def load_parts(parts: Mapping[str, Part], components: Components, fused: bool, load: Callable[[], None]) -> bool:
    """Compile the parts' kernels while `load` runs, and say whether the fused ones can be used."""
    runtime = components.runtime
    failure = triton_obstacle(runtime.device) if fused else None
    weights = [part for part in parts.values() if isinstance(part, Weights)]

    def warm(warm_up: Callable[[torch.device, torch.dtype], None], dtype: torch.dtype) -> None:
        with runtime.current(), torch.no_grad():
            warm_up(runtime.device, dtype)

    if fused and not failure:
        import triton  # noqa: F401 (its circular imports are not safe on several threads at once)

    # Reading files and compiling both release the GIL, so the compiler's time hides behind the disk's.
    with ThreadPoolExecutor(8) as pool:
        compiling = []
        if fused and not failure and runtime.device.type == "cuda":
            compiling = [
                pool.submit(warm, job, p.dtype or runtime.dtype) for p in weights for job in warm_ups(p.module)
            ]
        if runtime.device.type == "cuda":
            # A backend that fails here will fail again in its first call, which reports it.
            layers = [layer for part in dits(parts).values() for _, layer in _attention_layers(part.module)]
            for shape in {(layer.heads, layer.head_dim) for layer in layers}:
                pool.submit(warm, functools.partial(components.backend.warm_up, *shape), runtime.dtype)
        load()
    failure = failure or next((describe(error) for job in compiling if (error := job.exception())), None)
    if failure and components.options.kernels == "triton":
        raise VcoreError(f"the Triton kernels cannot run: {failure}")
    if failure:
        log.warning(f"running without fused kernels, which is slower: {failure}")
    return fused and not failure
