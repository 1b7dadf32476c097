"""Reads quantised safetensors files: ComfyUI's FP8, INT8 and NVFP4, and ModelOpt's FP8 and NVFP4."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.files import check_version, read_json
from vcore.tensorfile import FLOATS, StoredTensor, read_headers, read_metadata
from vcore.weights import read_tensor
from vcore_quant import fp4
from vcore_quant.columns import columns_of
from vcore_quant.packed import Packed, Smoothed
from vcore_quant.scaled import E4M3, Scaled
from vcore_quant.stored import PackedRows, RowReader, map_rows, read_rows

VERSION_KEY, VERSION = "vcore_quantize_version", "1"
_FP8 = {"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"}
# Activations are scaled as they come, so their stored scales are not needed. The others are hints to ComfyUI.
_UNNEEDED = (".input_scale", ".scale_input", "scaled_fp8", ".comfy_attention.config")
_MOST_MARK_BYTES = 1 << 16


def _finite(scale: Tensor, source: StoredTensor) -> Tensor:
    if not (scale := scale.float()).isfinite().all():
        raise VcoreError(f"{source.path} is damaged: it holds a weight's scale that is not finite")
    return scale


@dataclass(frozen=True)
class _ScaledRows(PackedRows):
    codes: StoredTensor
    scale: StoredTensor | None
    group: int = 1

    @property
    def row_bytes(self) -> int:
        return math.prod(self.codes.shape[1:]) + 4

    def read(self, first: int, count: int, reader: RowReader = read_rows) -> Packed:
        scale = _finite(read_tensor(self.scale), self.scale).view(-1, 1) if self.scale else torch.ones(1, 1)
        scale = scale.expand(count, 1) if len(scale) == 1 else scale[first : first + count]
        return Scaled(reader(self.codes, first, count), scale.clone(), self.group)


@dataclass(frozen=True)
class _FP4Rows(PackedRows):
    """ComfyUI tiles the scales. ModelOpt does not, and puts the low half of a byte first."""

    codes: StoredTensor
    scales: StoredTensor
    scale: StoredTensor
    comfyui: bool

    @property
    def row_bytes(self) -> int:
        return self.codes.shape[1] * 9 // 8

    def read(self, first: int, count: int, reader: RowReader = read_rows) -> Packed:
        return self._high_first(self._as_stored(first, count, reader))

    def read_columns(self, first: int, count: int, runs: Sequence[range]) -> Packed:
        return self._high_first(columns_of(self._as_stored(first, count, map_rows), runs))

    def _high_first(self, weight: Packed) -> Packed:
        for part in weight.modules():
            if isinstance(part, fp4.FP4) and not self.comfyui:
                part.codes.copy_(part.codes << 4 | part.codes >> 4)
        return weight

    def _as_stored(self, first: int, count: int, reader: RowReader) -> Packed:
        codes = reader(self.codes, first, count)
        if self.comfyui:
            above, blocks = first % 128, 2 * codes.shape[1] // fp4.BLOCK
            bands = read_rows(self.scales, first - above, fp4.tiled_shape(above + count, blocks)[0])
            scales = fp4.untile(bands)[above : above + count, :blocks].contiguous()
        else:
            scales = reader(self.scales, first, count).view(E4M3)
        return fp4.FP4(codes, scales, _finite(read_tensor(self.scale), self.scale).view(()))


@dataclass(frozen=True)
class _SmoothedRows(PackedRows):
    weight: PackedRows
    factors: StoredTensor

    @property
    def row_bytes(self) -> int:
        return self.weight.row_bytes

    def _factors(self) -> Tensor:
        return _finite(read_tensor(self.factors), self.factors)

    def read(self, first: int, count: int, reader: RowReader = read_rows) -> Packed:
        return Smoothed(self.weight.read(first, count, reader), self._factors())

    def read_columns(self, first: int, count: int, runs: Sequence[range]) -> Packed:
        factors = self._factors()
        own = torch.cat([factors[run.start : run.stop] for run in runs])
        return Smoothed(self.weight.read_columns(first, count, runs), own)


def _object(text: str | bytes, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise VcoreError(f"{what} must hold a JSON object")
    return value


def _mark(tensor: StoredTensor, layer: str) -> dict[str, Any]:
    readable = tensor.dtype == "U8" and 0 < math.prod(tensor.shape) <= _MOST_MARK_BYTES
    text = read_tensor(tensor).numpy().tobytes().strip(b"\0") if readable else b""
    return _object(text, f"{tensor.path}: {layer}.comfy_quant") if text else {}


def _listed_layers(files: Sequence[Path]) -> dict[str, Any]:
    layers: dict[str, Any] = {}
    for file in files:
        metadata = read_metadata(file)
        check_version(metadata.get(VERSION_KEY, VERSION), VERSION, file)
        what = f"{file}: _quantization_metadata"
        listed = _object(metadata.get("_quantization_metadata", "{}"), what).get("layers", {})
        if not isinstance(listed, dict):
            raise VcoreError(f"{what} must hold its layers by name")
        layers |= {name: mark if isinstance(mark, dict) else {"format": mark} for name, mark in listed.items()}
    return layers


def _check_modelopt(file: Path) -> None:
    """Nothing in the tensors tells its NVFP4 from ComfyUI's, and the wrong guess would give noise."""
    config = file.with_name("config.json")
    settings = read_json(config).get("quantization_config") if config.is_file() else None
    if not isinstance(settings, dict):
        raise VcoreError(
            f"{file} holds packed weights of an unknown format: it has none of ComfyUI's marks, "
            "and there is no config.json with a quantization_config beside it"
        )
    method, kind = settings.get("quant_method", "modelopt"), settings.get("quant_algo") or settings.get("quant_type")
    if method != "modelopt" or "NVFP4" not in str(kind).upper():
        raise VcoreError(f"{config} names the quantisation {method} ({kind}). Of packed ones, ModelOpt's NVFP4 is read")


