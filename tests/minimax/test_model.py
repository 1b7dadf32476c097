"""The model under the engine's options, and what it refuses."""

import json

import av
import numpy as np
import pytest
import torch
from PIL import Image

import vcore
from tests.helpers import assert_fused_matches, edit_json, error, levels_apart, picture
from tests.minimax.tiny import SIZE
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from vcore import VcoreError
from vcore.layers import Gate
from vcore.media.inputs import Clip
from vcore.media.sound import Sound
from vcore.testing import check_model
from vcore_minimax import presets
from vcore_minimax.layers import AddRMSNorm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SILENCE, STILL = Sound(np.zeros((1, 800), np.float32), 800), np.zeros((24, 32, 32, 3), np.uint8)


def test_it_conforms(folder):
    settings = SIZE | {"height": 32, "width": 64, "num_inference_steps": 1}
    assert check_model(folder, settings=settings, backends=["vsa"]) == ["dense", "vsa"]


def test_adaln_is_read_once_for_a_schedule_and_never_stays(folder, monkeypatch):
    pipe, read = vcore.load(folder, device="cpu"), []
    dit = pipe.part("dit")
    monkeypatch.setattr(dit, "read", lambda name, plain=dit.read: read.append(name) or plain(name))
    for prompt in ("a fox", "a hen"):
        pipe.denoise(prompt, **SIZE | {"num_inference_steps": 5})
    assert sorted(read) == sorted(name for name, x in dit.named_parameters() if x.is_meta)
    assert all(x.is_meta for x in dit.modulation.parameters())
    pipe.denoise("a fox", **SIZE | {"sampler": "unipc", "num_inference_steps": 4})
    assert read.count("modulation.layers.0.weight") == 2
    assert len(pipe.part("text_encoder").language_model.layers) == 50


@pytest.mark.parametrize("placement", ["turns", "streamed"])
def test_placement_changes_nothing(folder, usual, placement):
    pipe = vcore.load(folder, device="cpu", placement=placement)
    for _ in range(2):
        assert levels_apart(pipe.generate("a red ball", **SIZE).frames, usual.frames) == 0


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_quantisers(folder, usual, quantize):
    pipe = vcore.load(folder, device="cpu", quantize=quantize, quantize_options={"text_encoder": False})
    assert 1e-4 < error(pipe.denoise("a red ball", **SIZE)["video"], usual.latents) < 0.15


@pytest.mark.parametrize(("cache", "options"), [("first-block", {}), ("teacache", {"coefficients": [1, 0]})])
def test_step_caches(folder, pipe, cache, options):
    settings = SIZE | {"num_inference_steps": 6}
    exact = pipe.denoise("a fox", **settings)
    for threshold, skips in ((0, False), (100, True)):
        cached = vcore.load(folder, device="cpu", cache=cache, cache_options=options | {"threshold": threshold})
        found = cached.denoise("a fox", **settings)
        assert [error(found[name], exact[name]) > 1e-4 for name in ("video", "audio")] == [skips, skips]


def test_two_ranks_share_the_tokens_and_the_weights(folder, pipe):
    settings = SIZE | {"width": 288, "last_image": picture()}
    cases = {"decoded": ({"model": folder, "placement": "sharded"}, settings)}
    expected = pipe.generate("a red ball", **settings)
    for found in on_ranks(2, work.generate, cases):
        latents, frames, plan, _ = found["decoded"]
        assert plan["sp_size"] == plan["shards"] == 2
        assert error(latents, expected.latents) < 1e-5
        assert levels_apart(frames, expected.frames) <= 1


def test_the_files_must_outlast_the_model(copy):
    pipe = vcore.load(copy, device="cpu")
    (copy / "transformer/diffusion_pytorch_model.safetensors").write_bytes(b"another")
    with pytest.raises(VcoreError, match="has changed or gone"):
        pipe.denoise("a fox", **SIZE)


def test_guidance_with_an_empty_negative_prompt(pipe, usual):
    assert 0.01 < error(pipe.denoise("a red ball", guidance_scale=2, **SIZE)["video"], usual.latents) < 1


def test_fused_layers():
    torch.manual_seed(0)
    x, update, *tables = (torch.randn(1, rows, 24, device=DEVICE) + 1 for rows in (5, 5, 3, 3, 3))
    rows = torch.tensor([2, 0, 1, 1, 2], dtype=torch.int32, device=DEVICE)
    assert_fused_matches(AddRMSNorm(24, 1e-5), x, update, *tables, rows)
    assert_fused_matches(Gate(), *torch.randn(2, 1, 5, 500, device=DEVICE))


