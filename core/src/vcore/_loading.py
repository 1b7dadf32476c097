"""Builds, measures and loads a model's parts, and compiles their kernels meanwhile."""

import functools
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from vcore import _fp8
from vcore._placement import Footprint, spread
from vcore._registry import describe
from vcore._streaming import BlockStream
from vcore.attention import AttentionBackend, Geometry, SelfAttention
from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.layers import warm_ups
from vcore.lora._changes import Change, merge
from vcore.model import Model
from vcore.parts import DiT, Part, Weights
from vcore.request import Request
from vcore.runtime import Runtime, triton_obstacle
from vcore.weights import load_weights

log = logging.getLogger("vcore")

KERNELS = ("auto", "triton", "torch")
# A smaller model loads too quickly to hide a first compilation, and gains too little to repay it.
_LEAST_PARAMETERS_TO_FUSE = 500_000_000
# What a first compilation may add to a run, when the weights come from memory and so hide little of it.
COMPILING_SECONDS = 1.5


def dits(parts: Mapping[str, Part]) -> dict[str, Weights]:
    return {name: p for name, p in parts.items() if isinstance(p, Weights) and isinstance(p.module, DiT)}


def _attention_layers(dit: nn.Module) -> Iterator[tuple[str, SelfAttention]]:
    return ((name, layer) for name, layer in dit.named_modules() if isinstance(layer, SelfAttention))


def _blocks(part: Weights) -> dict[str, nn.Module]:
    names = {module: name for name, module in part.module.named_modules()}
    blocks = part.module.repeated_blocks() if isinstance(part.module, DiT) else part.blocks
    return {names[block]: block for block in blocks}


def build_parts(model: Model, backend: AttentionBackend, runtime: Runtime, fp8: bool) -> Mapping[str, Part]:
    """The model's parts on the meta device, with the backend's weights in each DiT."""
    with torch.device("meta"):
        parts = model.parts(runtime)
        for part in dits(parts).values():
            for _, layer in list(_attention_layers(part.module)):
                layer.weights = backend.layer_weights(layer.heads, layer.head_dim)
            for block in _blocks(part).values() if fp8 else ():
                _fp8.announce(block)
    return parts


def drop_absent_weights(
    parts: Mapping[str, Part],
    backend: AttentionBackend,
    checkpoint: Checkpoint,
    changes: Mapping[str, Sequence[Change]],
) -> bool:
    """Take the backend's weights out of each DiT whose files and LoRAs hold none of them, if it can do without."""
    dropped = False
    for name, part in dits(parts).items():
        layers = dict(_attention_layers(part.module))
        own = {name: p for prefix, layer in layers.items() for name, p in layer.named_parameters(prefix)}
        supplied = own.keys() & {change.name for change in changes.get(name, ()) if change.replaces}
        if not (supplied or (own and backend.without_weights)):
            continue
        stored = part.stored(checkpoint)
        if any(piece.stored in stored for piece in part.naming(stored).pieces(own)):
            continue
        if supplied:
            part._absent = set(own) if backend.without_weights else supplied
        else:
            dropped = True
            for layer in layers.values():
                layer.weights = None
    return dropped


def footprint(part: Weights, runtime: Runtime, fp8: bool) -> Footprint:
    blocks, is_dit = _blocks(part).values(), isinstance(part.module, DiT)
    narrow = {id(weight) for block in blocks for weight in _fp8.convertible(block)} if fp8 and is_dit else set()
    sizes = {
        id(parameter): parameter.numel() * (1 if id(parameter) in narrow else part.dtype_of(name, runtime).itemsize)
        for name, parameter in part.module.named_parameters()
    }
    each = tuple(sum(sizes[id(parameter)] for parameter in block.parameters()) for block in blocks)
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


@dataclass
class Parked:
    """A part's streamed blocks by name. They outlast its turns on the device."""

    count: int
    stream: BlockStream
    blocks: dict[str, nn.Module] = field(default_factory=dict)


def load_in_blocks(
    part: Weights,
    checkpoint: Checkpoint,
    runtime: Runtime,
    changes: Sequence[Change],
    fp8: bool,
    parked: Parked | None,
    then: Callable[[nn.Module], None] | None = None,
) -> nn.Module:
    """Load a part block by block, and merge, quantise and park each before the next takes room."""
    module, blocks, by_name = part.module, _blocks(part), dict[str, list[Change]]()
    for change in changes:
        by_name.setdefault(change.name, []).append(change)
    if lacking := by_name.keys() - dict(module.named_parameters()).keys():
        raise VcoreError(f"a LoRA changes {min(lacking)}, which this checkpoint lacks")
    dtypes = {name: part.dtype_of(name, runtime) for name, _ in module.named_parameters()}
    # Code of a plugin's own expects the whole module, as it is stored.
    whole = type(part).load is not Weights.load or (part.finish is not None and isinstance(module, DiT))
    pieces, stored = ([], {}) if whole and part.load(checkpoint, runtime) else part.pieces(checkpoint)

    def read(names: Collection[str]) -> None:
        own = [piece for piece in pieces if piece.ours in names]
        load_weights(
            module, own, stored, runtime.device, lambda name: torch.float32 if name in by_name else dtypes[name]
        )
        for name in set(part._absent).intersection(names):
            owner, _, attribute = name.rpartition(".")
            zeros = torch.zeros_like(module.get_parameter(name), dtype=dtypes[name], device=runtime.device)
            module.get_submodule(owner).register_parameter(attribute, nn.Parameter(zeros, requires_grad=False))
        for name in by_name.keys() & names:
            parameter = module.get_parameter(name)
            parameter.data = merge(parameter, by_name[name]).to(dtypes[name])

    members = {prefix: {name for name, _ in block.named_parameters(prefix)} for prefix, block in blocks.items()}
    streamed, converted = spread(parked.count, len(blocks)) if parked else [], 0
    for index, (prefix, block) in enumerate(blocks.items()):
        if parked and prefix in parked.blocks:
            module.set_submodule(prefix, parked.blocks[prefix])
            continue
        read(members[prefix])
        converted += fp8 and _fp8.convert(block)
        if then:
            then(block)
        if parked and index in streamed:
            parked.stream.add(block)
            parked.blocks[prefix] = block
    if fp8 and not converted:
        raise VcoreError("FP8 needs linear layers whose sides are multiples of 16, and this model has none")
    read(dtypes.keys() - set().union(*members.values()))
    if part.finish and not whole:
        part.finish(module)
    return module.eval()


def load_parts(
    parts: Mapping[str, Part],
    backend: AttentionBackend,
    runtime: Runtime,
    kernels: str,
    fused: bool,
    load: Callable[[], Any],
) -> bool:
    """Compile the parts' kernels while `load` runs, and say whether the fused ones can be used."""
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
                pool.submit(warm, functools.partial(backend.warm_up, *shape), runtime.dtype)
        load()
    failure = failure or next((describe(error) for job in compiling if (error := job.exception())), None)
    if failure and kernels == "triton":
        raise VcoreError(f"the Triton kernels cannot run: {failure}")
    if failure:
        log.warning(f"running without fused kernels, which is slower: {failure}")
    return fused and not failure
