"""Running out of memory in decoding loses nothing."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vcore
from tests.helpers import SMALL, SMALL_FLAGS, error
from vcore.decoding._tiles import decode_in_tiles
from vcore.media.metrics import similarity
from vcore_wan.vae.decoder import WanDecoder


@pytest.fixture
def short_of_memory(monkeypatch):
    """Makes the decoder fail whenever `fails(latent, chunks so far)` says so."""
    real = WanDecoder._chunk

    def arrange(fails):
        count = iter(range(10**6))

        def chunk(self, latent, cache, band):
            if fails(latent, next(count)):
                raise torch.OutOfMemoryError("CUDA out of memory")
            return real(self, latent, cache, band)

        monkeypatch.setattr(WanDecoder, "_chunk", chunk)

    return arrange


@pytest.mark.parametrize(("size", "side"), [((9, 30), 8), ((17, 5), 16), ((8, 8), 8)])
def test_tiles_cover_the_frame_exactly(size, side):
    def enlarge(latents):
        return iter(latents[0].movedim(0, -1).repeat_interleave(4, 1).repeat_interleave(4, 2).split(3))

    latents = torch.randn(1, 3, 10, *size)
    assert error(torch.cat(list(decode_in_tiles(enlarge, latents, side))), torch.cat(list(enlarge(latents)))) < 1e-6


def test_dropping_other_weights_comes_first_and_changes_nothing(tiny, short_of_memory, caplog):
    pipe, settings = vcore.load(tiny()), {**SMALL, "num_frames": 17}
    expected = pipe.generate("a ball", **settings)
    short_of_memory(lambda latent, count: count == 3)
    video = pipe.generate("a ball", **settings)
    assert np.array_equal(video.frames, expected.frames) and torch.equal(video.latents, expected.latents)
    assert "dit" not in pipe._engine.store._loaded and "tiles" not in caplog.text


def test_then_tiles_give_much_the_same_video(short_of_memory, caplog):
    pipe, settings = vcore.load(), {"num_frames": 5, "num_inference_steps": 2, "guidance_scale": 1, "seed": 0}
    expected = pipe.generate("a red ball bouncing in the snow", **settings)
    short_of_memory(lambda latent, _: latent.shape[2] > 12)
    frames = np.concatenate(list(pipe.decode(expected.latents)))
    assert "tiles of 12 latents" in caplog.text and 30 < similarity(frames, expected.frames).psnr < 99


def test_failing_that_the_latents_are_saved_and_decoded_later(tiny, cli, short_of_memory):
    run = "run", "a ball", "-m", tiny(), *SMALL_FLAGS, "--seed", 0, "--fps", 5, "-o"
    assert cli(*run, "whole.mp4")[0] == 0
    short_of_memory(lambda *_: True)
    for _ in range(2):
        code, _, err = cli(*run, "ball.mp4")
        assert code == 1 and "ball" in err and "`vcore decode`" in err
    assert len(list(Path().glob("ball*.latents.safetensors"))) == 2 and not Path("ball.mp4").exists()
    short_of_memory(lambda *_: False)
    assert cli("decode", "ball.latents.safetensors", "--device", "cpu")[0] == 0
    assert json.loads(cli("compare", "ball.mp4", "whole.mp4", "--json")[1])["ssim"] == pytest.approx(1)
    assert b'"prompt": "a ball"' in Path("ball.mp4").read_bytes()
    assert "already exists" in cli("decode", "ball.latents.safetensors")[2]
    assert "cannot change latents" in cli("decode", "ball.latents.safetensors", "--set", "seed=1")[2]
    assert "latents are floats of [1, 12" in cli("decode", "ball.latents.safetensors", "-m", tiny("ti2v"))[2]
    save_file({"latents": torch.ones(1)}, "new.safetensors", {"vcore": '{"version": 3}'})
    assert "reads version 2" in cli("decode", "new.safetensors")[2]


MIRROR = """
    from vcore.stage import FRAMES, Stage

    class Mirror(Stage):
        name = "mirror"
        needs = provides = (FRAMES,)

        def run(self, state, run):
            state[FRAMES] = (chunk[:, :, ::-1].copy() for chunk in state[FRAMES])

    @hookimpl
    def vcore_stages():
        return [Component("mirror", "mirroring:Mirror", "")]
"""


def test_decoding_later_finishes_the_same_run(tiny, hunyuan, cli, install, short_of_memory, caplog):
    install("mirroring", MIRROR)
    run, file = ("run", "a ball", "-m", tiny(), *SMALL_FLAGS, "--seed", 0, "--stage", "mirror"), "a.latents.safetensors"
    assert cli(*run, "-o", "whole.mp4")[0] == 0
    short_of_memory(lambda *_: True)
    assert cli(*run, "-o", "a.mp4")[0] == 1 and f"saved in {file}" in cli("decode", file)[2]
    assert len(list(Path().glob("*.safetensors"))) == 1
    short_of_memory(lambda *_: False)
    assert cli("decode", file, "--device", "cpu")[0] == 0
    assert json.loads(cli("compare", "a.mp4", "whole.mp4", "--json")[1])["ssim"] == pytest.approx(1)
    settings = vcore.Pipeline(tiny(), model_options={"vae_dtype": "float32"}).decode(file).settings
    assert "lacks: mirror" in caplog.text and "mirror" not in settings["stages"]
    assert settings["model_options"] == {"sampler": "scheduler", "vae_dtype": "float32"}
    assert "of the family wan" in cli("decode", file, "-m", hunyuan, "-o", "b.mp4")[2]


def test_arguments_of_another_type_are_refused(tiny):
    pipe = vcore.Pipeline(tiny())
    with pytest.raises(vcore.VcoreError, match="not ndarray"):
        pipe.decode(np.zeros((1, 4, 1, 2, 2)))
    with pytest.raises(vcore.VcoreError, match="expected a request"):
        pipe.memory("a ball")


def test_in_python_the_error_holds_them(tiny, short_of_memory, tmp_path, monkeypatch):
    pipe = vcore.load(tiny())
    expected = pipe.generate("a ball", **SMALL)
    monkeypatch.setenv("VCORE_CACHE_DIR", str(tmp_path))
    short_of_memory(lambda *_: True)
    with pytest.raises(vcore.OutOfMemory) as caught:
        pipe.generate("a ball", **SMALL)
    short_of_memory(lambda *_: False)
    assert caught.value.file.is_relative_to(tmp_path)
    fresh = vcore.Pipeline(tiny())
    for latents in (caught.value.latents, caught.value.file):
        assert np.array_equal(np.concatenate(list(fresh.decode(latents))), expected.frames)
    assert list(fresh._engine.store._loaded) == ["decoder"]
    assert np.array_equal(pipe.generate("a ball", **SMALL).frames, expected.frames)
