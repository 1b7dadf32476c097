"""Wan-AI's own repositories. They configure only the DiT, so the other parts' settings are here.

Source: `wan/configs/` and `wan/modules/` of Wan-Video/Wan2.1 and Wan2.2 (Apache-2.0).
"""

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import PositiveInt

from vcore.checkpoint import Checkpoint, Layout
from vcore.configs import Config
from vcore.errors import VcoreError
from vcore.tensorfile import StoredTensor
from vcore_wan.layouts.single_file import count

Tensors = Mapping[str, StoredTensor]


def _numbers(text: str) -> list[float]:
    return list(map(float, text.split()))


_VAE_21 = {
    "latents_mean": _numbers(
        "-0.7571 -0.7089 -0.9113 0.1075 -0.1745 0.9653 -0.1517 1.5508 0.4134 -0.0715 0.5517 -0.3632 -0.1922 "
        "-0.9497 0.2503 -0.2921 "
    ),
    "latents_std": _numbers(
        "2.8184 1.4541 2.3275 2.6558 1.2196 1.7708 2.6052 2.0743 3.2687 2.1526 2.8652 1.5579 1.6382 1.1253 2.8251 "
        "1.916 "
    ),
}
_VAE_22 = {
    "base_dim": 160,
    "decoder_base_dim": 256,
    "z_dim": 48,
    "is_residual": True,
    "patch_size": 2,
    "out_channels": 12,
    "latents_mean": _numbers(
        "-0.2289 -0.0052 -0.1323 -0.2339 -0.2799 0.0174 0.1838 0.1557 -0.1382 0.0542 0.2813 0.0891 0.157 -0.0098 "
        "0.0375 -0.1825 -0.2246 -0.1207 -0.0698 0.5109 0.2665 -0.2108 -0.2158 0.2502 -0.2055 -0.0322 0.1109 "
        "0.1567 -0.0729 0.0899 -0.2799 -0.123 -0.0313 -0.1649 0.0117 0.0723 -0.2839 -0.2083 -0.052 0.3748 0.0152 "
        "0.1957 0.1433 -0.2944 0.3573 -0.0548 -0.1681 -0.0667 "
    ),
    "latents_std": _numbers(
        "0.4765 1.0364 0.4514 1.1677 0.5313 0.499 0.4818 0.5013 0.8158 1.0344 0.5894 1.0901 0.6885 0.6165 0.8454 "
        "0.4978 0.5759 0.3523 0.7135 0.6804 0.5833 1.4146 0.8986 0.5659 0.7069 0.5338 0.4889 0.4917 0.4069 0.4999 "
        "0.6866 0.4093 0.5709 0.6065 0.6415 0.4944 0.5726 1.2042 0.5458 1.6887 0.3971 1.06 0.3943 0.5537 0.5444 "
        "0.4089 0.7468 0.7744 "
    ),
}
_UMT5 = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
_CLIP = {
    "hidden_size": 1280,
    "intermediate_size": 5120,
    "num_hidden_layers": 32,
    "num_attention_heads": 16,
    "patch_size": 14,
    "hidden_act": "gelu",
}
_CLIP_HEAD_DIM, _TWO_IMAGES = 80, 2 * 257
_SCHEDULER = {"_class_name": "UniPCMultistepScheduler", "prediction_type": "flow_prediction", "use_flow_sigmas": True}
_EXPERTS = ("high_noise_model", "low_noise_model")


class _DiT(Config):
    model_type: str = "t2v"
    dim: PositiveInt
    ffn_dim: PositiveInt
    freq_dim: PositiveInt = 256
    in_dim: PositiveInt = 16
    out_dim: PositiveInt = 16
    num_heads: PositiveInt
    num_layers: PositiveInt
    eps: float = 1e-6
    vace_layers: tuple[int, ...] | None = None
    vace_in_dim: PositiveInt | None = None

    def as_diffusers(self) -> dict[str, Any]:
        layers = (self.vace_layers or range(0, self.num_layers, 2)) if self.model_type == "vace" else ()
        return {
            **self.model_dump(include={"ffn_dim", "freq_dim", "num_layers", "eps"}),
            "num_attention_heads": self.num_heads,
            "attention_head_dim": self.dim // self.num_heads,
            "in_channels": self.in_dim,
            "out_channels": self.out_dim,
            "vace_layers": tuple(layers),
            **({"vace_in_channels": self.vace_in_dim or self.in_dim} if layers else {}),
            "pos_embed_seq_len": _TWO_IMAGES if self.model_type == "flf2v" else None,
        }


