"""MiniMax-H3's text encoder and VAEs as ComfyUI's files hold them. Nothing here comes from vcore's maps."""

import json
import re

import av
import numpy as np
import pytest
import torch

import vcore
from tests.helpers import error, picture
from tests.layouts.others import minimaxs
from tests.layouts.test_wan import write
from tests.layouts.wan import respelt
from tests.lora.files import base_weights
from tests.minimax.test_files import original_vae
from tests.minimax.tiny import AUDIO, SIZE, VAE
from tests.quant.files import comfy_layer, mark
from vcore._engine.latents import Undecoded
from vcore.checkpoint import Checkpoint
from vcore.errors import OutOfMemory
from vcore.runtime import Runtime
from vcore_minimax.spec import AudioConfig
from vcore_minimax.vae import audio
from vcore_quant.widened import Widened

SMALLEST = SIZE | {"height": 32, "width": 32, "num_inference_steps": 1}
FILES = {
    "text_encoder": "text_encoders/qwen3vl_32b_minimax_h3_bf16.safetensors",
    "vae": "vae/minimax_h3_video_vae_fp16.safetensors",
    "audio_vae": "vae/minimax_h3_audio_vae_fp32.safetensors",
}


def statistics(config):
    return {name: torch.tensor(config[name]).half() for name in ("latents_mean", "latents_std")}


@pytest.fixture(scope="module")
def tensors(folder):
    """As `comfy/text_encoders/minimax.py`, and `vae.py` and `audio_vae.py` in `comfy/ldm/minimax/`, load them."""
    renamed, dropped = r"model.language_model model   model.visual visual", r"lm_head|layers\.50\.|language_model.norm"
    text, sound = respelt(base_weights(folder, "text_encoder"), renamed, dropped), base_weights(folder, "audio_vae")
    for name in [name.removesuffix("_g") for name in sound if name.endswith("weight_g")]:
        sound[name] = torch._weight_norm(sound.pop(f"{name}_v"), sound.pop(f"{name}_g"))
    video = original_vae(base_weights(folder, "vae"))
    return {"text_encoder": text, "vae": video | statistics(VAE), "audio_vae": sound | statistics(AUDIO)}


def test_a_models_folder_gives_the_same_video_and_sound(folder, tensors, hub, tmp_path):
    hub["MiniMaxAI/MiniMax-H3"] = folder
    write(tmp_path / "diffusion_models/minimax_h3_fl2va_bf16.safetensors", minimaxs(base_weights(folder)))
    for part, name in FILES.items():
        write(tmp_path / name, tensors[part])
    pipes = (vcore.Pipeline(x, models_dir=tmp_path, device="cpu") for x in ("minimax_h3_fl2va_bf16", folder))
    # The image goes through the vision tower and the VAE's encoder.
    ours, expected = (pipe.generate("a fox", image=picture(), **SMALLEST) for pipe in pipes)
    assert torch.equal(ours.latents, expected.latents) and np.array_equal(ours.frames, expected.frames)
    assert np.array_equal(ours.audio, expected.audio) and hub.weights_sent == []
    assert ours.settings["audio_vae"]["name"] == "minimax_h3_audio_vae_fp32.safetensors"


def test_the_audio_vae_encodes_the_same(folder, tensors, tmp_path):
    sound, latents = torch.randn(2, 1, 100), []
    for files in ({}, {"audio_vae": write(tmp_path / "sound", tensors["audio_vae"])}):
        part = audio.weights(checkpoint := Checkpoint.open(folder, files=files), AudioConfig(**AUDIO), encodes=True)
        latents.append(part.load(checkpoint, Runtime.choose("cpu", "fp32")).encode(sound).latent_dist.mode())
    assert torch.equal(*latents)


def low_bit(tensors, pattern, kind):
    """The file with some layers quantised, and one with the values that those stand for."""
    low, wide = dict(tensors), dict(tensors)
    for name in filter(re.compile(pattern).search, tensors):
        factors = torch.rand(tensors[name].shape[1]).add(0.5).bfloat16() if "nvfp4" in kind else torch.ones(())
        own, described, values = comfy_layer(tensors[name] / factors, kind)
        own |= {"comfy_quant": mark(**described)} | ({"pre_quant_scale": factors} if factors.ndim else {})
        low |= {name.removesuffix("weight") + ending: x for ending, x in own.items()}
        wide[name] = values * factors
    return low, wide


def test_the_int8_vae_and_the_nvfp4_text_encoder_stay_packed(folder, tensors, tmp_path):
    video = low_bit(tensors["vae"], r"(to_qkv|to_out|w1|w2)\.weight", "convrot16")
    text = low_bit(tensors["text_encoder"], r"layers\.4?9\..*(o|down)_proj", "nvfp4")
    results, latents = [], torch.randn(1, 4, 7, 2, 2)
    for name, vae, encoder in zip(("low", "wide"), video, text, strict=True):
        files = {"vae": write(tmp_path / name / "vae", vae), "text_encoder": write(tmp_path / name / "text", encoder)}
        pipe = vcore.Pipeline(folder, device="cpu", placement="turns", **files)
        decoder, language = pipe.part("decoder"), pipe.part("text_encoder").language_model
        layers = decoder.blocks[0].out, language.layers[9].mlp.down_proj
        assert all(isinstance(layer, Widened) == (name == "low") for layer in layers)
        results.append((*decoder.decode(latents, {}), language(torch.arange(5)[None]).last_hidden_state))
    assert max(map(error, *results)) < 1e-5


@pytest.mark.parametrize(
    ("part", "given", "changes", "message"),
    [
        ("vae", "audio_vae", {}, "given is not the vae of .* after --audio-vae"),
        ("audio_vae", "vae", {}, "given is not the audio_vae of .* after --audio-vae"),
        ("vae", "vae", {"latents_std": torch.ones(4)}, "its latents_std differs"),
        ("audio_vae", "text_encoder", {}, "given, for the audio_vae of .* do not fit"),
        ("text_encoder", "vae", {}, "given, for the text_encoder of .* do not fit"),
    ],
)
def test_a_wrong_file_is_refused_by_name(folder, tensors, tmp_path, part, given, changes, message):
    file = write(tmp_path / "given", tensors[given] | changes)
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.load(folder, device="cpu", **{part: file})


def test_saved_latents_are_decoded_with_the_audio_vae_that_they_name(folder, tensors, tmp_path, cli):
    file = write(tmp_path / "sound.safetensors", tensors["audio_vae"])
    pipe = vcore.Pipeline(folder, device="cpu", audio_vae=file)
    settings = pipe.describe(request := pipe.request("a fox", **SMALLEST))
    Undecoded(pipe.denoise(request), str(folder), settings).save(OutOfMemory("full"), tmp_path / "a")
    command = "decode", *tmp_path.glob("a*.safetensors"), "--device", "cpu", "-o", "a.mp4"
    assert cli(*command)[0] == 0
    with av.open("a.mp4") as video:
        assert video.streams.audio and json.loads(video.metadata["comment"])["audio_vae"] == settings["audio_vae"]
