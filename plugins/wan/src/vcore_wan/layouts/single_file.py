"""Tells from a DiT's tensors what it is, and which published checkpoint has the rest."""

import math
from collections.abc import Mapping
from typing import Any

from vcore.checkpoint import Checkpoint, Layout
from vcore.errors import VcoreError
from vcore.tensorfile import StoredTensor

# The tensors that give the sizes, by the publisher's name and by diffusers'.
_TEXT = "text_embedding.0.weight", "condition_embedder.text_embedder.linear_1.weight"
_TIME = "time_embedding.0.weight", "condition_embedder.time_embedder.linear_1.weight"
_FFN = "blocks.0.ffn.0.weight", "blocks.0.ffn.net.0.proj.weight"
_HEAD = "head.head.weight", "proj_out.weight"
_IMAGE = "img_emb.proj.1.weight", "condition_embedder.image_embedder.ff.net.0.proj.weight"
_POSITIONS = "img_emb.emb_pos", "condition_embedder.image_embedder.pos_embed"
# Models that were built on Wan, by a layer that each adds. Source: ComfyUI's model_detection.py.
_RELATIVES = {
    "control_adapter.": "Fun Camera",
    "ref_conv.": "Fun Control",
    "casual_audio_encoder.": "S2V",
    "audio_proj.": "HuMo or another model that follows speech",
    "face_adapter.": "Animate",
}
_HEAD_DIM, _SMALL_WIDTH, _WAN22_CHANNELS = 128, 1536, 48
_PREFIXES = {"vae": "vae.", "text_encoder": "text_encoders.umt5xxl.transformer."}


def count(tensors: Mapping[str, StoredTensor], prefix: str) -> int:
    """How many numbered layers there are under a prefix."""
    return len({name.removeprefix(prefix).partition(".")[0] for name in tensors if name.startswith(prefix)})


def _config(tensors: Mapping[str, StoredTensor]) -> dict[str, Any] | None:
    def shape(*names: str) -> tuple[int, ...]:
        return next((tensors[name].shape for name in names if name in tensors), ())

    patch, vace, image = shape("patch_embedding.weight"), shape("vace_patch_embedding.weight"), shape(*_IMAGE)
    text, time, ffn, head = (shape(*names) for names in (_TEXT, _TIME, _FFN, _HEAD))
    if len(patch) != 5 or any(len(found) != 2 for found in (text, time, ffn, head)):
        return None
    layers, hints = count(tensors, "blocks."), count(tensors, "vace_blocks.")
    return {
        "patch_size": patch[2:],
        "num_attention_heads": patch[0] // _HEAD_DIM,
        "attention_head_dim": _HEAD_DIM,
        "in_channels": patch[1],
        "out_channels": head[0] // math.prod(patch[2:]),
        "text_dim": text[1],
        "freq_dim": time[1],
        "ffn_dim": ffn[0],
        "num_layers": layers,
        "image_dim": image[-1] if image else None,
        "pos_embed_seq_len": math.prod(positions[:-1]) if (positions := shape(*_POSITIONS)) else None,
        "vace_layers": tuple(range(0, layers, max(layers // hints, 1))) if hints else (),
        **({"vace_in_channels": vace[1]} if len(vace) == 5 else {}),
    }


def _base(dit: Mapping[str, Any], paired: bool, name: str) -> str:
    size = "1.3B" if dit["num_attention_heads"] * _HEAD_DIM <= _SMALL_WIDTH else "14B"
    if dit["out_channels"] == _WAN22_CHANNELS:
        return "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
    if dit["vace_layers"]:
        return f"Wan-AI/Wan2.1-VACE-{size}-diffusers"
    if dit["pos_embed_seq_len"]:
        return "Wan-AI/Wan2.1-FLF2V-14B-720P-diffusers"
    if dit["image_dim"]:  # These two have the same tensors.
        return f"Wan-AI/Wan2.1-I2V-14B-{'720P' if '720' in name else '480P'}-Diffusers"
    if dit["in_channels"] > dit["out_channels"]:
        return "Wan-AI/Wan2.2-I2V-A14B-Diffusers"
    return "Wan-AI/Wan2.2-T2V-A14B-Diffusers" if paired else f"Wan-AI/Wan2.1-T2V-{size}-Diffusers"


def layout(checkpoint: Checkpoint) -> Layout | None:
    tensors, paired = checkpoint.tensors("transformer"), "transformer_2" in checkpoint.single_files
    if not (dit := _config(tensors)):
        return None
    for prefix, relative in _RELATIVES.items():
        if any(name.startswith(prefix) for name in tensors):
            raise VcoreError(f"{checkpoint.name} is Wan {relative}, which vcore does not run")
    index: dict[str, Any] = {"transformer_2": ["diffusers", "WanTransformer3DModel"] if paired else [None, None]}
    index |= {} if paired else {"boundary_ratio": None}
    configs = {"model_index.json": index, "transformer/config.json": dit, "transformer_2/config.json": dit}
    version = 2 if dit["out_channels"] == _WAN22_CHANNELS else 1
    usual = {
        "text_encoder": r"(models_t5_)?umt5[-_]xxl.*",
        "vae": rf"wan[-_]?2[._]{version}[-_]vae([-_](bf16|fp16|fp32))?",
        **({"image_encoder": r"clip_vision_h|.*xlm-roberta-large-vit-huge-14.*"} if dit["image_dim"] else {}),
    }
    base = _base(dit, paired, checkpoint.single_files["transformer"].name)
    return Layout(base, configs, prefixes=_PREFIXES, usual_files=usual)
