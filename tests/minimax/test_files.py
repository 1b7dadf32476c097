"""The published configurations, MiniMax's own layout, and ComfyUI's files and LoRAs."""

import json
import os
import re
import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from diffusers.loaders.single_file_utils import convert_minimax_h3_transformer_checkpoint_to_diffusers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import error, levels_apart, picture
from tests.minimax.tiny import AUDIO, DIT, SIZE, VAE, randomised
from vcore import VcoreError
from vcore.checkpoint import Checkpoint
from vcore.embeddings import timestep_features
from vcore.runtime import Runtime
from vcore_minimax import names
from vcore_minimax.dit import MiniMaxDiT
from vcore_minimax.model import MiniMax
from vcore_minimax.original import dit_config
from vcore_minimax.spec import DiTConfig

WEIGHTS = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def published():
    return Path(os.environ["VCORE_REFERENCE_DIR"], "published/MiniMax-H3")


@pytest.mark.reference
def test_every_published_name_maps(published):
    model = MiniMax(Checkpoint.open(published))
    with torch.device("meta"):
        parts = model.parts(Runtime(torch.device("cpu"), torch.bfloat16))
    dit, original = dict(parts["dit"].module.named_parameters()), Checkpoint.open(published / "FL2VA")
    assert model.spec.dit == DiTConfig() == DiTConfig.parse(dit_config(original), "")
    for checkpoint, naming in ((model.checkpoint, names.DIT), (original, names.COMFYUI_DIT)):
        assert set(naming.by_stored(dit)) == set(checkpoint.tensor_names("transformer")) - {"rope.inv_freq"}
    sizes = {
        name: x.numel() * parts["dit"].dtype_of(name, Runtime.choose("cpu", "bf16")).itemsize for name, x in dit.items()
    }
    index = model.checkpoint.config(f"transformer/{WEIGHTS}.index.json")
    assert sum(sizes.values()) == index["metadata"]["total_size"]
    assert len(parts["text_encoder"].module.language_model.layers) == 50


@pytest.mark.reference
def test_the_published_defaults(published):
    pipe = vcore.Pipeline(published, device="cpu")
    request = pipe.request("a fox")
    assert (request.flow_shift, request.audio_flow_shift) == (12, 3)
    assert pipe.model.geometry(request).grid == (37, 24, 42)
    assert pipe.model.latent_shapes(request)["audio"] == (1, 2, 207, 32)


@settings(max_examples=8)
@given(st.integers(1, 3), st.integers(1, 11), st.integers(1, 5), st.integers(1, 2))
def test_comfyuis_names_agree_with_diffusers_converter(heads, layers, hidden, refiners):
    sizes = {"num_attention_heads": heads, "num_layers": layers, "ffn_dim": hidden, "num_refiner_layers": refiners}
    ours = randomised(MiniMaxDiT(DiTConfig(**DIT | sizes))).state_dict()
    converted = convert_minimax_h3_transformer_checkpoint_to_diffusers(names.COMFYUI_DIT.to_stored(ours), DIT | sizes)
    torch.testing.assert_close(names.DIT.from_stored(converted, ours), ours, atol=0, rtol=0)


@pytest.fixture
def comfyui(folder):
    """The tiny DiT's tensors as ComfyUI's files hold them."""
    ours = names.DIT.from_stored(load_file(folder / "transformer" / WEIGHTS), MiniMaxDiT(DiTConfig(**DIT)).state_dict())
    return {name: x.clone() for name, x in names.COMFYUI_DIT.to_stored(ours).items()} | {"rope.inv_freq": torch.ones(2)}


def latents_with(folder, tensors, file, **options):
    save_file(tensors, file)
    return vcore.load(folder, device="cpu", transformer=file, **options).generate("a red ball", **SIZE).latents


