"""Reads a LoRA file of any dialect into layers, without knowing the model."""

import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from vcore.errors import VcoreError, listing
from vcore.files import parse_json, read_json, user_path
from vcore.tensorfile import read_header, read_metadata
from vcore.weights import read_tensor

MAX_BYTES = 16 << 30
PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"

_KEY = re.compile(
    r"""(?P<layer>.+?)\.(
        (?P<down>(lora_A|lora_down|lora\.down)(\.[^.]+)?\.weight|lora_A)
      | (?P<up>(lora_B|lora_up|lora\.up)(\.[^.]+)?\.weight|lora_B)
      | (?P<up_bias>(lora_B|lora_up)(\.[^.]+)?\.bias)
      | (?P<alpha>alpha|lora_alpha) | (?P<rank>lora_rank)
      | (?P<diff>diff) | (?P<diff_b>diff_b) | (?P<diff_m>diff_m)
    )""",
    re.VERBOSE,
)
_PREFIX = re.compile(
    r"((?P<folder>transformer(_[0-9]+)?)\.|(base_model|model|diffusion_model|unet|pipe|dit)\.)*"
    r"([A-Za-z0-9_]*?lora_(unet_+|transformer_)?)?"
)
_MAGNITUDES = re.compile(r"\.(dora_scale|lora_magnitude_vector)(\.|$)")
_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass
class Layer:
    """The tensors that share a layer's name, and their keys, by role. `folder` is the DiT that the keys name."""

    name: str
    folder: str | None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    keys: dict[str, str] = field(default_factory=dict)
    scale: float = 1.0


def split_key(key: str) -> tuple[str | None, str, str] | None:
    """The DiT's folder if the key names one, the layer and the tensor's role."""
    if not (match := _KEY.fullmatch(key)):
        return None
    role = next(role for role, text in match.groupdict().items() if text and role != "layer")
    layer = _WRAPPERS.sub("", match["layer"])
    prefix = _PREFIX.match(layer)
    assert prefix
    return prefix["folder"], layer[prefix.end() :], role


def locate(file: str | os.PathLike[str]) -> Path:
    """The safetensors file, which a folder may stand for."""
    if not os.path.isdir(path := user_path(file)):  # noqa: PTH112 (pathlib's raises for a long name)
        return path
    files = sorted(path.glob("*.safetensors"))
    if len(chosen := [file for file in files if file.name == PEFT_WEIGHTS] or files) != 1:
        found = f"several: {listing(file.name for file in files)}. Name one" if files else "none"
        raise VcoreError(f"a LoRA's folder must hold one .safetensors file, and {path} has {found}")
    return chosen[0]


def peft_settings(path: Path) -> tuple[Mapping[str, Any], Path]:
    """PEFT's configuration, from diffusers' header entry or from the file beside the weights, and where it was."""
    if text := read_metadata(path).get("lora_adapter_metadata"):
        if not isinstance(settings := parse_json(text, path), dict):
            raise VcoreError(f"{path}: lora_adapter_metadata must be a JSON object")
        return settings, path
    # The configuration in a folder of several LoRAs says nothing of any but PEFT's own.
    config = path.with_name(PEFT_CONFIG)
    if config.is_file() and (path.name == PEFT_WEIGHTS or len(list(path.parent.glob("*.safetensors"))) == 1):
        return read_json(config), config
    if path.name == PEFT_WEIGHTS and any(key.startswith("base_model.") for key in read_header(path)):
        raise VcoreError(f"{config} is missing, and only it holds this LoRA's alpha")
    return {}, path


def _scale(layer: Layer, settings: Mapping[str, Any]) -> float:
    """alpha / rank."""

    def setting(name: str) -> Any:
        return settings.get(f"{layer.folder or 'transformer'}.{name}", settings.get(name))

    if setting("use_dora"):
        raise ValueError("it is a DoRA, which cannot be merged as a LoRA")
    rank, patterns = len(layer.tensors["down"]), setting("alpha_pattern") or {}
    if "rank" in layer.tensors and float(layer.tensors["rank"]) != rank:
        raise ValueError(f"{layer.keys['rank']} disagrees with the rank of its tensors, {rank}")
    own = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer.name))
    alpha = layer.tensors["alpha"] if "alpha" in layer.tensors else next(own, setting("lora_alpha"))
    if alpha is not None and not math.isfinite(float(alpha)):
        raise ValueError(f"the alpha of {layer.name} is {alpha}")
    return 1.0 if alpha is None else float(alpha) / (math.sqrt(rank) if setting("use_rslora") else rank)


def read_layers(path: Path) -> tuple[list[Layer], list[str]]:
    """The file's layers, and the keys that no dialect has."""
    header = read_header(path)
    if path.stat().st_size > MAX_BYTES:
        raise VcoreError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a LoRA")
    # Skipping these as unmatched would merge other weights than were trained.
    for key in filter(_MAGNITUDES.search, header):
        raise VcoreError(f"{path} is a DoRA, which cannot be merged as a LoRA: it has {key}")
    layers: dict[tuple[str | None, str], Layer] = {}
    unknown = []
    for key, stored in header.items():
        if not (parts := split_key(key)):
            unknown.append(key)
            continue
        folder, name, role = parts
        layer = layers.setdefault((folder, name.replace(".", "_")), Layer(name, folder))
        if role in layer.keys:
            raise VcoreError(f"{path} gives one tensor twice, as {layer.keys[role]} and {key}")
        layer.keys[role], layer.tensors[role] = key, read_tensor(stored)
        if not layer.tensors[role].numel() or not layer.tensors[role].float().isfinite().all():
            raise VcoreError(f"{path}: {key} is empty or holds NaN or infinity")
    settings, where = peft_settings(path)
    for layer in layers.values():
        try:
            layer.scale = _scale(layer, settings) if "down" in layer.tensors else 1.0
        except (ValueError, TypeError, AttributeError, RuntimeError, re.error) as error:
            raise VcoreError(f"{where}: cannot work out the scale of this LoRA: {error}") from None
    return list(layers.values()), unknown
