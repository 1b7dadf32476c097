"""Our tensor names against diffusers', Tencent's original ones and ComfyUI's."""

from collections.abc import Sequence

from vcore.namemap import NameMap, Rule

Names = str | tuple[str, ...]


def _under(ours: str, stored: str, *pairs: tuple[Names, Names]) -> list[Rule]:
    """Rules for pairs of names that follow the two prefixes."""

    def joined(prefix: str, names: Names) -> Names:
        return prefix + names if isinstance(names, str) else tuple(prefix + name for name in names)

    return [Rule(joined(ours, left), joined(stored, right)) for left, right in pairs]


def _mlp(ours: str, stored: str, layers: tuple[str, str]) -> list[Rule]:
    return _under(f"{ours}.", f"{stored}.", ("up", layers[0]), ("down", layers[1]))


def _diffusers() -> NameMap:
    embedder, ffn, qkv = ("linear_1", "linear_2"), ("net.0.proj", "net.2"), ("attn.to_q", "attn.to_k", "attn.to_v")
    refiner = "context_embedder.token_refiner.refiner_blocks.{i}"
    return NameMap(
        Rule("patch", "x_embedder.proj"),
        *_mlp("time_in", "time_text_embed.timestep_embedder", embedder),
        *_mlp("guidance_in", "time_text_embed.guidance_embedder", embedder),
        *_mlp("pooled_in", "time_text_embed.text_embedder", embedder),
        *_mlp("refiner.time_in", "context_embedder.time_text_embed.timestep_embedder", embedder),
        *_mlp("refiner.pooled_in", "context_embedder.time_text_embed.text_embedder", embedder),
        Rule("refiner.project", "context_embedder.proj_in"),
        *_under(
            "refiner.blocks.{i}.",
            f"{refiner}.",
            ("modulation", "norm_out.linear"),
            ("attention_norm", "norm1"),
            ("ffn_norm", "norm2"),
            ("qkv", qkv),
            ("out", "attn.to_out.0"),
        ),
        *_mlp("refiner.blocks.{i}.ffn", f"{refiner}.ff", ffn),
        *_under(
            "double_blocks.{i}.",
            "transformer_blocks.{i}.",
            ("video.modulation", "norm1.linear"),
            ("video.project.qkv", qkv),
            ("video.project.q_norm", "attn.norm_q"),
            ("video.project.k_norm", "attn.norm_k"),
            ("video.out", "attn.to_out.0"),
            ("text.modulation", "norm1_context.linear"),
            ("text.project.qkv", ("attn.add_q_proj", "attn.add_k_proj", "attn.add_v_proj")),
            ("text.project.q_norm", "attn.norm_added_q"),
            ("text.project.k_norm", "attn.norm_added_k"),
            ("text.out", "attn.to_add_out"),
        ),
        *_mlp("double_blocks.{i}.video.ffn", "transformer_blocks.{i}.ff", ffn),
        *_mlp("double_blocks.{i}.text.ffn", "transformer_blocks.{i}.ff_context", ffn),
        *_under(
            "single_blocks.{i}.",
            "single_transformer_blocks.{i}.",
            ("modulation", "norm.linear"),
            ("project.qkv", qkv),
            ("project.q_norm", "attn.norm_q"),
            ("project.k_norm", "attn.norm_k"),
            ("ffn.up", "proj_mlp"),
            ("ffn.down", "proj_out"),
        ),
        # An attention backend's weights are stored directly under their block.
        Rule("double_blocks.{i}.attend.weights", "transformer_blocks.{i}"),
        Rule("single_blocks.{i}.attend.weights", "single_transformer_blocks.{i}"),
        Rule(("head_scale", "head_shift"), "norm_out.linear"),
        Rule("head", "proj_out"),
    )


