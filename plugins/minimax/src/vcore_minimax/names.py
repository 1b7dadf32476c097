"""Our tensors' names against those of diffusers, and those that MiniMax and ComfyUI share."""

from vcore.namemap import NameMap, Rule

_GATE = "attend.weights.to_gate_compress"
# Another backend than VSA has no use for its gates.
_UNUSED = ("rope.inv_freq", "*.to_gate_compress.*")


def _diffusers_block(ours: str, stored: str) -> list[Rule]:
    return [
        Rule(f"{ours}.qkv", tuple(f"{stored}.attn.to_{x}" for x in "qkv")),
        Rule(f"{ours}.out", f"{stored}.attn.to_out.0"),
        Rule(f"{ours}.q_norm", f"{stored}.attn.norm_q"),
        Rule(f"{ours}.k_norm", f"{stored}.attn.norm_k"),
        Rule(f"{ours}.{_GATE}", f"{stored}.attn.to_gate_compress"),
        Rule((f"{ours}.ffn.value", f"{ours}.ffn.gate"), f"{stored}.ff.net.0.proj"),
        Rule(f"{ours}.ffn.down", f"{stored}.ff.net.2"),
        Rule(ours, stored),
    ]


def _original_block(ours: str, stored: str) -> list[Rule]:
    return [
        Rule(f"{ours}.qkv", f"{stored}.attn.qkv_proj"),
        Rule(f"{ours}.out", f"{stored}.attn.out_proj"),
        Rule(f"{ours}.q_norm", f"{stored}.attn.q_norm"),
        Rule(f"{ours}.k_norm", f"{stored}.attn.k_norm"),
        Rule(f"{ours}.{_GATE}", f"{stored}.attn.to_gate_compress"),
        Rule((f"{ours}.ffn.gate", f"{ours}.ffn.value"), f"{stored}.mlp.fc1"),
        Rule(f"{ours}.ffn.down", f"{stored}.mlp.fc2"),
        Rule(ours, stored),
    ]


# Ours, diffusers' and MiniMax's.
_OUTSIDE = (
    ("video_in", "proj_in", "video_patch_proj"),
    ("audio_in", "audio_proj_in", "audio_patch_proj"),
    ("text_in", "context_embedder", "condition_proj"),
    ("text_norm", "token_refiner.final_norm", "token_refiner.final_norm"),
    ("modulation.time_up", "time_embedder.linear_1", "time_embedder.proj_in"),
    ("modulation.time_down", "time_embedder.linear_2", "time_embedder.proj_out"),
    ("modulation.curve", "adaln_t_table", "adaln_t_table"),
    ("modulation.layers.{n}", "transformer_blocks.{n}.adaln_proj.linear", "blocks.{n}.adaln_proj.linear"),
    ("modulation.head", "norm_out.linear", "final_layer.adaln_proj.linear"),
    ("head_norm", "norm_out.norm", "final_layer.norm"),
    ("video_out", "proj_out", "final_layer.video_out"),
    ("audio_out", "audio_proj_out", "final_layer.audio_out"),
)

DIT = NameMap(
    *_diffusers_block("blocks.{n}", "transformer_blocks.{n}"),
    *_diffusers_block("refiner.{n}", "token_refiner.refiner_blocks.{n}"),
    *(Rule(ours, stored) for ours, stored, _ in _OUTSIDE),
    unused=_UNUSED,
)
COMFYUI_DIT = NameMap(
    *_original_block("blocks.{n}", "blocks.{n}"),
    *_original_block("refiner.{n}", "token_refiner.blocks.{n}"),
    *(Rule(ours, stored) for ours, _, stored in _OUTSIDE),
    unused=_UNUSED,
)

# ComfyUI's VAEs hold these as tensors, and the other layouts in their configurations.
STATISTICS = ("latents_mean", "latents_std")
_VIT = "decoder.transformer_blocks.{n}"
_DECODER_REST = (
    Rule("post_quant_conv", "post_quant_conv"),
    Rule("registers", "decoder.register_tokens"),
    Rule("norm_out", "decoder.norm_out"),
    Rule("head", "decoder.proj_out"),
)
_NOT_DECODER = ("encoder.*", "quant_conv.*", "decoder.mask_token", *STATISTICS)
DECODER = NameMap(
    *_diffusers_block("blocks.{n}", _VIT), Rule("embed", "decoder.proj_in"), *_DECODER_REST, unused=_NOT_DECODER
)
ORIGINAL_DECODER = NameMap(
    Rule("blocks.{n}.qkv", f"{_VIT}.attn.to_qkv"),
    Rule("blocks.{n}.out", f"{_VIT}.attn.to_out"),
    Rule(("blocks.{n}.ffn.gate", "blocks.{n}.ffn.value"), f"{_VIT}.ff.w1"),
    Rule("blocks.{n}.ffn.down", f"{_VIT}.ff.w2"),
    Rule("blocks.{n}", _VIT),
    Rule("embed", "decoder.x_embedder"),
    *_DECODER_REST,
    unused=_NOT_DECODER,
)

_NOT_ENCODER = ("decoder.*", "post_quant_conv.*", *STATISTICS)
ENCODER = NameMap(unused=_NOT_ENCODER)
ORIGINAL_ENCODER = NameMap(
    Rule("encoder.down_blocks.{n}.resnets.{m}.conv_shortcut", "encoder.down.{n}.block.{m}.nin_shortcut"),
    Rule("encoder.down_blocks.{n}.resnets", "encoder.down.{n}.block"),
    Rule("encoder.down_blocks.{n}.downsamplers.0", "encoder.down.{n}.downsample"),
    unused=_NOT_ENCODER,
)
