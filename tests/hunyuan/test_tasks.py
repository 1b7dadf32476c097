"""Image-to-video and video-to-video against diffusers, end to end."""

import functools

import numpy as np
import pytest
import torch

import vcore
from tests.helpers import DEVICE, error, levels_apart, picture
from tests.hunyuan.tiny import save_image_pipeline
from tests.tasks.media import frames
from vcore import VcoreError
from vcore.testing import check_model

SETTINGS = {"prompt": "a red ball in the snow", "height": 32, "width": 48, "num_frames": 9, "num_inference_steps": 2}


@pytest.fixture(scope="module")
def saved(oracle, tmp_path_factory):
    """A variant's folder, and diffusers' pipeline."""

    @functools.cache
    def save(variant):
        return (folder := tmp_path_factory.mktemp(variant)), save_image_pipeline(folder, oracle, variant)

    return save


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("token_replace", {"guidance_scale": 4.0}),
        ("token_replace", {"guidance_scale": 1.0, "true_cfg_scale": 3.0, "negative_prompt": "dark"}),
        ("token_replace", {"guidance_scale": 4.0, "max_sequence_length": 9, "image_embed_interleave": 5}),
        ("latent_concat", {}),
    ],
)
def test_image_to_video(saved, variant, changes):
    (folder, oracle), settings, seen = saved(variant), SETTINGS | changes | {"image": picture()}, {}
    video = vcore.load(folder, device=DEVICE, dtype="float32").generate(**settings, seed=7)
    watch = {"callback_on_step_end": lambda *inputs: seen.update(inputs[-1]) or {}}
    pixels = oracle(**settings, **watch, generator=torch.Generator().manual_seed(7), output_type="np").frames[0]
    assert error(video.latents, seen["latents"]) < 1e-4
    assert levels_apart(video.frames, (pixels * 255).round().astype(np.uint8)) <= 1
    assert len(video.frames) == (5 if variant == "latent_concat" else 9)


def test_token_replace_conforms(saved):
    check_model(saved("token_replace")[0], settings={"image": picture()}, backends=[])


@pytest.mark.gpu
def test_token_replace_on_fused_kernels(saved):
    def latents(**options):
        pipe = vcore.load(saved("token_replace")[0], device="cuda", dtype="float32", **options)
        return pipe.denoise(**SETTINGS, image=picture(), seed=0)

    assert error(latents(kernels="triton"), latents(kernels="torch")) < 1e-3


def test_shots_join_after_the_dropped_frames(saved):
    pipe, clip = vcore.Pipeline(saved("latent_concat")[0], device="cpu"), frames(3)
    video = pipe.generate(["a", "b"], extend=clip, num_frames=9, num_inference_steps=1)
    assert len(video.frames) == video.settings["num_frames"] == 3 + 4 + 4
    assert np.array_equal(video.frames[:3], clip)
    for settings, message in (({"guidance_scale": 6}, "no embedded guidance"), ({"num_frames": 1}, "first 4")):
        with pytest.raises(VcoreError, match=message):
            pipe.request("a", image=picture(), **settings)


@torch.no_grad()
def test_video_to_video_is_the_end_of_the_schedule_from_the_noised_source(folder, oracle):
    clip, pipe = frames(), vcore.load(folder, device=DEVICE, dtype="float32")
    source = oracle.vae.encode(torch.from_numpy(clip).movedim(-1, 0)[None] / 127.5 - 1).latent_dist.mode()
    source, sigma = source * oracle.vae.config.scaling_factor, 5 * 0.5 / (1 + 4 * 0.5)
    start = source.lerp(torch.randn(source.shape, generator=torch.Generator().manual_seed(7)), sigma)
    settings = SETTINGS | {"guidance_scale": 4.0, "num_inference_steps": 4}
    expected = oracle(**settings, latents=start, sigmas=[0.5, 0.25], output_type="latent").frames
    assert error(pipe.denoise(**settings, video=clip, strength=0.5, seed=7), expected) < 1e-4
