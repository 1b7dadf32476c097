"""Our tensor names against those of the published files."""

from vcore.namemap import NameMap, Rule


def _block(ours: str, stored: str) -> Rule:
    return Rule(f"blocks.{{i}}.{ours}", f"transformer_blocks.{{i}}.{stored}")


DIT = NameMap(
    Rule("patch", "pos_embed.proj"),
    Rule("time_in", "adaln_single.emb.timestep_embedder.linear_1"),
    Rule("time_out", "adaln_single.emb.timestep_embedder.linear_2"),
    Rule("time_modulation", "adaln_single.linear"),
    Rule("text.up", "caption_projection.linear_1"),
    Rule("text.down", "caption_projection.linear_2"),
    Rule("clip", "clip_projection"),
    _block("modulation", "scale_shift_table"),
    _block("norm1", "norm1"),
    _block("norm2", "norm2"),
    _block("qkv", "attn1.wqkv"),
    _block("q_norm", "attn1.q_norm"),
    _block("k_norm", "attn1.k_norm"),
    _block("out", "attn1.wo"),
    # An attention backend's weights are stored directly under their block.
    Rule("blocks.{i}.attend.weights", "transformer_blocks.{i}"),
    _block("cross_q", "attn2.wq"),
    _block("cross_kv", "attn2.wkv"),
    _block("cross_q_norm", "attn2.q_norm"),
    _block("cross_k_norm", "attn2.k_norm"),
    _block("cross_out", "attn2.wo"),
    _block("ffn.up", "ff.net.0.proj"),
    _block("ffn.down", "ff.net.2"),
    Rule("modulation", "scale_shift_table"),
    Rule("head", "proj_out"),
)

LLM = NameMap(
    Rule("embedding", "tok_embeddings.word_embeddings"),
    Rule("blocks.{i}.qkv", "transformer.layers.{i}.attention.wqkv"),
    Rule("blocks.{i}.out", "transformer.layers.{i}.attention.wo"),
    Rule("blocks.{i}.up", "transformer.layers.{i}.feed_forward.w1"),
    Rule("blocks.{i}.down", "transformer.layers.{i}.feed_forward.w2"),
    Rule("blocks", "transformer.layers"),
)

DECODER = NameMap(
    Rule("unpatchify", "decoder.conv_unpatchify.conv"),
    Rule("up.1.upsample", "decoder.up.1.upsample"),
    Rule("up.{i}.upsample", "decoder.up.{i}.upsample.conv3d"),
    Rule("conv_out.conv", "decoder.conv_out"),
    Rule("{part}", "decoder.{part}"),
    unused=["encoder.*"],
)

ENCODER = NameMap(
    Rule("patchify", "encoder.conv_patchify.conv"),
    Rule("down.0.downsample", "encoder.down.0.downsample"),
    Rule("down.{i}.downsample", "encoder.down.{i}.downsample.conv"),
    Rule("{part}", "encoder.{part}"),
    unused=["decoder.*"],
)
