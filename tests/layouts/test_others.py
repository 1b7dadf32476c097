"""The other families' single files, diffusers' variants, and LoRAs on a hub."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from diffusers import WanTransformer3DModel
from diffusers.loaders import single_file_utils
from hypothesis import given
from hypothesis import strategies as st
from transformers import UMT5EncoderModel

import vcore
from tests.helpers import SMALL, SMALL_FLAGS
from tests.layouts.conftest import COMMIT
from tests.layouts.others import COMFYUI, LIGHTRICKS, LIGHTRICKS_VAE, minimaxs, tencents
from tests.layouts.test_wan import write
from tests.layouts.wan import respelt
from tests.lora.files import base_weights, factors, save
from tests.ltx2.test_model import TWO_STEPS
from tests.minimax.tiny import DIT, SIZE
from tests.quant.files import comfy_layer
from vcore.checkpoint import _variants


def made(model, settings=SMALL, **options):
    return vcore.Pipeline(model, device="cpu", **options).generate("a red ball", **settings)


def comfyui_vae(tensors):
    """As ComfyUI's `diffusers_convert.py` names HunyuanVideo's, with convolutions in the attention."""
    words = [
        r"conv_shortcut",
        r"nin_shortcut",
        r"conv_norm_out",
        r"norm_out",
        r"mid_block.attentions.0",
        r"mid.attn_1",
        r"group_norm",
        r"norm",
        r"to_out.0",
        r"proj_out",
        r"to_([qkv])",
        r"\1",
        r"mid_block.resnets.0",
        r"mid.block_1",
        r"mid_block.resnets.1",
        r"mid.block_2",
        r"resnets",
        r"block",
        r"samplers.0",
        r"sample",
        r"down_blocks",
        r"down",
    ]
    found = {}
    for name, x in tensors.items():
        for old, new in zip(words[::2], words[1::2], strict=True):
            name = re.sub(old, new, name)
        found[re.sub(r"up_blocks.(\d)", lambda m: f"up.{3 - int(m[1])}", name)] = (
            x[..., None, None, None] if x.ndim == 2 else x
        )
    return found


def assert_converts(converter, theirs, weights, *arguments):
    """diffusers' converter lets its own names pass, so few of those may be left."""
    torch.testing.assert_close(converter(dict(theirs), *arguments), weights, rtol=0, atol=0)
    assert len(theirs.keys() & weights.keys()) <= 4


def test_hunyuan_as_tencent_and_comfyui_save_it(hunyuan, hub, tmp_path, monkeypatch):
    hub["hunyuanvideo-community/HunyuanVideo"], dit = hunyuan, tencents(weights := base_weights(hunyuan))
    with monkeypatch.context() as patch:  # The converter cuts the single blocks at the published width.
        width = len(weights["x_embedder.proj.bias"])
        patch.setattr(torch, "split", lambda x, *_, dim: x.tensor_split([width, 2 * width, 3 * width], dim))
        assert_converts(single_file_utils.convert_hunyuan_video_transformer_to_diffusers, dit, weights)
    torch.save({"module": dit}, tmp_path / "mp_rank_00_model_states.pt")
    theirs = write(tmp_path / "dit.safetensors", respelt(dit, COMFYUI), "model.model.")
    llama = base_weights(hunyuan, "text_encoder")
    write(
        tmp_path / "text_encoders/llava_llama3_fp16.safetensors",
        {n.removeprefix("model."): x for n, x in llama.items()},
        "model.",
    )
    write(
        tmp_path / "clip/clip_l.safetensors", base_weights(hunyuan, "text_encoder_2") | {"logit_scale": torch.ones(())}
    )
    write(tmp_path / "vae/hunyuan_video_vae_bf16.safetensors", comfyui_vae(base_weights(hunyuan, "vae")))
    settings = SMALL | {"flow_shift": 7}
    expected = made(hunyuan, settings)
    for file in (tmp_path / "mp_rank_00_model_states.pt", theirs):
        ours = made(file, settings, models_dir=tmp_path)
        assert torch.equal(ours.latents, expected.latents) and np.array_equal(ours.frames, expected.frames)
    assert hub.weights_sent == []
    pipes = [vcore.Pipeline(hunyuan, device="cpu", vae=x) for x in (None, *tmp_path.glob("vae/*"))]
    assert torch.equal(*(pipe.encode(ours.frames) for pipe in pipes))
    hub["hunyuanvideo-community/HunyuanVideo-I2V"] = hunyuan
    named = shutil.copy(theirs, tmp_path / "hunyuan_video_v2_replace_image_to_video_720p_bf16.safetensors")
    assert vcore.Pipeline(named).checkpoint.hub_id.endswith("I2V")


