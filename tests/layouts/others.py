"""The other families' tensors as their own programs name them. Nothing here comes from vcore's maps.

Each table respells diffusers' names. The tests have diffusers' converters turn the result back.
"""

import re

import torch

from tests.layouts.wan import respelt

# As `hyvideo/modules/` of Tencent's HunyuanVideo.
TENCENT = r"""
    x_embedder img_in   context_embedder.proj_in txt_in.input_embedder
    context_embedder.time_text_embed.timestep_embedder txt_in.t_embedder
    context_embedder.time_text_embed.text_embedder txt_in.c_embedder
    context_embedder.token_refiner.refiner_blocks txt_in.individual_token_refiner.blocks
    time_text_embed.timestep_embedder time_in   time_text_embed.guidance_embedder guidance_in
    time_text_embed.text_embedder.linear_1 vector_in.in_layer
    time_text_embed.text_embedder.linear_2 vector_in.out_layer
    (_in|t_embedder).linear_1 \1.mlp.0   (_in|t_embedder).linear_2 \1.mlp.2
    ^norm_out.linear final_layer.adaLN_modulation.1   ^proj_out final_layer.linear   net.0.proj fc1   net.2 fc2
    norm_out.linear adaLN_modulation.1   (refiner.*)attn.to_out.0 \1self_attn_proj   (refiner.*)attn.to_ \1self_attn_
    (refiner.*)\.ff \1.mlp   single_transformer_blocks single_blocks   (single.*)attn.norm_(.) \1\2_norm
    \.norm.linear .modulation.linear   proj_out linear2   transformer_blocks double_blocks
    norm1_context.linear txt_mod.linear   norm1.linear img_mod.linear   ff_context txt_mlp   \.ff .img_mlp
    attn.norm_added_(.) txt_attn_\1_norm   attn.norm_(.) img_attn_\1_norm   attn.to_add_out txt_attn_proj
    attn.to_out.0 img_attn_proj   attn.to_qkv img_attn_qkv   attn.add_qkv txt_attn_qkv
"""
# From Tencent's, as `comfy/supported_models.py` of ComfyUI.
COMFYUI = r"""
    (_in|t_embedder).mlp.0|(c_embedder).linear_1 \1\2.in_layer
    (_in|t_embedder).mlp.2|(c_embedder).linear_2 \1\2.out_layer
    (_mod|modulation).linear \1.lin   _attn_(qkv|proj) _attn.\1   mlp.fc1 mlp.0   mlp.fc2 mlp.2
    [._]q_norm.weight .norm.query_norm.scale   [._]k_norm.weight .norm.key_norm.scale
"""
# As `ltx_core/model/transformer/` of Lightricks' LTX-2, and the connectors as diffusers' convert_ltx2_to_diffusers.py.
LIGHTRICKS = r"""
    ^(audio_)?proj_in \1patchify_proj   ^(audio_)?time_embed \1adaln_single   prompt_adaln prompt_adaln_single
    av_cross_attn_(\w+)_scale_shift av_ca_\1_scale_shift_adaln_single
    av_cross_attn_[a-z]+_(\w+)_gate av_ca_\1_gate_adaln_single   norm_([qk]) \1_norm
    (video|audio)_a2v_cross_attn_scale_shift_table scale_shift_table_a2v_ca_\1
    _connector.transformer_blocks _connector.transformer_1d_blocks   _connector _embeddings_connector
    ^ model.diffusion_model.   .*?(video_|audio_)?text_proj_in text_embedding_projection.\1aggregate_embed
"""
# As `comfy/ldm/lightricks/vae/causal_video_autoencoder.py` of ComfyUI. The last levels come first, or they would clash.
LIGHTRICKS_VAE = r"""
    down_blocks.3.downsamplers.0 down_blocks.7   down_blocks.3.res down_blocks.6.res
    down_blocks.2.downsamplers.0 down_blocks.5   down_blocks.2.res down_blocks.4.res
    down_blocks.1.downsamplers.0 down_blocks.3   down_blocks.1.res down_blocks.2.res
    down_blocks.0.downsamplers.0 down_blocks.1   encoder.mid_block encoder.down_blocks.8
    up_blocks.2.upsamplers.0 up_blocks.5   up_blocks.2.res up_blocks.6.res
    up_blocks.1.upsamplers.0 up_blocks.3   up_blocks.1.res up_blocks.4.res
    up_blocks.0.upsamplers.0 up_blocks.1   up_blocks.0.res up_blocks.2.res   decoder.mid_block decoder.up_blocks.0
    resnets res_blocks   latents_(mean|std) per_channel_statistics.\1-of-means
"""
# As the index of MiniMax's FL2VA folder, which ComfyUI keeps.
MINIMAX = r"""
    ^transformer_blocks blocks   refiner_blocks blocks   ^proj_in video_patch_proj   audio_proj_in audio_patch_proj
    ^proj_out final_layer.video_out   audio_proj_out final_layer.audio_out   context_embedder condition_proj
    linear_1 proj_in   linear_2 proj_out   norm_out.norm final_layer.norm
    norm_out.linear final_layer.adaln_proj.linear
    norm_([qk]) \1_norm   to_qkv qkv_proj   to_out.0 out_proj   ff.net.0.proj mlp.fc1   ff.net.2 mlp.fc2
"""


def fused(tensors, names, joined):
    tensors = dict(tensors)
    for name in [name for name in tensors if names[0] in name]:
        if all(name.replace(names[0], part) in tensors for part in names):
            parts = [tensors.pop(name.replace(names[0], part)) for part in names]
            tensors[name.replace(names[0], joined)] = torch.cat(parts)
    return tensors


def halves_swapped(tensors, pattern):
    return {name: x.roll(len(x) // 2, 0) if re.search(pattern, name) else x for name, x in tensors.items()}


QKV = "attn.to_q.", "attn.to_k.", "attn.to_v."


def tencents(tensors):
    tensors = fused(fused(tensors, (*QKV, "proj_mlp."), "linear1."), QKV, "attn.to_qkv.")
    tensors = fused(tensors, [f"add_{x}_proj" for x in "qkv"], "add_qkv")
    return respelt(halves_swapped(tensors, "^norm_out"), TENCENT)


def minimaxs(tensors):
    return respelt(halves_swapped(fused(tensors, QKV, "attn.to_qkv."), "net.0.proj"), MINIMAX)
