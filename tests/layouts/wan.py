"""Tiny Wans under the names of Wan-AI's modules, which ComfyUI keeps.

The names follow `wan/modules/` of Wan-Video/Wan2.1 and Wan2.2, and owe nothing to vcore's maps.
"""

import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import diffusers
import torch
import transformers
from safetensors.torch import save_file

from tests.wan.tiny import randomised
from vcore_demo import FOLDER
from vcore_wan.layouts.original import _VAE_21, _VAE_22

KINDS = ("t2v", "i2v", "flf2v", "vace", "ti2v", "experts")
UMT5, CLIP = "models_t5_umt5-xxl-enc-bf16.pth", "models_clip_open-clip-xlm-roberta-large-vit-huge-14.pth"

# Pairs of a pattern in diffusers' or transformers' names and what replaces it, in order.
DIT = r"""
    condition_embedder.time_embedder.linear_1 time_embedding.0
    condition_embedder.time_embedder.linear_2 time_embedding.2
    condition_embedder.text_embedder.linear_1 text_embedding.0
    condition_embedder.text_embedder.linear_2 text_embedding.2   condition_embedder.time_proj time_projection.1
    condition_embedder.image_embedder img_emb   pos_embed emb_pos   img_emb.norm1 img_emb.proj.0   ff.net.0.proj proj.1
    ff.net.2 proj.3   img_emb.norm2 img_emb.proj.4   attn1 self_attn   attn2 cross_attn   to_out.0 o   to_([qkv]) \1
    add_([kv])_proj \1_img   norm_added_k norm_k_img   norm2 norm3   ffn.net.0.proj ffn.0   ffn.net.2 ffn.2
    ^proj_out head.head   proj_in before_proj   proj_out after_proj   ^scale_shift_table head.modulation
    scale_shift_table modulation
"""
TEXT = r"""
    shared token_embedding   encoder.final_layer_norm norm   encoder.block blocks
    layer.0.SelfAttention.relative_attention_bias pos_embedding.embedding   layer.0.SelfAttention attn
    layer.0.layer_norm norm1   layer.1.layer_norm norm2   layer.1.DenseReluDense ffn   wi_0 gate.0   wi_1 fc1
    \.wo .fc2
"""
VISION = r"""
    ^(vision_model.)? visual.   embeddings.class_embedding cls_embedding   embeddings.patch patch
    embeddings.position_embedding.weight pos_embedding   pre_layrnorm pre_norm   post_layernorm post_norm
    encoder.layers transformer   layer_norm norm   self_attn attn   out_proj proj   mlp.fc1 mlp.0   mlp.fc2 mlp.2
"""
VAE = r"""
    \.norm1 .residual.0   \.conv1 .residual.2   \.norm2 .residual.3   \.conv2 .residual.6   conv_shortcut shortcut
    ^quant_conv conv1   post_quant_conv conv2   conv_in conv1   norm_out head.0   conv_out head.2
    mid_block.resnets.0 middle.0   mid_block.attentions.0 middle.1   mid_block.resnets.1 middle.2
    (up|down)_blocks.(\d).resnets \1samples.\2.\1samples   down_blocks.(\d).downsampler downsamples.\1.downsamples.1
    up_blocks.(\d).upsampler(s.0)? upsamples.\1.upsamples.2   down_blocks downsamples
"""


def renamed(module, table, without="$^"):
    return respelt(module.state_dict(), table, without)


def respelt(state, table, without="$^"):
    words, tensors = table.split(), {}
    for name, tensor in state.items():
        if not re.search(without, name):
            for old, new in zip(words[::2], words[1::2], strict=True):
                name = re.sub(old, new, name, count=1)
            tensors[name] = tensor.clone()
    return tensors


def vae_tensors(vae):
    tensors = renamed(vae, VAE)
    if vae.config.is_residual:
        return tensors
    # Wan2.1's decoder is one row of layers: here two residual blocks and an upsampler for each level.
    flat = re.compile(r"upsamples\.(\d)\.upsamples\.(\d)")
    return {flat.sub(lambda m: f"upsamples.{3 * int(m[1]) + int(m[2])}", name): x for name, x in tensors.items()}


