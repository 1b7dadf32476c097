"""Our tensor names against diffusers', and for the DiT also against the publisher's, which ComfyUI keeps."""

from vcore.namemap import NameMap, Rule


def _block(ours: str, *stored: str) -> Rule:
    """For `blocks`, and for VACE's `vace_blocks`."""
    return Rule(f"{{blocks}}.{{i}}.{ours}", tuple(f"{{blocks}}.{{i}}.{name}" for name in stored))


_DIFFUSERS = (
    Rule("patch", "patch_embedding"),
    Rule("vace_patch", "vace_patch_embedding"),
    Rule("time_in", "condition_embedder.time_embedder.linear_1"),
    Rule("time_out", "condition_embedder.time_embedder.linear_2"),
    Rule("time_modulation", "condition_embedder.time_proj"),
    Rule("text.up", "condition_embedder.text_embedder.linear_1"),
    Rule("text.down", "condition_embedder.text_embedder.linear_2"),
    Rule("image.norm_in", "condition_embedder.image_embedder.norm1"),
    Rule("image.up", "condition_embedder.image_embedder.ff.net.0.proj"),
    Rule("image.down", "condition_embedder.image_embedder.ff.net.2"),
    Rule("image.norm_out", "condition_embedder.image_embedder.norm2"),
    Rule("image.positions", "condition_embedder.image_embedder.pos_embed"),
    _block("modulation", "scale_shift_table"),
    _block("qkv", "attn1.to_q", "attn1.to_k", "attn1.to_v"),
    _block("q_norm", "attn1.norm_q"),
    _block("k_norm", "attn1.norm_k"),
    _block("out", "attn1.to_out.0"),
    # An attention backend's weights are stored directly under their block.
    Rule("{blocks}.{i}.attend.weights", "{blocks}.{i}"),
    _block("cross_norm", "norm2"),
    _block("cross_q", "attn2.to_q"),
    _block("cross_q_norm", "attn2.norm_q"),
    _block("text.kv", "attn2.to_k", "attn2.to_v"),
    _block("text.norm", "attn2.norm_k"),
    _block("image.kv", "attn2.add_k_proj", "attn2.add_v_proj"),
    _block("image.norm", "attn2.norm_added_k"),
    _block("cross_out", "attn2.to_out.0"),
    _block("ffn.up", "ffn.net.0.proj"),
    _block("ffn.down", "ffn.net.2"),
    Rule("modulation", "scale_shift_table"),
    Rule("head", "proj_out"),
)
# The published I2V checkpoints hold this norm, which no version of the model applies.
DIT = NameMap(*_DIFFUSERS, unused=["blocks.*.attn2.norm_added_q.weight"])

ORIGINAL = NameMap(
    Rule("patch", "patch_embedding"),
    Rule("vace_patch", "vace_patch_embedding"),
    Rule("time_in", "time_embedding.0"),
    Rule("time_out", "time_embedding.2"),
    Rule("time_modulation", "time_projection.1"),
    Rule("text.up", "text_embedding.0"),
    Rule("text.down", "text_embedding.2"),
    Rule("image.norm_in", "img_emb.proj.0"),
    Rule("image.up", "img_emb.proj.1"),
    Rule("image.down", "img_emb.proj.3"),
    Rule("image.norm_out", "img_emb.proj.4"),
    Rule("image.positions", "img_emb.emb_pos"),
    Rule("vace_blocks.{i}.proj_in", "vace_blocks.{i}.before_proj"),
    Rule("vace_blocks.{i}.proj_out", "vace_blocks.{i}.after_proj"),
    _block("qkv", "self_attn.q", "self_attn.k", "self_attn.v"),
    _block("q_norm", "self_attn.norm_q"),
    _block("k_norm", "self_attn.norm_k"),
    _block("out", "self_attn.o"),
    Rule("{blocks}.{i}.attend.weights", "{blocks}.{i}"),
    _block("cross_norm", "norm3"),
    _block("cross_q", "cross_attn.q"),
    _block("cross_q_norm", "cross_attn.norm_q"),
    _block("text.kv", "cross_attn.k", "cross_attn.v"),
    _block("text.norm", "cross_attn.norm_k"),
    _block("image.kv", "cross_attn.k_img", "cross_attn.v_img"),
    _block("image.norm", "cross_attn.norm_k_img"),
    _block("cross_out", "cross_attn.o"),
    _block("ffn.up", "ffn.0"),
    _block("ffn.down", "ffn.2"),
    Rule("modulation", "head.modulation"),
    Rule("head", "head.head"),
)

# FastVideo's LoRA extraction keeps the names of its own modules.
FASTVIDEO = NameMap(
    Rule("patch", "patch_embedding.proj"),
    Rule("time_in", "condition_embedder.time_embedder.mlp.fc_in"),
    Rule("time_out", "condition_embedder.time_embedder.mlp.fc_out"),
    Rule("time_modulation", "condition_embedder.time_modulation.linear"),
    Rule("text.up", "condition_embedder.text_embedder.fc_in"),
    Rule("text.down", "condition_embedder.text_embedder.fc_out"),
    Rule("image.up", "condition_embedder.image_embedder.ff.fc_in"),
    Rule("image.down", "condition_embedder.image_embedder.ff.fc_out"),
    _block("qkv", "to_q", "to_k", "to_v"),
    _block("q_norm", "norm_q"),
    _block("k_norm", "norm_k"),
    _block("out", "to_out"),
    _block("cross_norm", "self_attn_residual_norm.norm"),
    _block("cross_out", "attn2.to_out"),
    _block("ffn.up", "ffn.fc_in"),
    _block("ffn.down", "ffn.fc_out"),
    *_DIFFUSERS,
)
OTHER_NAMES = {"original": ORIGINAL, "fastvideo": FASTVIDEO}


def decoder(residual: bool) -> NameMap:
    upsampler = "decoder.up_blocks.{i}." + ("upsampler" if residual else "upsamplers.0")
    return NameMap(
        Rule("conv_in", "decoder.conv_in"),
        Rule("middle.0", "decoder.mid_block.resnets.0"),
        Rule("middle.1", "decoder.mid_block.attentions.0"),
        Rule("middle.2", "decoder.mid_block.resnets.1"),
        Rule("levels.{i}.blocks", "decoder.up_blocks.{i}.resnets"),
        Rule("levels.{i}.double_time", f"{upsampler}.time_conv"),
        Rule("levels.{i}.double_size", f"{upsampler}.resample.1"),
        Rule("norm_out", "decoder.norm_out"),
        Rule("conv_out", "decoder.conv_out"),
        unused=["encoder.*", "quant_conv.*"],
    )


VAE_ENCODER = NameMap(unused=["decoder.*", "post_quant_conv.*"])
