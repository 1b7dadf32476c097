"""Our tensor names against diffusers'."""

from vcore.namemap import NameMap, Rule


def _block(ours: str, *stored: str) -> Rule:
    return Rule(f"blocks.{{i}}.{ours}", tuple(f"blocks.{{i}}.{name}" for name in stored))


DIT = NameMap(
    Rule("patch", "patch_embedding"),
    Rule("time_in", "condition_embedder.time_embedder.linear_1"),
    Rule("time_out", "condition_embedder.time_embedder.linear_2"),
    Rule("time_modulation", "condition_embedder.time_proj"),
    Rule("text.up", "condition_embedder.text_embedder.linear_1"),
    Rule("text.down", "condition_embedder.text_embedder.linear_2"),
    Rule("image.norm_in", "condition_embedder.image_embedder.norm1"),
    Rule("image.up", "condition_embedder.image_embedder.ff.net.0.proj"),
    Rule("image.down", "condition_embedder.image_embedder.ff.net.2"),
    Rule("image.norm_out", "condition_embedder.image_embedder.norm2"),
    _block("modulation", "scale_shift_table"),
    _block("qkv", "attn1.to_q", "attn1.to_k", "attn1.to_v"),
    _block("q_norm", "attn1.norm_q"),
    _block("k_norm", "attn1.norm_k"),
    _block("out", "attn1.to_out.0"),
    # An attention backend's weights are stored directly under their block.
    Rule("blocks.{i}.attend.weights", "blocks.{i}"),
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
    # The published I2V checkpoints hold this norm, which no version of the model applies.
    unused=["blocks.*.attn2.norm_added_q.weight"],
)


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
