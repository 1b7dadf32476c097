"""Finds a LoRA's alpha wherever its trainer put it: in tensors, in the header, or in a file beside it."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vcore.errors import VcoreError
from vcore.files import read_json
from vcore.lora._files import PEFT_CONFIG, PEFT_WEIGHTS, header_object
from vcore.tensorfile import read_header, read_metadata

# PEFT's configuration as JSON, from diffusers and from finetrainers.
_CONFIGS = ("lora_adapter_metadata", "lora_config")
_ALPHAS = ("lora_alpha", "network_alpha", "alpha")
# These initialisations subtract the first adapter from the base weights, which the file then depends on.
_CHANGED_BASE = {"pissa": "PiSSA", "olora": "OLoRA", "corda": "CorDA"}


def _plain_settings(path: Path) -> dict[str, Any]:
    """PEFT's settings, from a header that has an entry for each."""
    header = {key: text for key, text in read_metadata(path).items() if text not in ("", "None", "null")}
    settings: dict[str, Any] = {key: header[key] for key in _ALPHAS if key in header}
    settings |= {key: header[key].lower() in ("true", "1") for key in ("use_rslora", "use_dora") if key in header}
    if "alpha_pattern" in header:
        settings["alpha_pattern"] = header_object(path, "alpha_pattern")
    return settings


def _kohya_settings(path: Path) -> dict[str, Any]:
    # musubi-tuner's converter folds alpha into factors that it renames to lora_A and lora_B, and keeps the header.
    if not any(mark in key for mark in (".lora_down.", ".hada_", ".lokr_") for key in read_header(path)):
        return {}
    try:
        alpha = float(read_metadata(path).get("ss_network_alpha", 0))
    except ValueError:  # "None", or "Dynamic" after resizing.
        return {}
    return {"lora_alpha": alpha} if alpha else {}


def peft_settings(path: Path) -> tuple[Mapping[str, Any], Path]:
    """What the header or the file beside the weights says of the scale, in PEFT's terms, and where it was."""
    for key in _CONFIGS:
        if settings := header_object(path, key):
            return _plain_settings(path) | settings, path
    # The configuration in a folder of several LoRAs says nothing of any but PEFT's own.
    config = path.with_name(PEFT_CONFIG)
    if config.is_file() and (path.name == PEFT_WEIGHTS or len(list(path.parent.glob("*.safetensors"))) == 1):
        return read_json(config), config
    settings = _plain_settings(path)
    if settings.keys().isdisjoint(_ALPHAS):
        if path.name == PEFT_WEIGHTS and any(key.startswith("base_model.") for key in read_header(path)):
            raise VcoreError(f"{config} is missing, and only it holds this LoRA's alpha")
        settings |= _kohya_settings(path)
    return settings, path


def for_folder(settings: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """One DiT's settings. diffusers puts the folder's name before each."""
    own = {key.removeprefix(f"{folder}."): value for key, value in settings.items() if key.startswith(f"{folder}.")}
    return {**settings, **own}


def scale(layer: str, rank: int, own_alpha: float | None, settings: Mapping[str, Any]) -> float:
    """alpha / rank, or for rsLoRA, alpha / sqrt(rank). `own_alpha` is that of the layer's tensor, which comes first."""
    if method := _CHANGED_BASE.get(str(settings.get("init_lora_weights")).lower().partition("_")[0]):
        raise ValueError(f"it was trained with {method}, on altered base weights. Have PEFT convert it to a plain LoRA")
    patterns = settings.get("alpha_pattern") or {}
    candidates = [alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer)]
    candidates += [settings.get(key) for key in _ALPHAS]
    stated = next((float(alpha) for alpha in candidates if alpha is not None), None)
    if (alpha := stated if own_alpha is None else own_alpha) is None:
        return 1.0
    if not math.isfinite(alpha):
        raise ValueError(f"the alpha of {layer} is {alpha}")
    # A tensor that does not repeat the stated alpha has rsLoRA's factor folded in, for readers that know no rsLoRA.
    stabilised = settings.get("use_rslora") and (stated is None or math.isclose(alpha, stated, rel_tol=0.01))
    return alpha / (math.sqrt(rank) if stabilised else rank)
