"""Reads a LoRA file of any dialect into layers, without knowing the model."""

import re
from collections.abc import Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torch import Tensor

from vcore.checkpoint._single_file import is_marker, unwrapped
from vcore.errors import VcoreError
from vcore.lora._alpha import for_folder, peft_settings, scale
from vcore.tensorfile import StoredTensor, read_header
from vcore.weights import read_tensor

MAX_BYTES = 16 << 30
# Unlike `transformer`, which is the usual prefix for any DiT, this means the first one alone.
FIRST_EXPERT = "transformer_1"
# The roles of tensors that replace a parameter.
WHOLE = ("set", "weight", "bias")

_KEY = re.compile(
    r"""(?P<layer>.+?)\.(
        (?P<down>(lora_A|lora_down|(lora|lora_linear_layer)\.down)(\.[^.]+)?\.weight|lora_A)
      | (?P<up>(lora_B|lora_up|(lora|lora_linear_layer)\.up)(\.[^.]+)?\.weight|lora_B)
      | (?P<up_bias>(lora_B|lora_up)(\.[^.]+)?\.bias)
      | (?P<magnitude>dora_scale|magnitude|lora_magnitude_vector(\.[^.]+)??(\.weight)?)
      | (?P<lycoris>hada_w[12]_[ab]|lokr_w[12](_[ab])?)(\.default)?
      | (?P<alpha>alpha|lora_alpha) | (?P<rank>lora_rank)
      | (?P<diff>diff|diff_param|w_norm) | (?P<diff_b>diff_b|b_norm) | (?P<diff_m>diff_m)
      | (?P<set>set_weight|set_param) | (?P<weight>(base_layer\.)?weight) | (?P<bias>(base_layer\.)?bias)
    )""",
    re.VERBOSE,
)
_PREFIX = re.compile(
    r"((?P<folder>transformer(_[0-9]+)?|dit2)\.|(base_model|model|module|diffusion_model|unet|pipe|dit)\.)*"
    r"([A-Za-z0-9_]*?lora_(unet_+|transformer_)?|lycoris_)?"
)
# Skipping these keys as unmatched would merge other weights than were trained.
_OTHER_METHODS = {
    "Tucker-decomposed LoCon": re.compile(r"\.lora_mid\."),
    "Tucker-decomposed LoHa or LoKr": re.compile(r"\.(hada_t[12]|lokr_t2)"),
}
# The tensor whose rows are a layer's rank. A LoKr of two whole factors has none, and is not scaled.
_RANKED = ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b")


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
    role = match["lycoris"] or role
    layer = unwrapped(match["layer"])
    prefix = _PREFIX.match(layer)
    assert prefix
    # DiffSynth's name for the second expert.
    folder = "transformer_2" if prefix["folder"] == "dit2" else prefix["folder"]
    return folder, layer[prefix.end() :], role


def _roles(keys: Iterable[str]) -> set[str]:
    return {parts[2] for key in keys if (parts := split_key(key))}


def has_whole_tensors(path: Path) -> bool:
    return not _roles(read_header(path)).isdisjoint(WHOLE)


def _check_kind(path: Path, keys: Collection[str]) -> None:
    for method, pattern in _OTHER_METHODS.items():
        if key := next(filter(pattern.search, keys), None):
            raise VcoreError(f"{path} is a {method}, which cannot be merged as a LoRA: it has {key}")
    if (roles := _roles(keys)) and roles <= {"weight", "bias"}:
        raise VcoreError(f"{path} holds whole weights and is no LoRA. If it is a DiT, pass it with --transformer")
    if path.stat().st_size > MAX_BYTES:
        raise VcoreError(f"{path} is larger than {MAX_BYTES >> 30} GiB, the limit for a LoRA")


def _scale(layer: Layer, settings: Mapping[str, Any]) -> float:
    if not (rank := next((len(layer.tensors[role]) for role in _RANKED if role in layer.tensors), 0)):
        return 1.0
    if "rank" in layer.tensors and float(layer.tensors["rank"]) != rank:
        raise ValueError(f"{layer.keys['rank']} disagrees with the rank of its tensors, {rank}")
    alpha = float(layer.tensors["alpha"]) if "alpha" in layer.tensors else None
    return scale(layer.name, rank, alpha, for_folder(settings, layer.folder or "transformer"))


def _read(path: Path, key: str, stored: StoredTensor) -> Tensor:
    tensor = read_tensor(stored)
    if not tensor.numel() or not all(
        x.isfinite() for x in (tensor.float() if tensor.itemsize < 2 else tensor).aminmax()
    ):
        raise VcoreError(f"{path}: {key} is empty or holds NaN or infinity")
    return tensor


def read_layers(path: Path) -> tuple[list[Layer], list[str]]:
    """The file's layers, and the keys that no dialect has."""
    header = {key: stored for key, stored in read_header(path).items() if not is_marker(key)}
    _check_kind(path, header)
    layers: dict[tuple[str | None, str], Layer] = {}
    unknown = []
    for key in header:
        if not (parts := split_key(key)):
            unknown.append(key)
            continue
        folder, name, role = parts
        layer = layers.setdefault((folder, name.replace(".", "_")), Layer(name, folder))
        if role in layer.keys:
            raise VcoreError(f"{path} gives one tensor twice, as {layer.keys[role]} and {key}")
        layer.keys[role] = key

    def read(layer: Layer) -> None:
        layer.tensors = {role: _read(path, key, header[key]) for role, key in layer.keys.items()}

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(read, layers.values()))
    settings, where = peft_settings(path)
    said = (value for name, value in settings.items() if name.rpartition(".")[2] == "use_dora")
    if any(said) and "magnitude" not in _roles(header):
        raise VcoreError(f"{where} says that this is a DoRA, but it has no magnitudes")
    for layer in layers.values():
        try:
            layer.scale = _scale(layer, settings)
        except (ValueError, TypeError, AttributeError, ArithmeticError, RuntimeError, re.error) as error:
            raise VcoreError(f"{where}: cannot work out the scale of this LoRA: {error}") from None
    return list(layers.values()), unknown
