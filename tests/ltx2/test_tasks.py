import numpy as np
import pytest
import torch

import vcore
from tests.helpers import DEVICE, error
from tests.tasks.media import click, frames, time_of_click
from vcore.media.inputs import Clip

SETTINGS = {"max_sequence_length": 32, "seed": 0}


@pytest.fixture(scope="module")
def pipe(distilled):
    return vcore.load(distilled, device=DEVICE, dtype="float32")


@torch.no_grad()
def test_video_to_video(pipe, saved):
    clip, oracle = frames(9, 64, 128), saved(distilled=True)
    vae = oracle.vae
    source = vae.encode(torch.from_numpy(clip).movedim(-1, 0)[None] / 127.5 - 1).latent_dist.mode()
    source = oracle._normalize_latents(source, vae.latents_mean, vae.latents_std)
    assert error(pipe.encode(clip), source) < 1e-4
    settings = SETTINGS | {"video": clip, "sigmas": [1, 0.5, 0.001], "strength": 0.34}
    latents = pipe.denoise("a", **settings, refine=False)
    assert error(latents["video"], source) < 0.02
    # The sound has no source, so it starts from noise and is not left as that.
    assert error(latents["audio"], pipe.denoise("b", **settings, refine=False)["audio"]) > 1e-3
    assert pipe.denoise("a", **settings, refine=True)["video"].shape == source.shape


def test_each_shot_has_its_sound_under_its_frames(pipe):
    clip, settings = frames(12, 64, 64), SETTINGS | {"num_frames": 9, "sigmas": [1], "refine": False}
    video = pipe.generate(["a", "b"], extend=Clip(clip, 24, click(1, at=0.3, rate=12000)), **settings)
    assert (video.sound.rate, video.audio.shape) == (12000, (2, 500 * (12 + 8 + 8)))
    assert time_of_click(type(video.sound)(video.audio[:, :6000], 12000)) == pytest.approx(0.3, abs=1e-3)
    second = pipe.generate("b", image=video.frames[19], height=64, width=64, **settings | {"seed": 1})
    expected = second.sound.at_rate(12000).samples[:, 500:4500]
    assert np.array_equal(video.audio[:, 10000:][:, : expected.shape[1]], expected) and expected.any()