def clip_tensors(clip):
    tensors = renamed(clip, VISION, "visual_projection")
    for name in [name for name in tensors if ".q_proj." in name]:
        tensors[name.replace("q_proj", "to_qkv")] = torch.cat([tensors.pop(name.replace("q_", f"{x}_")) for x in "qkv"])
    tensors["visual.cls_embedding"] = tensors["visual.cls_embedding"][None, None]
    tensors["visual.pos_embedding"] = tensors["visual.pos_embedding"][None]
    return tensors | dict.fromkeys(("log_scale", "visual.head", "textual.token_embedding.weight"), torch.ones(1))


@dataclass
class Both:
    """`dits` holds each expert's tensors."""

    diffusers: Path
    original: Path
    dits: list


def save_both(kind, root):
    torch.manual_seed(KINDS.index(kind))
    tokenizer, has_clip = transformers.T5Tokenizer.from_pretrained(FOLDER / "tokenizer"), kind in ("i2v", "flf2v")
    text = transformers.UMT5Config(vocab_size=len(tokenizer), d_model=24, d_kv=8, d_ff=32, num_layers=2, num_heads=2)
    own = _VAE_22 | {"in_channels": 12, "scale_factor_spatial": 16} if kind == "ti2v" else _VAE_21
    vae = diffusers.AutoencoderKLWan(**own | {"base_dim": 4, "decoder_base_dim": 4, "num_res_blocks": 1})
    latent = vae.config.z_dim
    sizes = {"num_attention_heads": 1, "text_dim": 24, "freq_dim": 32, "ffn_dim": 40, "num_layers": 2}
    sizes |= {"in_channels": 36 if has_clip else latent, "out_channels": latent}
    sizes |= {"image_dim": 160, "added_kv_proj_dim": 128} if has_clip else {}
    sizes |= {"flf2v": {"pos_embed_seq_len": 514}, "vace": {"vace_layers": [0]}}.get(kind, {})
    network = diffusers.WanVACETransformer3DModel if kind == "vace" else diffusers.WanTransformer3DModel
    dits = [randomised(network(**sizes)) for _ in range(2 if kind == "experts" else 1)]
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    parts = {"tokenizer": tokenizer, "vae": randomised(vae), "scheduler": scheduler, "transformer": dits[0]}
    parts["text_encoder"] = randomised(transformers.UMT5EncoderModel(text))
    parts |= {"experts": {"transformer_2": dits[-1], "boundary_ratio": 0.875}, "ti2v": {"expand_timesteps": True}}.get(
        kind, {}
    )
    (original := root / "original").mkdir()
    if has_clip:
        clip = {"hidden_size": 160, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
        clip = transformers.CLIPVisionConfig(**clip, patch_size=14, hidden_act="gelu")
        parts["image_encoder"] = randomised(transformers.CLIPVisionModelWithProjection(clip))
        parts["image_processor"] = transformers.CLIPImageProcessorPil(
            size={"height": 224, "width": 224}, do_center_crop=False
        )
        torch.save(clip_tensors(parts["image_encoder"]), original / CLIP)
    pipeline = "WanImageToVideoPipeline" if has_clip else "WanVACEPipeline" if kind == "vace" else "WanPipeline"
    getattr(diffusers, pipeline)(**parts).save_pretrained(root / "diffusers")

    shutil.copytree(root / "diffusers/tokenizer", original / "google/umt5-xxl")
    torch.save(renamed(parts["text_encoder"], TEXT, "embed_tokens"), original / UMT5)
    torch.save(vae_tensors(vae), original / f"Wan2.{2 if kind == 'ti2v' else 1}_VAE.pth")
    config = {"_class_name": "WanModel", "model_type": kind.replace("experts", "t2v"), "dim": 128, "ffn_dim": 40}
    config |= {"freq_dim": 32, "in_dim": sizes["in_channels"], "out_dim": latent, "num_heads": 1, "num_layers": 2}
    config |= {"_class_name": "VaceWanModel", "vace_layers": [0], "vace_in_dim": 96} if kind == "vace" else {}
    dits = [renamed(dit, DIT, "norm_added_q") for dit in dits]
    for name, tensors in zip(("high_noise_model", "low_noise_model") if len(dits) > 1 else ".", dits, strict=True):
        (folder := original / name).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        shards = {
            key: f"diffusion_pytorch_model-0000{1 + at % 2}-of-00002.safetensors" for at, key in enumerate(tensors)
        }
        for shard in set(shards.values()):
            save_file({key: x for key, x in tensors.items() if shards[key] == shard}, folder / shard)
        (folder / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    return Both(root / "diffusers", original, dits)