def _is_scale(tensor: StoredTensor | None, *shapes: tuple[int, ...]) -> bool:
    return tensor is not None and tensor.dtype in FLOATS and (math.prod(tensor.shape) == 1 or tensor.shape in shapes)


def _fp4(
    name: str, weight: StoredTensor, scales: StoredTensor | None, scale: StoredTensor | None, comfyui: bool
) -> StoredTensor:
    if weight.dtype != "U8" or len(weight.shape) != 2 or 2 * weight.shape[1] % fp4.BLOCK:
        raise VcoreError(f"{weight.path}: {name} must be a matrix of bytes, in blocks of 16 values, to be NVFP4")
    rows, columns = weight.shape[0], 2 * weight.shape[1]
    shape = fp4.tiled_shape(rows, columns // fp4.BLOCK) if comfyui else (rows, columns // fp4.BLOCK)
    if not (scales and scales.dtype in ("F8_E4M3", "U8") and scales.shape == shape and scale and _is_scale(scale)):
        raise VcoreError(f"{weight.path}: {name} needs an E4M3 weight_scale of {list(shape)}, and one weight_scale_2")
    return replace(weight, shape=(rows, columns), packing=_FP4Rows(weight, scales, scale, comfyui))


def _scaled(name: str, weight: StoredTensor, scale: StoredTensor | None, mark: Mapping[str, Any]) -> StoredTensor:
    rows = weight.shape[:1]
    if (scale or weight.dtype == "I8") and not _is_scale(scale, rows, (*rows, 1)):
        raise VcoreError(f"{weight.path}: {name} needs one scale, or one for each row. Scales by block are not read")
    group = mark.get("convrot_groupsize", 256) if mark.get("convrot") else 1
    if type(group) is not int or group not in (1, 4, 16, 64, 256, 1024) or math.prod(weight.shape[1:]) % group:
        raise VcoreError(
            f"{weight.path}: {name}, of {list(weight.shape)}, cannot be rotated in groups of {group!r:.20}"
        )
    return replace(weight, packing=_ScaledRows(weight, scale, group))


def _smoothed(layer: str, weight: StoredTensor, tensors: dict[str, StoredTensor]) -> StoredTensor:
    """An NVFP4 weight with the scales that AWQ gave its inputs, if it has any."""
    name = f"{layer}.pre_quant_scale"
    if not isinstance(weight.packing, _FP4Rows) or not (factors := tensors.pop(name, None)):
        return weight
    if factors.dtype not in FLOATS or factors.shape != weight.shape[1:]:
        raise VcoreError(f"{weight.path}: {name} must hold a float for each of the layer's {weight.shape[1]} inputs")
    return replace(weight, packing=_SmoothedRows(weight.packing, factors))


def _layer(layer: str, tensors: dict[str, StoredTensor], mark: Mapping[str, Any]) -> StoredTensor:
    """A layer's weight with its packing. Its scales leave `tensors`."""
    name, kind = f"{layer}.weight", mark.get("format")
    weight = tensors[name]
    scale = tensors.pop(f"{layer}.weight_scale", None) or tensors.pop(f"{layer}.scale_weight", None)
    second = tensors.pop(f"{layer}.weight_scale_2", None)
    if weight.dtype in FLOATS:  # Converters list, or give a scale to, some layers that they then leave alone.
        return _scaled(name, weight, scale, {}) if scale else weight
    if kind is None and weight.dtype == "U8":
        _check_modelopt(weight.path)
        return _fp4(name, weight, scale, second, comfyui=False)
    if kind == "nvfp4":
        return _fp4(name, weight, scale, second, comfyui=True)
    if isinstance(kind, str) and kind in _FP8 and weight.dtype in ("U8", _FP8[kind]):
        return _scaled(name, replace(weight, dtype=_FP8[kind]), scale, mark)
    if (kind, weight.dtype) == ("int8_tensorwise", "I8") or (kind is None and weight.dtype in _FP8.values()):
        return _scaled(name, weight, scale, mark)
    # It is refused under this name if it is needed, which a text encoder that is bundled with a DiT is not.
    return weight if kind is None else replace(weight, dtype=f"{weight.dtype} in the format {kind!s:.40}")


def read(files: Sequence[Path]) -> dict[str, StoredTensor] | None:
    try:
        tensors = read_headers(files)
    except VcoreError:  # It may be another plugin's. If not, the core says what is wrong with it.
        return None
    tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith(_UNNEEDED)}
    listed = _listed_layers(files)
    for layer in [name.removesuffix(".weight") for name in tensors if name.endswith(".weight")]:
        # The header may name layers without the prefix that the tensors have.
        spellings = (layer.split(".", dropped)[-1] for dropped in range(3))
        mark: dict[str, Any] = next((listed[name] for name in spellings if name in listed), {})
        if own := tensors.pop(f"{layer}.comfy_quant", None):
            mark = _mark(own, layer) or mark
        tensors[f"{layer}.weight"] = _smoothed(layer, _layer(layer, tensors, mark), tensors)
    bare = {name: x for name, x in tensors.items() if x.dtype in _FP8.values() and not x.packing}
    return tensors | {name: _scaled(name, tensor, None, {}) for name, tensor in bare.items()}
