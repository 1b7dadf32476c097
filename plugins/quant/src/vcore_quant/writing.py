"""Quantises one part of a checkpoint into ComfyUI's layout."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from vcore import Pipeline
from vcore.attention import SelfAttention
from vcore.errors import VcoreError, suggest
from vcore.parts import DiT, Weights
from vcore.runtime import Runtime
from vcore.transform import Transform, load_transformed
from vcore.weights import write_tensors
from vcore_quant.layout import stored_layer
from vcore_quant.quantiser import convertible
from vcore_quant.safetensors_files import VERSION, VERSION_KEY


def _narrowest(x: Tensor) -> Tensor:
    """In 16 bits where that loses nothing."""
    narrow = (x.to(dtype) for dtype in (torch.bfloat16, torch.float16))
    return next((y for y in narrow if torch.equal(y.float(), x)), x)


class _Collect(Transform):
    """Takes each block's tensors to the host as it loads, so that the device holds one block at a time."""

    def __init__(self, part: Weights, kind: str, report: Callable[[int], None]) -> None:
        super().__init__()
        self._names = part.other_names.get("comfyui") or part.other_names.get("original") or part.names
        self._kind, self._report, self._blocks = kind, report, list[str]()
        self.tensors: dict[str, Tensor] = {}

    def _add(self, ours: Mapping[str, Tensor], low_bit: Collection[str]) -> None:
        pieces = self._names.by_stored(ours)
        for name, tensor in self._names.to_stored(ours).items():
            if not tensor.isfinite().all():
                raise VcoreError(f"{name} holds values that are not finite")
            if all(piece.ours in low_bit for piece in pieces[name]):
                own = stored_layer(tensor, self._kind).items()
                self.tensors |= {name.removesuffix("weight") + ending: x.detach().cpu() for ending, x in own}
            else:
                self.tensors[name] = _narrowest(tensor).detach().to("cpu", copy=True)

    def apply(self, block: nn.Module, name: str) -> None:
        self._add(dict(block.named_parameters(name)), {f"{name}.{place}.weight" for place, _ in convertible(block)})
        for parameter in block.parameters():
            parameter.data = parameter.new_empty(0)
        self._blocks.append(f"{name}.")
        self._report(len(self._blocks))

    def finish(self, dit: nn.Module) -> None:
        self._add({name: x for name, x in dit.named_parameters() if not name.startswith(tuple(self._blocks))}, ())


def find_part(pipe: Pipeline, folder: str) -> Weights:
    """A DiT or a text encoder on the meta device, once its files have been fetched and checked."""
    with torch.device("meta"):
        parts = pipe.model.parts(Runtime(pipe.runtime.device, torch.float32)).values()
        found = {x.folder: x for x in parts if isinstance(x, Weights) and (isinstance(x.module, DiT) or x.encodes_text)}
        if folder not in found:
            raise VcoreError(f"this model has no part {folder!r} to quantise. {suggest(folder, found)}")
        part = found[folder]
        for layer in list(part.module.modules()) if pipe.checkpoint.trained_attention(folder) else ():
            if isinstance(layer, SelfAttention):
                layer.weights = pipe.attention[1].layer_weights(layer.heads, layer.head_dim)
    if not any(layer for block in part.named_blocks().values() for layer in convertible(block)):
        raise VcoreError(f"{folder} has no linear layers whose sides are multiples of 16, so nothing to quantise")
    pipe.checkpoint.fetch(part.files(pipe.checkpoint))
    part.check(pipe.checkpoint)
    return part


def write_part(
    pipe: Pipeline, part: Weights, kind: str, path: Path, overwrite: bool, report: Callable[[int], None]
) -> None:
    collect = _Collect(part, kind, report)
    with torch.no_grad():
        load_transformed(part, pipe.checkpoint, Runtime(pipe.runtime.device, torch.float32), [collect])
    write_tensors(path, collect.tensors, {VERSION_KEY: VERSION}, overwrite)
