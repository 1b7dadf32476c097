import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import vcore
from tests.enhance.test_decoder import both
from tests.helpers import SMALL, SMALL_FLAGS, levels_apart
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from tests.sampling.cases import CAUSAL
from vcore.media.comment import read_settings
from vcore_enhance.taehv.decoder import TinyDecoder
from vcore_wan.model import Wan


def frames_of(file, latents):
    return both(file)[0](latents.cpu())[0].clamp(0, 1).mul(255).round().byte().numpy()


@pytest.mark.parametrize(("variant", "sizes"), [("t2v", {}), ("ti2v", {"channels": 12, "patch": 2})])
def test_it_decodes_in_place_of_the_vae_whose_weights_are_not_read(tiny, tae, tmp_path, variant, sizes):
    folder, file = shutil.copytree(tiny(variant), tmp_path / "model"), tae(**sizes)
    if variant == "t2v":  # The other reads its encoder from there.
        shutil.rmtree(folder / "vae")
        shutil.copytree(tiny() / "vae", folder / "vae", ignore=shutil.ignore_patterns("*.safetensors*"))
    pipe, settings = vcore.load(folder, decoder=file, device="cpu"), SMALL | {"width": 64}
    video = pipe.generate("a ball", **settings)
    assert levels_apart(video.frames, frames_of(file, video.latents)) <= 1 and video.frames.std() > 5
    assert video.settings["decoder"] == {"name": file.name, "sha256": hashlib.sha256(file.read_bytes()).hexdigest()}
    assert "decoder" not in pipe.memory(pipe.request("a ball", **settings))["parts"]
    pipe.close()
    assert np.array_equal(np.concatenate(list(pipe.decode(video.latents))), video.frames)


def test_it_decodes_for_hunyuan_from_a_pth(hunyuan, tae, tmp_path):
    pipe = vcore.Pipeline(hunyuan)
    channels = pipe.model.latent_shape(pipe.defaults())[1]
    torch.save(load_file(tae(channels=channels)), file := tmp_path / "taehv.pth")
    video = vcore.load(hunyuan, decoder=file, device="cpu").generate("a ball", **SMALL)
    assert levels_apart(video.frames, frames_of(file, video.latents)) <= 1


def test_a_causal_stream_yields_frames_before_its_later_blocks_are_made(tiny, tae):
    pipe, steps = vcore.load(tiny(), decoder=(file := tae()), device="cpu", **CAUSAL), []
    request = pipe.request("a ball", height=32, width=32, num_frames=33, seed=0)
    stream = pipe.stream(request, callback=lambda p: steps.append(p.done / p.total) if p.stage == "denoise" else None)
    first = next(stream)
    assert len(first) == 9 and steps[-1] < 0.5
    assert levels_apart(np.concatenate([first, *stream]), frames_of(file, pipe.denoise(request))) <= 1


def test_two_ranks_make_what_one_does(tiny, tae):
    cases = {"decoded": ({"model": tiny(), "decoder": tae()}, SMALL)}
    for found in on_ranks(2, work.generate, cases):
        latents, frames, *_ = found["decoded"]
        assert levels_apart(frames, frames_of(cases["decoded"][0]["decoder"], latents)) <= 1


@pytest.mark.parametrize(
    ("name", "sizes", "message"),
    [
        ("a.safetensors", {"channels": 48, "patch": 2}, "16 channels at 1/8 size, such as taew2_1.*like taew2_2"),
        ("a.safetensors", {"channels": 128, "patch": 4, "growth": (2, 2, 2)}, "like taeltx_2 or taeltx2_3"),
        ("taehv.safetensors", {"channels": 16}, "such as taew2_1.*by its name is for HunyuanVideo"),
        ("lighttaew2_1.safetensors", {"channels": 16}, "LightTAE"),
    ],
)
def test_a_decoder_for_other_latents_is_refused_before_weights_load(tae, name, sizes, message):
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.Pipeline("demo", decoder=tae(name, **sizes))


def test_it_is_checked_when_it_is_added_as_a_stage_too(tae):
    pipe = vcore.Pipeline("demo", stages={"decoder": {"file": tae()}})
    with pytest.raises(vcore.VcoreError, match="16 channels"):
        list(pipe.decode(torch.zeros(1, 16, 1, 2, 2)))