def pruned(tensors):
    """The time embedder as a table. The published files also keep only its 8 main directions."""
    x = timestep_features(torch.linspace(0, 1, 1025), DIT["freq_dim"])
    for layer in ("proj_in", "proj_out"):
        x = F.silu(F.linear(x, *(tensors[f"time_embedder.{layer}.{kind}"] for kind in ("weight", "bias"))))
    basis = torch.linalg.svd(x, full_matrices=False).Vh[:8].T
    kept = {name: x for name, x in tensors.items() if not name.startswith("time_embedder")}
    narrowed = {name: x @ basis for name, x in kept.items() if name.endswith("adaln_proj.linear.weight")}
    return kept | narrowed | {"adaln_t_table": x @ basis}


def test_comfyuis_file_and_its_pruned_form(folder, comfyui, usual, tmp_path):
    assert torch.equal(latents_with(folder, comfyui, tmp_path / "whole.safetensors"), usual.latents)
    assert error(latents_with(folder, pruned(comfyui), tmp_path / "pruned.safetensors"), usual.latents) < 1e-4


@pytest.mark.parametrize("options", [{}, {"placement": "streamed"}, {"quantize": "int8"}], ids=str)
def test_a_pruned_int8_file(folder, comfyui, usual, tmp_path, options):
    tensors, mark = pruned(comfyui), {"format": "int8_tensorwise", "convrot": True, "convrot_groupsize": 16}
    four = (1 - 2 * torch.eye(4).flip(0)) / 2
    for name in [name for name in tensors if re.match(r"blocks\.\d+\.(attn\..*_proj|mlp\.fc.)\.weight", name)]:
        rotated = (tensors[name].unflatten(1, (-1, 16)) @ torch.kron(four, four)).flatten(1)
        scale = tensors[f"{name}_scale"] = rotated.abs().amax(1, keepdim=True) / 127
        tensors[name] = (rotated / scale).round().to(torch.int8)
        tensors[name.replace("weight", "comfy_quant")] = torch.tensor([*json.dumps(mark).encode()], dtype=torch.uint8)
    assert 1e-4 < error(latents_with(folder, tensors, tmp_path / "int8.safetensors", **options), usual.latents) < 0.04


def test_comfyuis_lora_changes_adaln_too(folder, comfyui, usual, tmp_path):
    torch.manual_seed(0)
    layers = ("blocks.1.attn.qkv_proj", "blocks.0.mlp.fc1", "blocks.1.adaln_proj.linear", "time_embedder.proj_in")
    lora, merged = {}, dict(comfyui)
    for layer in layers:
        up, down = (0.2 * torch.randn(side, 2) for side in comfyui[f"{layer}.weight"].shape)
        lora |= {
            f"diffusion_model.{layer}.lora_B.weight": up,
            f"diffusion_model.{layer}.lora_A.weight": down.T.contiguous(),
        }
        merged[f"{layer}.weight"] = comfyui[f"{layer}.weight"] + 0.5 * up @ down.T
    save_file(lora, file := tmp_path / "lora.safetensors")
    expected = latents_with(folder, merged, tmp_path / "merged.safetensors")
    pipe = vcore.load(folder, device="cpu", lora=(file, 0.5))
    assert error(pipe.generate("a red ball", **SIZE).latents, expected) < 1e-5 < 0.01 < error(usual.latents, expected)
    pipe.set_lora(None)
    assert torch.equal(pipe.generate("a red ball", **SIZE).latents, usual.latents)

    save_file(
        {name.replace(".weight", ".default.weight"): x for name, x in lora.items()},
        other := tmp_path / "other.safetensors",
    )
    with pytest.raises(VcoreError, match="orders qkv_proj by head"):
        pipe.set_lora(other)


def by_head(stacked, heads):
    return stacked.unflatten(0, (3, heads, -1)).transpose(0, 1).flatten(0, 2)


