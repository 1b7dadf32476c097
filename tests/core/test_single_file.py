"""A DiT in one file in place of the checkpoint's own."""

import json
import shutil

import pytest
import torch
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

import vcore
from tests.helpers import SMALL, SMALL_FLAGS
from tests.lora.files import assert_weights, base_weights

# Markers, and the other models of a whole checkpoint.
HARMLESS = {
    "model_type.Wan2_1-T2V-14B": torch.ones(1, dtype=torch.uint8),
    "model.diffusion_model.__index_timestep_zero__": torch.zeros(1),
    "model_sampling.sigmas": torch.ones(1000),
    "any_empty_flag": torch.empty(0),
    "vae.decoder.conv_in.weight": torch.ones(2),
    "text_encoders.llama.logit_scale": torch.ones(()),
}


def renamed(folder, naming):
    """Other weights than the folder's, under diffusers' names and under those of `naming`."""
    target = vcore.Pipeline(folder)._engine.store.targets["dit"]
    weights = {
        name: torch.randn_like(x)
        for name, x in base_weights(folder).items()
        if "norm_added_q.w" not in name or "transformer_blocks" in name
    }
    ours = target.namings["diffusers"].from_stored(weights, target.parameters)
    return weights, {name: x.clone() for name, x in target.namings[naming].to_stored(ours).items()}


@pytest.mark.parametrize("variant", ["t2v", "i2v"])
def test_wans_original_names_are_those_that_diffusers_converts(tiny, variant):
    weights, original = renamed(tiny(variant), "original")
    torch.testing.assert_close(single_file_utils.convert_wan_transformer_to_diffusers(original), weights)


@pytest.mark.parametrize(("naming", "gain"), [("comfyui", "weight"), ("comfyui-scale", "scale")])
def test_comfyuis_names_for_hunyuans_norms(hunyuan, naming, gain):
    norms = "double_blocks.0.img_attn.norm.query_norm", "single_blocks.1.norm.key_norm"
    assert {f"{norm}.{gain}" for norm in norms} <= renamed(hunyuan, naming)[1].keys()


@pytest.mark.parametrize(
    ("family", "naming", "prefix"),
    [
        ("wan", "original", ""),
        ("wan", "original", "model.diffusion_model."),
        ("wan", "diffusers", ""),
        ("hunyuan", "original", ""),
        ("wan", "original", "diffusion_model._orig_mod."),
        ("hunyuan", "comfyui", "model.model."),
        ("hunyuan", "comfyui-scale", "model.model."),
    ],
)
def test_it_replaces_the_checkpoints_own(tiny, hunyuan, tmp_path, family, naming, prefix):
    folder = shutil.copytree(tiny() if family == "wan" else hunyuan, tmp_path / "copy")
    weights, stored = renamed(folder, naming)
    save_file({prefix + name: x for name, x in stored.items()} | HARMLESS, file := tmp_path / "dit.safetensors")
    for own in (folder / "transformer").glob("*.safetensors"):
        own.unlink()
    assert_weights(vcore.load(folder, device="cpu", transformer=file), weights)


@pytest.mark.parametrize(
    ("dtype", "scale", "notes"),
    [
        (torch.float8_e4m3fn, "scale_weight", ["scaled_fp8", "blocks.0.ffn.0.scale_input"]),
        (torch.float8_e5m2, "weight_scale", ["blocks.0.ffn.0.comfy_quant", "blocks.0.ffn.0.input_scale"]),
        (torch.float8_e4m3fn, None, []),
    ],
)
def test_fp8_is_widened_by_its_scales(tiny, tmp_path, dtype, scale, notes):
    stored, widened = renamed(tiny(), "original")[1], {}
    for number, (name, x) in enumerate(list(stored.items())):
        factor = 0.01 * (1 + number) if scale and x.ndim == 2 else 1
        stored[name] = (x / factor).to(dtype) if x.ndim == 2 else x
        widened[name] = stored[name].float() * factor
        stored |= {name.removesuffix("weight") + scale: torch.tensor([factor])} if factor != 1 else {}
    save_file(stored | {name: torch.zeros(2, dtype=dtype) for name in notes}, file := tmp_path / "dit.safetensors")
    pipe = vcore.load(tiny(), device="cpu", transformer=file)
    assert_weights(pipe, single_file_utils.convert_wan_transformer_to_diffusers(widened))


def test_experts_gates_and_mistakes(tiny, cli, tmp_path):
    folder, (weights, stored) = tiny("t2v-experts"), renamed(tiny(), "original")
    save_file(stored, file := tmp_path / "dit.safetensors")
    pipe = vcore.load(folder, device="cpu", transformer_2=file)
    assert_weights(pipe, base_weights(folder)), assert_weights(pipe, weights, "dit_2")
    assert pipe.generate("a ball", **SMALL).settings["transformer_2"]["name"] == file.name
    assert pipe.checkpoint.fingerprint() != vcore.Pipeline(folder).checkpoint.fingerprint()

    def run(tensors, flag="--transformer"):
        save_file(tensors, file)
        return cli("run", "a ball", "-m", tiny(), *SMALL_FLAGS, "--dry-run", flag, file)

    gates = {
        f"blocks.{i}.to_gate_compress.{n}": x for i in (0, 1) for n, x in torch.nn.Linear(48, 48).state_dict().items()
    }
    assert json.loads(run(stored | gates)[1])["attention"] == "vsa"
    assert "no transformer_2" in run(stored, "--transformer-2")[2]
    assert "head.head.bias is [3], not [16]" in run(stored | {"head.head.bias": torch.ones(3)})[2]
    assert "surplus tensors: img_emb.emb_pos" in run(stored | {"img_emb.emb_pos": torch.ones(1)})[2]
    assert "surplus tensors: head.head.weight_scale" in run(stored | {"head.head.weight_scale": torch.ones(16)})[2]
    assert "head.head.weight is I8" in run(stored | {"head.head.weight": torch.ones(16, 48, dtype=torch.int8)})[2]
    torch.save(stored, file)
    assert "pickled" in cli("run", "a ball", "-m", tiny(), "--transformer", file)[2]