def test_fast_leaves_the_options_of_the_unused_decoder_alone(tiny, tae, monkeypatch):
    monkeypatch.setattr(Wan, "fast", classmethod(lambda *_: {"decoder_bits": 8, "vae_dtype": "float32"}))
    assert vcore.Pipeline(tiny(), decoder=tae(), fast=True, device="cpu").fast == {"model.vae_dtype": "float32"}


def test_options_of_the_models_own_decoder_get_one_warning(tiny, tae, caplog):
    vcore.Pipeline(tiny(), decoder=tae()).request("a", **SMALL)
    assert "tiny decoder" not in caplog.text
    vcore.Pipeline(tiny(), decoder=tae(), model_options={"vae_dtype": "float16"}).request("a", **SMALL)
    assert caplog.text.count("the tiny decoder does not follow the model's vae_dtype") == 1


def test_digests_follow_its_contents(tiny, tae):
    pipes = [vcore.Pipeline(tiny(), decoder=x) for x in (tae(), tae("other.safetensors"), tae(seed=1), None)]
    digests = [pipe.digests()(pipe.request("a", **SMALL)) for pipe in pipes]
    assert digests[0] == digests[1] and len(set(digests)) == 3


def test_a_video_is_made_again_with_its_decoder(cli, tiny, tae):
    file = tae()
    assert cli("run", "a", "-m", tiny(), *SMALL_FLAGS, "--decoder", file, "-o", "a.mp4")[0] == 0
    again = ["run", "--config", "a.mp4", "-m", tiny(), "--device", "cpu", "-o", "b.mp4"]
    assert "--decoder PATH" in cli(*again)[2]
    assert "decoder" not in json.loads(cli(*again, "--decoder", "none", "--dry-run")[1])
    shutil.copy(file, ".")
    assert cli(*again)[0] == 0 and Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes()


def test_a_config_finds_it_beside_itself(cli, tiny, tae):
    (config := (file := tae()).with_name("run.yaml")).write_text(f"decoder: {file.name}")
    assert json.loads(cli("run", "a", "-m", tiny(), "--config", config, "--dry-run")[1])["decoder"]["name"] == file.name


def test_saved_latents_are_decoded_with_their_decoder_or_another(cli, tiny, tae, monkeypatch):
    def fails(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    flags = ["a", "-m", tiny(), *SMALL_FLAGS, "--seed", 0, "--decoder", shutil.copy(tae(), ".")]
    with monkeypatch.context() as patch:
        patch.setattr(TinyDecoder, "forward", fails)
        assert "latents are saved" in cli("run", *flags, "-o", "a.mp4")[2]
    assert cli("run", *flags, "-o", "whole.mp4")[0] == 0
    decode = ["decode", "a.latents.safetensors", "--device", "cpu"]
    assert cli(*decode)[0] == cli(*decode, "--decoder", tae("b.safetensors", seed=1), "-o", "b.mp4")[0] == 0
    same, other = (json.loads(cli("compare", "whole.mp4", name, "--json")[1])["ssim"] for name in ("a.mp4", "b.mp4"))
    assert same == pytest.approx(1) and other < 0.9
    names = [read_settings(Path(name))["decoder"]["name"] for name in ("a.mp4", "b.mp4")]
    assert names == ["tiny.safetensors", "b.safetensors"]


@pytest.mark.gpu
def test_a_gpu_decodes_within_the_estimate_however_long_the_clip(tae):
    pipe, peaks = vcore.Pipeline("demo", decoder=tae(channels=16, widths=(256, 128, 64, 64)), device="cuda"), []
    for length in (6, 6, 21):
        latents = torch.randn(1, 16, length, 60, 104, device="cuda")
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        assert sum(map(len, pipe.decode(latents))) == 4 * length - 3
        peaks.append(torch.cuda.max_memory_allocated() - before)
    part = pipe.memory(pipe.request("a", height=480, width=832, num_frames=81))["parts"]["tiny_decoder"]
    assert peaks[2] < 1.1 * peaks[1] and peaks[2] < part["working_gib"] * 2**30