def original_vae(tensors):
    respelt = {
        r"down_blocks\.(\d)\.resnets": r"down.\1.block",
        r"down_blocks\.(\d)\.downsamplers\.0": r"down.\1.downsample",
        "conv_shortcut": "nin_shortcut",
        "decoder.proj_in": "decoder.x_embedder",
        "to_out.0": "to_out",
        "net.0.proj": "w1",
        "net.2": "w2",
    }
    found = {"decoder.mask_token": torch.zeros(1)}
    for name, x in tensors.items():
        if ".to_q." in name:
            stacked = torch.cat([tensors[name.replace("to_q", f"to_{part}")] for part in "qkv"])
            found[name.replace("to_q", "to_qkv")] = by_head(stacked, VAE["decoder_num_attention_heads"])
        elif ".to_k." not in name and ".to_v." not in name:
            for pattern, other in respelt.items():
                name = re.sub(pattern, other, name)
            found[name] = x.roll(len(x) // 2, 0) if ".w1." in name else x
    return found


def test_minimaxs_own_layout(folder, comfyui, pipe, tmp_path):
    for part in ("tokenizer", "processor", "text_encoder"):
        shutil.copytree(folder / part, tmp_path / part)
    release = {"schema_version": 1, "partition": "fl2va", "sigma_shift_scales": {"video": 12, "audio": 3}}
    same = ("num_attention_heads", "attention_head_dim", "hidden_size", "num_layers", "text_dim", "time_embed_dim")
    dit = {"token_refiner_num_layers": 1, "ffn_hidden_size": 48, "latents_dim": 4, "audio_latents_dim": 6}
    dit |= {"timestep_input_dim": 16, "time_embed_hidden_size": 24, "rope_inv_freq_len": 2}
    vae = {"z_channels": 4, "ch": 32, "ch_mult": [1, 1, 1, 2], "num_res_blocks": 1, "padding_mode": "reflect"}
    vit = {"num_layers": 2, "heads": 2, "dim_head": 16, "rope_theta": 100, "rope_dim_ratio": 0.75}
    vae |= {"space_down": [2, 2, 2, 2], "time_down": [1, 2, 2, 1], "vit_decoder_kwargs": vit}
    audio = AUDIO | {"vae_latent_channels": 6, "decoder_type": "bigvgan", "sample_rate": 800}
    configs = {
        "model_index.json": {"_class_name": "MiniMaxH3Pipeline", "_minimax_h3": release},
        "transformer/config.json": dit | {name: DIT[name] for name in same},
        "video_vae/config.json": {name: VAE[name] for name in ("latents_mean", "latents_std")},
        "video_vae/source/config.json": vae,
        "audio_vae/config.json": {name: AUDIO[name] for name in ("latents_mean", "latents_std")},
        "audio_vae/metadata.json": {"metadata": {"kwargs": audio}},
    }
    for name, config in configs.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(config))
    weights = {
        "transformer": {name: by_head(x, 3) if "qkv_proj" in name else x for name, x in comfyui.items()},
        "video_vae/source": original_vae(load_file(folder / "vae" / WEIGHTS)),
        "audio_vae": load_file(folder / "audio_vae" / WEIGHTS),
    }
    for name, tensors in weights.items():
        save_file(tensors, tmp_path / name / "model.safetensors")
    found, expected = (x.generate("a fox", image=picture(), **SIZE) for x in (vcore.load(tmp_path, device="cpu"), pipe))
    assert torch.equal(found.latents, expected.latents)
    assert levels_apart(found.frames, expected.frames) == 0
    assert (found.sound.samples == expected.sound.samples).all()
    file = shutil.move(tmp_path / "video_vae/source/model.safetensors", tmp_path / "vae.safetensors")
    assert vcore.Pipeline(tmp_path, device="cpu", vae=file).part("decoder")
    with pytest.raises(VcoreError, match="holds the DiT for fl2va"):
        vcore.Pipeline(tmp_path, model_options={"task": "ref2va"})