def _umt5(tensors: Tensors) -> dict[str, int]:
    (words, width), heads = (
        tensors["token_embedding.weight"].shape,
        tensors["blocks.0.pos_embedding.embedding.weight"].shape[1],
    )
    inner, hidden = (tensors[f"blocks.0.{name}.weight"].shape[0] for name in ("attn.q", "ffn.fc1"))
    return dict(zip(_UMT5, (words, width, inner // heads, hidden, count(tensors, "blocks."), heads), strict=True))


def _vae(tensors: Tensors) -> dict[str, int]:
    blocks = sum(name.startswith("encoder.down") and name.endswith("residual.0.gamma") for name in tensors)
    return {
        "base_dim": tensors["encoder.conv1.weight"].shape[0],
        "decoder_base_dim": math.prod(tensors["decoder.head.0.gamma"].shape),
        "num_res_blocks": blocks // 4,
    }


def _clip(tensors: Tensors) -> dict[str, int]:
    hidden, width = tensors["visual.transformer.0.mlp.0.weight"].shape
    return dict(
        zip(_CLIP, (width, hidden, count(tensors, "visual.transformer."), width // _CLIP_HEAD_DIM), strict=False)
    )


def _sizes(checkpoint: Checkpoint, part: str, measure: Callable[[Tensors], dict[str, int]]) -> dict[str, int]:
    """What a part's file shows. One that has yet to be fetched, or has other names, counts as the published one."""
    with suppress(VcoreError, LookupError, ValueError):
        return measure(checkpoint.tensors(part))
    return {}


def layout(checkpoint: Checkpoint) -> Layout | None:
    experts = [folder for folder in _EXPERTS if checkpoint.has(f"{folder}/config.json")]
    folders = dict(zip(("transformer", "transformer_2"), experts or ["."], strict=False))
    file = f"{folders['transformer']}/config.json"
    if not checkpoint.has(file) or checkpoint.config(file).get("_class_name") not in ("WanModel", "VaceWanModel"):
        return None
    own = _DiT.read(checkpoint, file)
    is_22, has_clip = own.out_dim == _VAE_22["z_dim"], own.model_type in ("i2v", "flf2v") and not experts
    places = {
        **folders,
        "tokenizer": "google/umt5-xxl",
        "text_encoder": "models_t5_umt5-xxl-enc-bf16.pth",
        "vae": "Wan2.2_VAE.pth" if is_22 else "Wan2.1_VAE.pth",
        "image_encoder": "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth",
        "image_processor": Path(__file__).with_name("image_processor").as_posix(),
    }
    placed = replace(checkpoint, layout=Layout(places=places))
    text, clip = _UMT5 | _sizes(placed, "text_encoder", _umt5), _CLIP | _sizes(placed, "image_encoder", _clip)
    dit = own.as_diffusers() | {"text_dim": text["d_model"], "image_dim": clip["hidden_size"] if has_clip else None}
    index = {"_class_name": "WanPipeline", "expand_timesteps": is_22}
    configs: dict[str, Mapping[str, Any]] = {
        "model_index.json": index | {folder: ["diffusers", "WanTransformer3DModel"] for folder in folders},
        "scheduler/scheduler_config.json": _SCHEDULER,
        "text_encoder/config.json": text,
        "image_encoder/config.json": clip,
        "vae/config.json": (_VAE_22 if is_22 else _VAE_21) | _sizes(placed, "vae", _vae),
        **{f"{folder}/config.json": dit for folder in folders},
    }
    return Layout(configs=configs, places=places)
