"""vcore against diffusers, end to end, from the same seed."""

import numpy as np
import pytest
import torch
from diffusers import WanImageToVideoPipeline, WanPipeline

import vcore
from tests.helpers import DEVICE, error, levels_apart, picture

SETTINGS = {
    "prompt": "A  red ball &amp; a cafÃ©\nin the snow",
    "negative_prompt": "blurred",
    "height": 32,
    "width": 64,
    "num_frames": 9,
    "num_inference_steps": 4,
    "guidance_scale": 4.0,
}


def oracle(folder, seed, flow_shift=None, **settings):
    """diffusers' latents and uint8 frames."""
    pipe = (WanImageToVideoPipeline if "image" in settings else WanPipeline).from_pretrained(
        folder, dtype=torch.float32
    )
    if flow_shift:
        key = "flow_shift" if "flow_shift" in pipe.scheduler.config else "shift"
        pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, **{key: flow_shift})
    pipe.set_progress_bar_config(disable=True)
    latents = pipe(**settings, generator=torch.Generator().manual_seed(seed), output_type="latent").frames
    mean, std = (torch.tensor(pipe.vae.config[name]).view(-1, 1, 1, 1) for name in ("latents_mean", "latents_std"))
    with torch.no_grad():
        frames = pipe.video_processor.postprocess_video(pipe.vae.decode(latents * std + mean).sample, "np")[0]
    return latents, (frames * 255).round().astype(np.uint8)


def assert_matches(pipe, folder, **settings):
    video, (latents, frames) = pipe.generate(seed=7, **settings), oracle(folder, 7, **settings)
    assert error(video.latents, latents) < 1e-4
    assert video.frames.dtype == np.uint8
    assert levels_apart(video.frames, frames) <= 1
    assert frames.std() > 10


@pytest.mark.parametrize(
    ("variant", "changes"),
    [
        ("t2v", {}),
        ("t2v", {"guidance_scale": 1.0, "num_frames": 1, "flow_shift": 7.0}),
        ("t2v", {"prompt": "zq " * 300, "negative_prompt": ""}),
        ("t2v", {"latents": torch.randn(1, 4, 3, 4, 8, generator=torch.Generator().manual_seed(1))}),
        ("euler", {}),
        ("euler", {"flow_shift": 2.0}),
        ("i2v", {"image": picture()}),
        ("t2v-experts", {"guidance_scale_2": 2.0}),
        ("t2v-experts", {}),
        ("i2v-experts", {"image": picture(), "guidance_scale_2": 1.0}),
        ("ti2v", {}),
        ("ti2v", {"image": picture()}),
    ],
)
def test_every_variant_matches_diffusers(tiny, variant, changes):
    pipe = vcore.load(tiny(variant), device=DEVICE, dtype="float32")
    assert_matches(pipe, tiny(variant), **SETTINGS | changes)


@pytest.mark.parametrize("variant", ["i2v", "ti2v"])
def test_fused_kernels_match_diffusers(tiny, variant):
    pipe = vcore.load(tiny(variant), device=DEVICE, dtype="float32", kernels="triton")
    assert pipe.part("dit").blocks[0].add_norm.fused
    small = {"width": 32, "num_frames": 5, "num_inference_steps": 2, "guidance_scale": 1.0, "image": picture(32, 32)}
    assert_matches(pipe, tiny(variant), **SETTINGS | small)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("variant", ["i2v", "ti2v"])
def test_half_precision_stays_close(tiny, variant, dtype):
    settings = {**SETTINGS, "seed": 0, "image": picture(32, 64), "num_inference_steps": 2}
    exact = vcore.load(tiny(variant), device=DEVICE, dtype="float32").generate(**settings)
    kernels = "triton" if DEVICE == "cuda" else "torch"
    video = vcore.load(tiny(variant), device=DEVICE, dtype=dtype, kernels=kernels).generate(**settings)
    assert 0 < error(video.latents, exact.latents) < 0.05
    assert np.abs(video.frames.astype(int) - exact.frames).mean() < 4
