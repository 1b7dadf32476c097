"""Layouts, presets, sizes and refusals."""

import shutil
from fnmatch import fnmatch

import av
import pytest
import torch
from PIL import Image

import vcore
from tests.helpers import edit_json, picture
from tests.stepvideo.tiny import CLIP_FOLDER, SMALL, SMALL_FLAGS, save_configs
from vcore_stepvideo.presets import NEGATIVE_MAGIC, POSITIVE_MAGIC


def as_fastvideo(folder):
    edit_json(folder / "model_index.json", vae=["diffusers", "AutoencoderKLStepvideo"])
    edit_json(folder / "vae/config.json", _class_name="AutoencoderKLStepvideo", version=2, scaling_factor=1.0)
    (folder / "vae/vae_v2.safetensors").rename(folder / "vae/diffusion_pytorch_model.safetensors")


def test_vcore_run_makes_a_video_and_an_image(published, cli):
    assert cli("run", "a cat", "-m", published, "-o", "cat.mp4", *SMALL_FLAGS)[0] == 0
    with av.open("cat.mp4") as file:
        assert file.streams.video[0].average_rate == 25
        assert [(frame.height, frame.width) for frame in file.decode(video=0)] == [(32, 48)] * 17
    flags = [*SMALL_FLAGS, "--set", "num_frames=1", "--preset", "stepvideo-t2v-turbo", "--set", "positive_magic="]
    code, _, errors = cli("run", "a cat", "-m", published, "-o", "cat.png", *flags)
    assert code == 0, errors
    with Image.open("cat.png") as image:
        assert image.size == (48, 32) and '"positive_magic": ""' in "".join(image.text.values())


@pytest.mark.parametrize("fastvideo", [False, True])
def test_either_layout_fetches_only_what_it_needs(folder, pipe, tmp_path, monkeypatch, fastvideo):
    if fastvideo:
        as_fastvideo(folder)
    needed = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    unneeded = {"vae/vae.safetensors", "lib/liboptimus_ths.so", "hunyuan_clip/tokenizer/vocab_org.txt"}
    snapshot, sent = tmp_path / "snapshot", set()

    def fetch(repo, patterns, commit=None):
        for name in {name for name in needed | unneeded for pattern in patterns if fnmatch(name, pattern)} - sent:
            sent.add(name)
            (snapshot / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / name, snapshot / name)
        return snapshot

    monkeypatch.setattr("vcore.checkpoint._hub.fetch", fetch)
    fetched = vcore.load("stepfun-ai/stepvideo-t2v", device=pipe.runtime.device, dtype="float32")
    assert sent == needed
    assert (fetched.generate("a cat", **SMALL).frames == pipe.generate("a cat", **SMALL).frames).all()


@pytest.mark.parametrize(
    ("hub_id", "expected"),
    [
        ("stepfun-ai/stepvideo-t2v", (50, 9, 13)),
        ("FastVideo/stepvideo-t2v-diffusers", (50, 9, 13)),
        ("stepfun-ai/stepvideo-t2v-turbo", (15, 5, 17)),
    ],
)
def test_each_published_checkpoint_gets_its_preset(tmp_path, monkeypatch, hub_id, expected):
    monkeypatch.setattr("vcore.checkpoint._hub.fetch", lambda *_: save_configs(tmp_path, {}, None, {}, {}))
    monkeypatch.setattr("vcore.checkpoint._hub.tensor_names", lambda *_: [])
    pipe = vcore.Pipeline(hub_id)
    request = pipe.request("a cat")
    assert (request.num_inference_steps, request.guidance_scale, request.flow_shift) == expected
    assert (request.positive_magic, request.negative_prompt, request.fps) == (POSITIVE_MAGIC, NEGATIVE_MAGIC, 25)
    assert pipe.model.latent_shape(request) == (1, 64, 36, 34, 62)
    assert [bool(preset.cache_options) for preset in pipe.model.presets()] == [True, False]


def test_a_seed_gives_the_official_noise(pipe):
    noise = torch.randn(1, 3, 4, 2, 3, generator=torch.Generator().manual_seed(0), dtype=torch.bfloat16)
    assert torch.equal(pipe.denoise("a cat", **SMALL), pipe.denoise("a cat", **SMALL, latents=noise.transpose(1, 2)))


def test_frames_stream_as_soon_as_each_seam_is_blended(pipe):
    assert [len(chunk) for chunk in pipe.stream("a cat", **SMALL | {"num_frames": 51, "width": 16})] == [16, 17, 18]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_frames": 81}, r"1 or a multiple of 17 \(the nearest: 68 or 85\), found 81"),
        ({"num_frames": 5}, "the nearest: 1 or 17"),
        ({"height": 540}, r"a multiple of 16 \(the nearest: 528 or 544\)"),
        ({"image": picture()}, "from text alone"),
        ({"latents": torch.zeros(1, 3, 4, 2, 3)}, r"the shape \[1, 4, 3, 2, 3\]"),
        ({"positive_magic": "\ud800"}, "positive_magic"),
    ],
)
def test_bad_requests_are_refused(pipe, settings, message):
    with pytest.raises(vcore.VcoreError, match=message):
        pipe.request("a cat", **SMALL | settings)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("transformer/config.json", {"use_additional_conditions": True}, "use_additional_conditions"),
        ("transformer/config.json", {"in_channels": 16}, "in_channels is 16, but the VAE has 4"),
        ("step_llm/config.json", {"hidden_size": 96}, "is 48, but Step-LLM has 96"),
        ("step_llm/config.json", {"num_attention_groups": 4}, "num_attention_groups must divide"),
        ("vae/config.json", {"version": 1}, "version"),
        ("vae/config.json", {"norm_num_groups": 3}, "norm_num_groups must divide"),
        ("scheduler/scheduler_config.json", {"solver": "heun"}, "solver"),
        (f"{CLIP_FOLDER}/config.json", {"max_position_embeddings": 64}, "max_position_embeddings"),
    ],
)
def test_configurations_that_cannot_run_are_refused(tmp_path, file, changes, message):
    edit_json(save_configs(tmp_path) / file, **changes)
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.Pipeline(tmp_path)


def test_the_old_vae_is_never_loaded_and_two_are_not_guessed_between(folder):
    as_fastvideo(folder)
    other = shutil.copy(folder / "vae/diffusion_pytorch_model.safetensors", folder / "vae/other.safetensors")
    with pytest.raises(vcore.VcoreError, match="must hold one VAE"):
        vcore.load(folder)
    (folder / "vae/diffusion_pytorch_model.safetensors").unlink()
    other.rename(folder / "vae/vae.safetensors")
    with pytest.raises(vcore.VcoreError, match=r"vae_v2.safetensors is missing; vae.safetensors is version 1"):
        vcore.load(folder)
