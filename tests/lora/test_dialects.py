"""Every dialect against weights that the test merges itself, and conversion between them."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import vcore
from tests.lora.files import WAN_LAYERS, assert_weights, base_weights, factors, fastvideo_name, merged, save
from vcore.lora import Lora, parse_loras
from vcore.lora._dialects import split_key

DOWN_UP = ("lora_down", "lora_up")


def original(prefix, separator="."):
    return lambda layer: prefix + WAN_LAYERS[layer].replace(".", separator)


# How to save each, and the alpha that it stores.
DIALECTS = {
    "diffusers": ({}, None),
    "diffusers with metadata": ({"lora_adapter_metadata": {"transformer.lora_alpha": 5, "transformer.r": 2}}, 5),
    "diffusers without a prefix": ({"name": str}, None),
    "original": ({"name": original(""), "keys": ("lora_A.default", "lora_B.default")}, None),
    "comfyui": ({"name": original("diffusion_model.")}, None),
    "comfyui with alpha": ({"name": original("diffusion_model."), "keys": DOWN_UP, "alpha": ("alpha", 1.5)}, 1.5),
    "kohya": ({"name": original("lora_unet_", "_"), "keys": DOWN_UP, "alpha": ("alpha", 4)}, 4),
    "musubi without alpha": ({"name": original("lora_unet_", "_"), "keys": DOWN_UP}, None),
    "diffsynth": ({"name": original("pipe.dit."), "keys": ("lora_A.default", "lora_B.default")}, None),
    "finetrainers, compiled": ({"name": lambda layer: f"transformer._orig_mod.{layer}"}, None),
    "lycoris": ({"name": original("lycoris_", "_"), "keys": DOWN_UP, "alpha": ("alpha", 1)}, 1),
    "with a marker": ({"extra": {"model_type.Wan2_1-T2V-14B": torch.empty(0)}}, None),
    "fastvideo": ({"name": fastvideo_name, "alpha": ("lora_alpha", [0.5])}, 0.5),
}


@pytest.fixture(scope="module")
def pipe(tiny):
    return vcore.load(tiny(), device="cpu")


@pytest.fixture(scope="module")
def base(tiny):
    return base_weights(tiny())


@pytest.mark.parametrize("dialect", DIALECTS)
def test_wan(pipe, base, dialect, tmp_path):
    (style, alpha), pairs = DIALECTS[dialect], factors(base, WAN_LAYERS)
    pipe.set_lora(f"{save(tmp_path / 'a.safetensors', pairs, **style)}:-0.7")
    assert_weights(pipe, merged(base, pairs, -0.7, alpha))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_peft_folder_with_patterns_and_rslora(pipe, base, tmp_path, encoding):
    pairs = factors(base, WAN_LAYERS)
    file = save(tmp_path / "peft" / "adapter_model.safetensors", pairs, lambda layer: f"base_model.model.{layer}")
    with pytest.raises(vcore.VcoreError, match=r"adapter_config\.json is missing"):
        pipe.set_lora(file)
    config = {"r": 2, "lora_alpha": 3, "alpha_pattern": {"to_q": 7, "^proj_out": 1}, "use_rslora": True}
    file.with_name("adapter_config.json").write_text(json.dumps(config), encoding)
    expected = dict(base)
    for layer, (down, up) in pairs.items():
        alpha = {"blocks.0.attn1.to_q": 7, "proj_out": 1}.get(layer, 3)
        expected[f"{layer}.weight"] = base[f"{layer}.weight"] + alpha / len(down) ** 0.5 * up @ down
    for name in (file, file.parent):
        pipe.set_lora(name)
        assert_weights(pipe, expected)


DENSE = {
    "blocks.0.self_attn.k.diff_b": "blocks.0.attn1.to_k.bias",
    "blocks.1.norm3.diff": "blocks.1.norm2.weight",
    "blocks.1.cross_attn.norm_q.diff": "blocks.1.attn2.norm_q.weight",
    "blocks.0.diff_m": "blocks.0.scale_shift_table",
    "blocks.1.modulation.diff": "blocks.1.scale_shift_table",
    "head.diff_m": "scale_shift_table",
    "head.head.diff": "proj_out.weight",
    "patch_embedding.diff": "patch_embedding.weight",
}


@pytest.fixture
def lightx2v(base, tmp_path):
    """A file with dense changes, which alpha does not scale, and the weights that it gives at half strength."""
    pairs, deltas = factors(base, WAN_LAYERS), {name: torch.randn_like(base[name]) for name in DENSE.values()}
    extra = {f"diffusion_model.{key}": deltas[name] for key, name in DENSE.items()}
    file = save(tmp_path / "x.safetensors", pairs, original("diffusion_model."), DOWN_UP, ("alpha", 8.0), extra=extra)
    return file, {name: x + 0.5 * deltas.get(name, 0) for name, x in merged(base, pairs, 0.5, 8).items()}


def test_dense_changes(pipe, lightx2v):
    pipe.set_lora((lightx2v[0], 0.5))
    assert_weights(pipe, lightx2v[1])


@pytest.mark.parametrize("dialect", ["original", "comfyui", "kohya"])
def test_converting_keeps_dense_changes(pipe, tiny, lightx2v, cli, dialect):
    assert cli("lora", "convert", f"{lightx2v[0]}:0.5", "-o", "y.safetensors", "--to", dialect, "-m", tiny())[0] == 0
    pipe.set_lora("y.safetensors")
    assert_weights(pipe, lightx2v[1])


def test_converting_refuses_to_lose_anything_or_overwrite(tiny, lightx2v, cli):
    convert = "lora", "convert", lightx2v[0], "-m", tiny(), "-o"
    code, _, err = cli(*convert, "y.safetensors", "--to", "diffusers")
    assert code == 1 and "cannot hold" in err and "scale_shift_table" in err
    for output, dialect in (("y.safetensors", "diffusers"), ("folder", "peft")):
        assert "warning" in cli(*convert, output, "--to", dialect, "--allow-unmatched")[2]
        assert "already exists" in cli(*convert, output, "--to", dialect, "--allow-unmatched")[2]
        assert cli(*convert, output, "--to", dialect, "--allow-unmatched", "--overwrite")[0] == 0
    assert "holds other files" in cli(*convert, ".", "--to", "peft", "--allow-unmatched", "--overwrite")[2]
    assert "Did you mean 'comfyui'" in cli(*convert, "z.safetensors", "--to", "comfy")[2]


@pytest.mark.parametrize("dialect", ["diffusers", "comfyui", "peft"])
def test_diffusers_and_peft_read_what_is_converted(tiny, base, tmp_path, cli, dialect):
    import peft
    from diffusers import WanPipeline, WanTransformer3DModel

    layers = [layer for layer in WAN_LAYERS if dialect != "comfyui" or layer.startswith("blocks")]
    pairs, output = factors(base, layers), "out" if dialect == "peft" else "out.safetensors"
    source = save(tmp_path / "a.safetensors", pairs, **DIALECTS["kohya"][0])
    assert cli("lora", "convert", source, "-o", output, "--to", dialect, "-m", tiny())[0] == 0
    model = WanTransformer3DModel.from_pretrained(tiny() / "transformer")
    if dialect == "peft":
        model = peft.PeftModel.from_pretrained(model, output).merge_and_unload()
    else:
        model.load_lora_adapter(WanPipeline.lora_state_dict(load_file(output)))
        model.fuse_lora(), model.unload_lora()
    torch.testing.assert_close(dict(model.state_dict()), merged(base, pairs, alpha=4))


@pytest.fixture(scope="module")
def hunyuan_lora(hunyuan, tmp_path_factory):
    """Tencent's fused layers, which diffusers keeps apart, and its last modulation, whose halves it swaps."""
    base, attention = base_weights(hunyuan), ["attn.to_q", "attn.to_k", "attn.to_v"]
    layers = {
        "double_blocks.0.img_attn_qkv": [f"transformer_blocks.0.{name}" for name in attention],
        "double_blocks.1.txt_mod.linear": ["transformer_blocks.1.norm1_context.linear"],
        "single_blocks.1.linear1": [f"single_transformer_blocks.1.{name}" for name in (*attention, "proj_mlp")],
        "single_blocks.0.linear2": ["single_transformer_blocks.0.proj_out"],
        "final_layer.adaLN_modulation.1": ["norm_out.linear"],
    }
    fused = {f"{layer}.weight": torch.cat([base[f"{n}.weight"] for n in names]) for layer, names in layers.items()}
    pairs, apart = factors(fused, layers), {}
    for layer, (down, up) in pairs.items():
        up = up.roll(len(up) // 2, 0) if layer.startswith("final") else up
        rows = up.split([len(base[f"{name}.weight"]) for name in layers[layer]])
        apart |= {name: (down, part) for name, part in zip(layers[layer], rows, strict=True)}
    return vcore.load(hunyuan, device="cpu"), base, pairs, apart


@pytest.mark.parametrize("prefix", ["lora_unet_", "Hunyuan_video_I2V_lora_", "diffusion_model.", "transformer.", ""])
def test_hunyuan(hunyuan_lora, tmp_path, prefix):
    pipe, base, pairs, apart = hunyuan_lora
    name = lambda layer: prefix + (layer.replace(".", "_") if prefix.endswith("_") else layer)  # noqa: E731
    pipe.set_lora(save(tmp_path / "a.safetensors", pairs, name, DOWN_UP, ("alpha", 3)))
    assert_weights(pipe, merged(base, apart, alpha=3))


@pytest.mark.parametrize("norm", ["query_norm.diff", "query_norm.scale.diff"])
def test_hunyuan_under_comfyuis_names(hunyuan_lora, tmp_path, norm):
    pipe, base, pairs, apart = hunyuan_lora
    gain = "transformer_blocks.0.attn.norm_q.weight"
    extra = {f"diffusion_model.double_blocks.0.img_attn.norm.{norm}": torch.ones_like(base[gain])}
    name = lambda x: "diffusion_model." + x.replace("attn_qkv", "attn.qkv").replace("mod.linear", "mod.lin")  # noqa: E731
    pipe.set_lora(save(tmp_path / "a.safetensors", pairs, name, DOWN_UP, extra=extra))
    assert_weights(pipe, merged(base, apart) | {gain: base[gain] + 1})


def test_converting_fuses_and_splits_layers_without_growing(hunyuan, hunyuan_lora, cli, tmp_path):
    pipe, base, _, apart = hunyuan_lora
    pairs, source = factors(base, apart, seed=1), "0.safetensors"
    before = load_file(save(tmp_path / "work" / source, pairs))
    for number, dialect in enumerate(["comfyui", "musubi", "diffusers"], 1):
        assert cli("lora", "convert", source, "-o", f"{number}.safetensors", "--to", dialect, "-m", hunyuan)[0] == 0
        pipe.set_lora(source := f"{number}.safetensors")
        assert_weights(pipe, merged(base, pairs))
    assert "diffusion_model.double_blocks.0.img_attn.qkv.alpha" in load_file("1.safetensors")
    torch.testing.assert_close(load_file(source), before, rtol=0, atol=0)


def test_stepvideo(stepvideo, tmp_path):
    base = base_weights(stepvideo)
    pairs = factors(base, [f"transformer_blocks.0.{name}" for name in ("attn1.wqkv", "attn2.wkv", "ff.net.2")])
    pipe = vcore.Pipeline(stepvideo, device="cpu", lora=save(tmp_path / "a.safetensors", pairs, str))
    assert_weights(pipe, merged({name: x.float() for name, x in base.items()}, pairs))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_te_text_model_fc1.lora_up.weight": torch.ones(2, 2)}, r"1 keys .* lora_te_text_model_fc1"),
        ({"transformer.proj_out.oft_blocks": torch.ones(2)}, r"oft_blocks.*vcore\.Lora\(file, allow_unmatched"),
        ({"transformer_2.proj_out.diff_b": torch.ones(16)}, "transformer_2"),
        ({"blocks.0.ffn.2.lora_A.weight": torch.ones(2, 40)}, "its other factor is missing"),
        ({"patch_embedding.diff": torch.ones(48, 36, 1, 2, 2)}, r"does not fit \[48, 4, 1, 2, 2\]"),
    ],
)
def test_unmatched_keys_are_listed_unless_allowed(pipe, base, tmp_path, caplog, change, message):
    pairs = factors(base, WAN_LAYERS)
    file = save(tmp_path / "a.safetensors", pairs, extra=change)
    with pytest.raises(vcore.VcoreError, match=message):
        pipe.set_lora(file)
    pipe.set_lora(Lora(file, allow_unmatched=True))
    assert "skipping 1 unmatched" in caplog.text
    assert_weights(pipe, merged(base, pairs))
    save_file(change, file)
    with pytest.raises(vcore.VcoreError, match="no key of the LoRA"):
        pipe.set_lora(Lora(file, allow_unmatched=True))