@pytest.mark.parametrize(
    ("revision", "name", "base"),
    [
        ("2", "ltx-2-19b-dev", "Lightricks/LTX-2"),
        ("2.3", "ltx-2.3-22b-dev", "diffusers/LTX-2.3-Diffusers"),
        ("2.5", "ltx-2.5-22b-distilled", "Lightricks/LTX-2.5-Diffusers"),
    ],
)
def test_ltx2_as_lightricks_saves_it(saved, hub, tmp_path, revision, name, base):
    hub[base] = source = saved(revision, distilled="distilled" in name).folder
    dit = respelt(weights := base_weights(source), LIGHTRICKS)
    if revision == "2":  # diffusers' converter has not the later ones' layers.
        assert_converts(single_file_utils.convert_ltx2_transformer_to_diffusers, dit, weights)
    others = respelt(base_weights(source, "connectors"), LIGHTRICKS) | {"vocoder.conv_pre.bias": torch.ones(2)}
    file = write(tmp_path / f"{name}.safetensors", dit | others)
    ours, expected = (vcore.Pipeline(model, device="cpu").denoise(**TWO_STEPS) for model in (file, source))
    assert all(ours.map(torch.equal, expected).values())
    assert not any(name.startswith(("transformer", "connectors")) for name in hub.weights_sent)


def test_ltx2s_connectors_come_from_a_low_bit_file_only_if_it_holds_them_whole(saved, hub, tmp_path):
    hub["Lightricks/LTX-2"] = source = saved("2").folder
    weights, layer = base_weights(source, "connectors"), "model.diffusion_model.transformer_blocks.1.ff.net.2"
    tensors = respelt(base_weights(source) | {name: 2 * x for name, x in weights.items()}, LIGHTRICKS)
    tensors |= {f"{layer}.{end}": x for end, x in comfy_layer(tensors[f"{layer}.weight"], "fp8")[0].items()}
    for scale, without in ((2, "$^"), (1, "aggregate_embed")):
        file = write(tmp_path / f"{scale}.safetensors", respelt(tensors, "", without))
        state = vcore.Pipeline(file, device="cpu", placement="streamed").part("connectors").state_dict()
        torch.testing.assert_close(state, {name: scale * x for name, x in weights.items()}, rtol=0, atol=0)


def test_ltx2s_gemma_and_vae_as_comfyui_holds_them(saved, tmp_path):
    source = shutil.copytree(saved("2").folder, tmp_path / "source")
    gemma, vae = base_weights(source, "text_encoder"), respelt(weights := base_weights(source, "vae"), LIGHTRICKS_VAE)
    vae["per_channel_statistics.channel"] = torch.ones(4)
    converted = single_file_utils.convert_ltx2_vae_to_diffusers(dict(vae))
    torch.testing.assert_close(converted, weights, rtol=0, atol=0)
    for name in ("model", "diffusion_pytorch_model"):  # The published folder has both, and a file outranks them.
        (source / f"text_encoder/{name}.safetensors.index.json").write_text('{"weight_map": {"a": "absent"}}')
    gemma = respelt(gemma, r".*language_model.(model.)? model.") | {"spiece_model": torch.ones(3, dtype=torch.uint8)}
    files = {"text_encoder": write(tmp_path / "gemma", gemma), "vae": write(tmp_path / "vae", vae)}
    options = {"device": "cpu", "model_options": {"variant": "distilled"}}
    pipes = vcore.Pipeline(source, **files, **options), vcore.Pipeline(saved("2").folder, **options)
    for part in ("text_encoder", "encoder", "decoder", "statistics"):
        torch.testing.assert_close(*(pipe.part(part).state_dict() for pipe in pipes), rtol=0, atol=0)


def test_minimax_as_comfyui_saves_it(folder, hub, tmp_path):
    dit = minimaxs(weights := base_weights(folder))
    assert_converts(single_file_utils.convert_minimax_h3_transformer_checkpoint_to_diffusers, dit, weights, DIT)
    hub["MiniMaxAI/MiniMax-H3"], file = folder, write(tmp_path / "minimax_h3_fl2va.safetensors", dit)
    assert torch.equal(made(file, SIZE).latents, made(folder, SIZE).latents)
    assert vcore.Pipeline(shutil.copy(file, tmp_path / "minimax_h3_ref2va.safetensors")).model.spec.task == "ref2va"
    with pytest.raises(vcore.VcoreError, match="seems to be a FastH3"):
        vcore.Pipeline(shutil.copy(file, tmp_path / "FastH3.safetensors"))