def _single_file(comfyui: bool, gain: str = "weight") -> NameMap:
    """ComfyUI keeps Tencent's layout, and respells the layers that FLUX also has as FLUX does.

    `gain` names the parameter of its query and key norms.
    """
    in_out = "in_layer", "out_layer"
    time, text = (in_out, in_out) if comfyui else (("mlp.0", "mlp.2"), ("linear_1", "linear_2"))
    ffn, linear, attn = (("0", "2"), "lin", "attn.") if comfyui else (("fc1", "fc2"), "linear", "attn_")
    q_norm, k_norm = ("norm.query_norm", "norm.key_norm") if comfyui else ("q_norm", "k_norm")
    q_norm, k_norm = f"{q_norm}.{gain}", f"{k_norm}.{gain}"
    refiner = "txt_in.individual_token_refiner.blocks.{i}"

    def stream(ours: str, stored: str) -> list[Rule]:
        ours, stored = f"double_blocks.{{i}}.{ours}.", f"double_blocks.{{i}}.{stored}_"
        return _mlp(f"{ours}ffn", f"{stored}mlp", ffn) + _under(
            ours,
            stored,
            ("modulation", f"mod.{linear}"),
            ("project.qkv", f"{attn}qkv"),
            ("project.q_norm.weight", attn + q_norm),
            ("project.k_norm.weight", attn + k_norm),
            ("out", f"{attn}proj"),
        )

    return NameMap(
        Rule("patch", "img_in.proj"),
        *_mlp("time_in", "time_in", time),
        *_mlp("guidance_in", "guidance_in", time),
        *_mlp("pooled_in", "vector_in", in_out),
        *_mlp("refiner.time_in", "txt_in.t_embedder", time),
        *_mlp("refiner.pooled_in", "txt_in.c_embedder", text),
        Rule("refiner.project", "txt_in.input_embedder"),
        *_under(
            "refiner.blocks.{i}.",
            f"{refiner}.",
            ("modulation", "adaLN_modulation.1"),
            ("attention_norm", "norm1"),
            ("ffn_norm", "norm2"),
            ("qkv", f"self_{attn}qkv"),
            ("out", f"self_{attn}proj"),
        ),
        *_mlp("refiner.blocks.{i}.ffn", f"{refiner}.mlp", ffn),
        *stream("video", "img"),
        *stream("text", "txt"),
        *_under(
            "single_blocks.{i}.",
            "single_blocks.{i}.",
            ("modulation", f"modulation.{linear}"),
            (("project.qkv", "ffn.up"), "linear1"),
            ("project.q_norm.weight", q_norm),
            ("project.k_norm.weight", k_norm),
            ("ffn.down", "linear2"),
        ),
        Rule("{blocks}.{i}.attend.weights", "{blocks}.{i}"),
        Rule(("head_shift", "head_scale"), "final_layer.adaLN_modulation.1"),
        Rule("head", "final_layer.linear"),
    )


DIT = _diffusers()
OTHER_DITS = {
    "original": _single_file(comfyui=False),
    "comfyui": _single_file(comfyui=True),
    # The repackaged files, and whatever an older ComfyUI saved.
    "comfyui-scale": _single_file(comfyui=True, gain="scale"),
}


def _comfyui_vae(prefix: str, unused: Sequence[str]) -> dict[str, NameMap]:
    """ComfyUI names it as Stable Diffusion's, whose decoder counts its levels backwards. `prefix` is the module's."""
    attention = {"group_norm": "norm", "to_q": "q", "to_k": "k", "to_v": "v", "to_out.0": "proj_out"}
    pairs: list[tuple[Names, Names]] = [("{half}.conv_norm_out", "{half}.norm_out")]
    pairs += [(f"{{half}}.mid_block.attentions.0.{a}", f"{{half}}.mid.attn_1.{b}") for a, b in attention.items()]
    pairs += [(f"{{half}}.mid_block.resnets.{i}", f"{{half}}.mid.block_{i + 1}") for i in range(2)]
    for half, way in (("encoder", "down"), ("decoder", "up")):
        for level in range(4):
            ours, stored = f"{half}.{way}_blocks.{level}", f"{half}.{way}.{level if way == 'down' else 3 - level}"
            pairs += [
                (f"{ours}.resnets.{{i}}.conv_shortcut", f"{stored}.block.{{i}}.nin_shortcut"),
                (f"{ours}.resnets", f"{stored}.block"),
                (f"{ours}.{way}samplers.0", f"{stored}.{way}sample"),
            ]
    return {"comfyui": NameMap(*_under(prefix, "", *pairs, ("{part}", "{part}")), unused=unused)}


_ENCODING, _DECODING = ["encoder.*", "quant_conv.*"], ["decoder.*", "post_quant_conv.*"]
DECODER, OTHER_DECODERS = NameMap(Rule("vae.{part}", "{part}"), unused=_ENCODING), _comfyui_vae("vae.", _ENCODING)
ENCODER, OTHER_ENCODERS = NameMap(unused=_DECODING), _comfyui_vae("", _DECODING)