@pytest.mark.parametrize(
    ("style", "message"),
    [
        ({"alpha": ("alpha", float("nan"))}, "NaN"),
        ({"alpha": ("alpha", [1.0, 2.0])}, "cannot work out the scale"),
        ({"alpha": ("lora_rank", 9)}, "disagrees with the rank"),
        ({"lora_adapter_metadata": {"transformer.use_dora": True}}, "DoRA"),
        ({"extra": {"transformer.proj_out.dora_scale": torch.ones(2)}}, "does not fit"),
        ({"lora_adapter_metadata": {"lora_alpha": 1e39}}, "the limit is"),
        ({"lora_adapter_metadata": {"alpha_pattern": {"(": 1}}}, "cannot work out the scale"),
        ({"extra": {"proj_out.lora_A.weight": torch.ones(2, 48), "proj_out.lora_down.weight": torch.ones(2)}}, "twice"),
    ],
)
def test_damaged_files_are_refused(pipe, base, tmp_path, style, message):
    with pytest.raises(vcore.VcoreError, match=message):
        pipe.set_lora(save(tmp_path / "a.safetensors", factors(base, ["proj_out"]), **style))


NAMES = st.lists(st.text("ab_0", min_size=1), min_size=1).map(lambda words: ".".join(["blocks", *words]))


@given(
    NAMES,
    st.sampled_from(["", "base_model.model.", "model.diffusion_model.", "lora_unet_"]),
    st.text("lora_.AB", max_size=30),
)
def test_keys_split_whatever_their_prefix(layer, prefix, noise):
    assert split_key(f"{prefix}{layer}.lora_up.weight") == (None, layer, "up")
    assert split_key(f"transformer_2.{layer}.diff_b") == ("transformer_2", layer, "diff_b")
    assert split_key(noise + "!") is None


@given(
    st.sampled_from(["a é.st", "C:\\a.st", "/a:b/c.st", "x@1/a.st", "me@home.st"]), st.floats(-9, 9), st.integers(1, 9)
)
def test_the_flag_keeps_a_files_own_signs(file, strength, expert):
    given = [file, f"{file}:{strength}", f"{file}@{expert}", f"{file}:{strength}@{expert}"]
    fields = [(1, None), (strength, None), (1, expert), (strength, expert)]
    assert parse_loras(given) == tuple(Lora(file, *pair) for pair in fields)