@pytest.mark.parametrize(("precision", "least"), [("int8", 45), ("fp8", 35)])
def test_the_decoder_in_8_bits_stays_close(folder, pipe, precision, least):
    latents = pipe.denoise("ox", **SIZE)
    low = vcore.load(folder, device="cpu", model_options={"decoder_precision": precision})
    exact, found = (np.concatenate(list(x.decode(latents))).astype(float) for x in (pipe, low))
    assert least < 10 * np.log10(255**2 / np.mean((exact - found) ** 2)) < 100


def test_fused_kernels_make_the_same_video(folder, pipe):
    settings = SIZE | {"height": 32, "width": 32, "num_inference_steps": 1}
    fused = vcore.load(folder, device=DEVICE, dtype="float32", kernels="triton").generate("ox", **settings)
    plain = pipe.generate("ox", **settings)
    assert error(fused.latents, plain.latents) < 1e-4
    assert levels_apart(fused.frames, plain.frames) <= 1


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"placement": "streamed"}, {"quantize": "int8"}], ids=str)
def test_in_bfloat16_on_a_gpu(folder, pipe, options):
    settings = SIZE | {"image": picture(64, 96)}
    found = vcore.load(folder, kernels="triton", **options).generate("a fox", **settings)
    assert error(found.latents, pipe.generate("a fox", **settings).latents) < 0.15


def test_the_command_reads_references_and_writes_sound(folder, usual, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(presets, "SHORT_SIDE", 32)
    monkeypatch.setattr(presets, "REFERENCE_SIDE", 32)
    picture().save(image := tmp_path / "fox.png")
    clip, out = usual.save(tmp_path / "clip.mp4"), tmp_path / "out.mp4"
    seen = vcore.Pipeline(folder, model_options={"task": "ref2va"}).request("", references=[image, clip]).references
    assert isinstance(seen[0], Image.Image)
    assert [type(x) for x in seen[1]] == [Clip, Sound]
    flags = ["--height", 32, "--width", 64, "--num-frames", 22, "--steps", 1, "--set", "model.task=ref2va"]
    files = json.dumps([str(image), str(clip)])
    code, _, errors = cli("run", "a fox", "-m", folder, *flags, "--references", files, "-o", out)
    assert code == 0, errors
    with av.open(out) as file:
        assert [stream.codec_context.name for stream in file.streams] == ["h264", "aac"]
        assert "fox.png" in file.metadata["comment"]
        assert "clip.mp4" in file.metadata["comment"]


@pytest.mark.parametrize(
    ("task", "settings", "message"),
    [
        ("fl2va", {"num_frames": 24}, "22 or 39"),
        ("fl2va", {"fps": 30}, "out of step"),
        ("fl2va", {"sampler": "scheduler"}, "euler"),
        ("fl2va", {"references": [picture()]}, "task=ref2va"),
        ("ref2va", {}, "a picture or a clip"),
        ("ref2va", {"references": [picture()], "last_image": picture()}, "takes references instead"),
        ("ref2va", {"references": [SILENCE]}, "sound alone"),
        ("ref2va", {"references": [picture()] * 10}, "at most 9 pictures"),
        ("ref2va", {"references": [picture(10, 50)]}, "1:4 to 4:1"),
        ("ref2va", {"references": [Clip(STILL, 60)]}, "0.9 seconds"),
        ("ref2va", {"references": ["absent.mp4"]}, "absent.mp4"),
        ("ref2va", {"references": [3]}, "not int"),
    ],
)
def test_bad_requests_are_refused(folder, task, settings, message):
    with pytest.raises(VcoreError, match=message):
        vcore.Pipeline(folder, device="cpu", model_options={"task": task}).request("a fox", **settings)


def test_a_prompt_cannot_pose_as_a_picture(pipe):
    with pytest.raises(VcoreError, match="stand for pictures"):
        pipe.generate("a <|image_pad|>", **SIZE)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("transformer/config.json", {"audio_in_channels": 8}, "does not fit VAEs"),
        ("transformer/config.json", {"text_dim": 32}, "takes 32"),
        ("transformer/config.json", {"time_embed_dim": 8}, "wrong shape"),
        ("vae/config.json", {"clip_length": 9}, "clip_length"),
        ("audio_vae/config.json", {"latents_std": [1]}, "6 numbers each"),
        ("scheduler/scheduler_config.json", {"stochastic_sampling": True}, "stochastic_sampling"),
    ],
)
def test_unsupported_checkpoints_are_refused(copy, file, changes, message):
    edit_json(copy / file, **changes)
    with pytest.raises(VcoreError, match=message):
        vcore.load(copy, device="cpu")
