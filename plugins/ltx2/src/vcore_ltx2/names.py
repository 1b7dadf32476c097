"""Our tensor names against diffusers', and against Lightricks', which ComfyUI keeps."""

from vcore.checkpoint import Checkpoint
from vcore.namemap import NameMap, Rule

# Ours, diffusers' and Lightricks'.
_TIME = (
    ("video.time", "time_embed", "adaln_single"),
    ("audio.time", "audio_time_embed", "audio_adaln_single"),
    ("video.prompt_time", "prompt_adaln", "prompt_adaln_single"),
    ("audio.prompt_time", "audio_prompt_adaln", "audio_prompt_adaln_single"),
    ("video.across_time", "av_cross_attn_video_scale_shift", "av_ca_video_scale_shift_adaln_single"),
    ("audio.across_time", "av_cross_attn_audio_scale_shift", "av_ca_audio_scale_shift_adaln_single"),
    ("video.gate_time", "av_cross_attn_video_a2v_gate", "av_ca_a2v_gate_adaln_single"),
    ("audio.gate_time", "av_cross_attn_audio_v2a_gate", "av_ca_v2a_gate_adaln_single"),
)


def _attention(ours: str, stored: str, original: bool) -> list[Rule]:
    q, k, v = (f"{stored}.to_{x}" for x in "qkv")
    return [
        Rule(f"{ours}.qkv", (q, k, v)),
        Rule(f"{ours}.q", q),
        Rule(f"{ours}.kv", (k, v)),
        *(Rule(f"{ours}.{x}_norm", f"{stored}.{x}_norm" if original else f"{stored}.norm_{x}") for x in "qk"),
        Rule(f"{ours}.gate", f"{stored}.to_gate_logits"),
        Rule(f"{ours}.out", f"{stored}.to_out.0"),
    ]


def _stream(name: str, prefix: str, across: str, original: bool) -> list[Rule]:
    ours, block = f"blocks.{{i}}.{name}", "transformer_blocks.{i}"
    table = f"scale_shift_table_a2v_ca_{name}" if original else f"{name}_a2v_cross_attn_scale_shift_table"
    return [
        Rule(f"{name}.embed", prefix + ("patchify_proj" if original else "proj_in")),
        Rule(f"{name}.caption.up", f"{prefix}caption_projection.linear_1"),
        Rule(f"{name}.caption.down", f"{prefix}caption_projection.linear_2"),
        Rule(f"{name}.table", f"{prefix}scale_shift_table"),
        Rule(f"{name}.head", f"{prefix}proj_out"),
        Rule(f"{ours}.table", f"{block}.{prefix}scale_shift_table"),
        Rule(f"{ours}.prompt_table", f"{block}.{prefix}prompt_scale_shift_table"),
        Rule(f"{ours}.across_table", f"{block}.{table}"),
        *_attention(f"{ours}.own", f"{block}.{prefix}attn1", original),
        *_attention(f"{ours}.text", f"{block}.{prefix}attn2", original),
        *_attention(f"{ours}.across", f"{block}.{across}", original),
        Rule(f"{ours}.ffn.up", f"{block}.{prefix}ff.net.0.proj"),
        Rule(f"{ours}.ffn.down", f"{block}.{prefix}ff.net.2"),
    ]


def _dit(original: bool) -> NameMap:
    layers = {"first": "emb.timestep_embedder.linear_1", "second": "emb.timestep_embedder.linear_2", "out": "linear"}
    return NameMap(
        *(Rule(f"{ours}.{x}", f"{stored[original]}.{layer}") for ours, *stored in _TIME for x, layer in layers.items()),
        *_stream("video", "", "audio_to_video_attn", original),
        *_stream("audio", "audio_", "video_to_audio_attn", original),
        # An attention backend's weights are stored directly under their block.
        Rule("blocks.{i}.attend.weights", "transformer_blocks.{i}"),
        # The first marks keyframes that the model generates. Lightricks' files keep the connectors beside the DiT.
        unused=["keyframes_abs_pos_embedding", "*_embeddings_connector.*"],
    )


DIT = _dit(original=False)
OTHER_DITS = dict.fromkeys(("original", "comfyui"), _dit(original=True))


def _connector(stream: str) -> list[Rule]:
    ours, stored = f"{stream}_connector", f"model.diffusion_model.{stream}_embeddings_connector"
    block, stored_block = f"{ours}.transformer_blocks.{{i}}", f"{stored}.transformer_1d_blocks.{{i}}"
    return [
        Rule(f"{stream}_text_proj_in", f"text_embedding_projection.{stream}_aggregate_embed"),
        *(Rule(f"{block}.attn1.norm_{x}", f"{stored_block}.attn1.{x}_norm") for x in "qk"),
        Rule(block, stored_block),
        Rule(ours, stored),
    ]


# In one of Lightricks' whole files, among the other models.
BUNDLED_CONNECTORS = NameMap(
    Rule("text_proj_in", "text_embedding_projection.aggregate_embed"),
    *_connector("video"),
    *_connector("audio"),
    unused=["*"],
)
_VAE = Rule("vae.{part}", "{part}")
ENCODER, DECODER = NameMap(_VAE, unused=["decoder.*"]), NameMap(_VAE, unused=["encoder.*"])
STATISTICS = NameMap(unused=["encoder.*", "decoder.*"])

# Lightricks numbers a level's residual blocks and its resampler apart, with the middle block in the same sequence.
_LEVELS = range(4)
_HALVES = (
    *(Rule(f"vae.encoder.down_blocks.{i}.resnets", f"encoder.down_blocks.{2 * i}.res_blocks") for i in _LEVELS),
    *(Rule(f"vae.encoder.down_blocks.{i}.downsamplers.0", f"encoder.down_blocks.{2 * i + 1}") for i in _LEVELS),
    Rule("vae.encoder.mid_block.resnets", "encoder.down_blocks.8.res_blocks"),
    Rule("vae.decoder.mid_block.resnets", "decoder.up_blocks.0.res_blocks"),
    *(Rule(f"vae.decoder.up_blocks.{i}.upsamplers.0", f"decoder.up_blocks.{2 * i + 1}") for i in _LEVELS),
    *(Rule(f"vae.decoder.up_blocks.{i}.resnets", f"decoder.up_blocks.{2 * i + 2}.res_blocks") for i in _LEVELS),
)
_CHANNELS = "per_channel_statistics"


def _original_vae(prefix: str, *unused: str) -> NameMap:
    statistics = (Rule(f"{prefix}latents_{x}", f"{_CHANNELS}.{x}-of-means") for x in ("mean", "std"))
    return NameMap(*_HALVES, *statistics, _VAE, unused=[*unused, f"{_CHANNELS}.channel", f"{_CHANNELS}.mean-of-stds*"])


def video_vae(checkpoint: Checkpoint) -> tuple[NameMap, NameMap, NameMap]:
    """For the encoder, the decoder and the statistics alone. A single file may have Lightricks' names."""
    if "vae" not in checkpoint.single_files or f"{_CHANNELS}.std-of-means" not in checkpoint.tensors("vae"):
        return ENCODER, DECODER, STATISTICS
    statistics = _original_vae("", "encoder.*", "decoder.*")
    return _original_vae("vae.", "decoder.*"), _original_vae("vae.", "encoder.*"), statistics
