"""Our tensor names against diffusers', and against the publisher's, which ComfyUI keeps."""

from vcore.namemap import NameMap, Rule
from vcore_wan.spec import VAEConfig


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

_RESIDUAL = {
    "norm1": "residual.0",
    "conv1": "residual.2",
    "norm2": "residual.3",
    "conv2": "residual.6",
    "conv_shortcut": "shortcut",
}


def _residual(ours: str, stored: str) -> list[Rule]:
    return [Rule(f"{ours}.{name}", f"{stored}.{original}") for name, original in _RESIDUAL.items()]


def original_decoder(config: VAEConfig) -> NameMap:
    """Wan2.1 numbers the layers of all levels in one row, and Wan2.2 each level's own."""
    rules, blocks = [], config.num_res_blocks + 1
    for level in range(len(config.dim_mult)):
        row = f"decoder.upsamples.{level}.upsamples" if config.is_residual else "decoder.upsamples"
        first = 0 if config.is_residual else level * (blocks + 1)
        for block in range(blocks):
            rules += _residual(f"levels.{level}.blocks.{block}", f"{row}.{first + block}")
        rules.append(Rule(f"levels.{level}.double_time", f"{row}.{first + blocks}.time_conv"))
        rules.append(Rule(f"levels.{level}.double_size", f"{row}.{first + blocks}.resample.1"))
    return NameMap(
        Rule("post_quant_conv", "conv2"),
        Rule("conv_in", "decoder.conv1"),
        *_residual("middle.{i}", "decoder.middle.{i}"),
        Rule("middle", "decoder.middle"),
        *rules,
        Rule("norm_out", "decoder.head.0"),
        Rule("conv_out", "decoder.head.2"),
        unused=["encoder.*", "conv1.*"],
    )


def original_encoder(config: VAEConfig) -> NameMap:
    ours, stored = "encoder.down_blocks.{i}", "encoder.downsamples.{i}"
    return NameMap(
        Rule("quant_conv", "conv1"),
        Rule("encoder.conv_in", "encoder.conv1"),
        *_residual(f"{ours}.resnets.{{j}}", f"{stored}.downsamples.{{j}}"),
        Rule(f"{ours}.downsampler", f"{stored}.downsamples.{config.num_res_blocks}"),
        *_residual(ours, stored),
        Rule(ours, stored),
        *_residual("encoder.mid_block.resnets.0", "encoder.middle.0"),
        Rule("encoder.mid_block.attentions.0", "encoder.middle.1"),
        *_residual("encoder.mid_block.resnets.1", "encoder.middle.2"),
        Rule("encoder.norm_out", "encoder.head.0"),
        Rule("encoder.conv_out", "encoder.head.2"),
        unused=["decoder.*", "conv2.*"],
    )


_UMT5_LAYERS = {
    **{f"0.SelfAttention.{name}": f"attn.{name}" for name in "qkvo"},
    "0.SelfAttention.relative_attention_bias": "pos_embedding.embedding",
    "0.layer_norm": "norm1",
    "1.DenseReluDense.wi_0": "ffn.gate.0",
    "1.DenseReluDense.wi_1": "ffn.fc1",
    "1.DenseReluDense.wo": "ffn.fc2",
    "1.layer_norm": "norm2",
}
ORIGINAL_UMT5 = NameMap(
    Rule("shared", "token_embedding"),
    Rule("encoder.final_layer_norm", "norm"),
    *(Rule(f"encoder.block.{{i}}.layer.{ours}", f"blocks.{{i}}.{stored}") for ours, stored in _UMT5_LAYERS.items()),
)


def original_clip(prefix: str) -> NameMap:
    """`prefix` is that of the module's names. The file also holds a text model, which Wan never runs."""
    ours, stored = f"{prefix}encoder.layers.{{i}}", "visual.transformer.{i}"
    layers = {"self_attn.out_proj": "attn.proj", "mlp.fc1": "mlp.0", "mlp.fc2": "mlp.2"}
    layers |= {"layer_norm1": "norm1", "layer_norm2": "norm2"}
    return NameMap(
        Rule(f"{prefix}embeddings.class_embedding", "visual.cls_embedding"),
        Rule(f"{prefix}embeddings.patch_embedding", "visual.patch_embedding"),
        Rule(f"{prefix}embeddings.position_embedding.weight", "visual.pos_embedding"),
        Rule(f"{prefix}pre_layrnorm", "visual.pre_norm"),
        Rule(tuple(f"{ours}.self_attn.{name}_proj" for name in "qkv"), f"{stored}.attn.to_qkv"),
        *(Rule(f"{ours}.{name}", f"{stored}.{original}") for name, original in layers.items()),
        Rule(f"{prefix}post_layernorm", "visual.post_norm"),
        unused=["textual.*", "visual.head", "log_scale"],
    )