def test_a_part_that_would_not_read_the_file_refuses_it(stepvideo, wan):
    with pytest.raises(vcore.VcoreError, match="cannot take its vae from"):
        vcore.load(stepvideo, vae=wan().original / "Wan2.1_VAE.pth")


def test_variants(checkpoint, hub, tmp_path):
    rounded, plain = shutil.copytree(checkpoint, tmp_path / "rounded"), made(checkpoint).latents
    for part, kind, size in (("transformer", WanTransformer3DModel, "50KB"), ("text_encoder", UMT5EncoderModel, "1GB")):
        model = kind.from_pretrained(checkpoint / part).half()
        model.save_pretrained(checkpoint / part, variant="fp16", max_shard_size=size)
        shutil.rmtree(rounded / part)
        model.save_pretrained(rounded / part)
    expected, hub["someone/wan"] = made(rounded).latents, checkpoint
    assert torch.equal(made(checkpoint).latents, plain) and not torch.equal(plain, expected)
    for model in (checkpoint, "someone/wan"):
        video = made(model, variant="fp16")
        assert torch.equal(video.latents, expected) and video.settings["variant"] == "fp16"
    assert all(("fp16" in name) != name.startswith("vae/") for name in hub.weights_sent)
    with pytest.raises(vcore.VcoreError, match=r"variant 'fp17'\. Did you mean 'fp16'"):
        vcore.Pipeline(checkpoint, variant="fp17")
    for file in [*checkpoint.glob("transformer/*safetensors*"), *checkpoint.glob("text_encoder/*safetensors*")]:
        if "fp16" not in file.name:
            file.unlink()
    assert torch.equal(made(checkpoint).latents, expected)


@given(st.from_regex(r"[a-z][a-z0-9_]*(-[a-z]+)?", fullmatch=True), st.sampled_from(["", "-00001-of-00012"]))
def test_a_variant_is_read_from_its_files_name(variant, shard):
    files = [f"a/model.{variant}{shard}.safetensors", f"b/diffusion_pytorch_model{shard}.safetensors"]
    assert _variants.choose(files, None, "") == _variants.choose(files, variant, "") == {"a": variant}
    assert _variants.choose([*files, f"a/model{shard}.safetensors"], None, "") == {}


def test_a_lora_by_hub_id_is_pinned_and_only_its_file_is_fetched(tiny, hub, cli, tmp_path):
    pairs, model = factors(base_weights(tiny()), ["proj_out"]), tiny("t2v-experts")
    hub["someone/ink-low-noise"] = save(tmp_path / "ink/pytorch_lora_weights.safetensors", pairs).parent
    hub["someone/many"] = save(tmp_path / "many/a.safetensors", pairs).parent
    save(tmp_path / "many/v2/b[1].safetensors", pairs)
    (tmp_path / "many/v2/adapter_config.json").write_text('{"lora_alpha": 1}')
    run = "run", "a ball", "-m", model, *SMALL_FLAGS, "--lora"
    [found] = json.loads(cli(*run, "someone/ink-low-noise:0.5", "--dry-run")[1])["lora"]
    assert found == {
        "file": f"someone/ink-low-noise@{COMMIT}/pytorch_lora_weights.safetensors",
        "strength": 0.5,
        "expert": 2,
    }
    assert cli(*run, "someone/many/v2@1", "-o", "a.mp4")[0] == 0
    assert hub.weights_sent == ["pytorch_lora_weights.safetensors", "v2/b[1].safetensors"]
    assert cli("run", "--config", "a.mp4", "-m", model, "--device", "cpu", "-o", "b.mp4")[0] == 0
    assert (tmp_path / "work/a.mp4").read_bytes() == (tmp_path / "work/b.mp4").read_bytes()
    assert torch.equal(made(tiny(), lora="someone/many/v2").latents, made(tiny(), lora=tmp_path / "many/v2").latents)
    (tmp_path / "work/loras").mkdir()
    for name, message in [
        ("someone/many", "has several: a.safetensors, v2/b[1].safetensors"),
        ("someone/many/c.safetensors", "Did you mean 'a.safetensors'"),
        ("nobody/nothing", "the model hub did not supply"),
        ("loras/absent", "cannot read loras/absent"),
        ("absent/a.safetensors", "cannot read absent/a.safetensors"),
    ]:
        assert message in cli(*run, name)[2]
