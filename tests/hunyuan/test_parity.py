"""vcore against diffusers, end to end, from the same seed."""

import copy

import numpy as np
import pytest
import torch

import vcore
from tests.helpers import DEVICE, error, levels_apart
from vcore.decoding import to_uint8
from vcore.runtime import Runtime
from vcore_hunyuan.denoiser import embedded_guidance
from vcore_quant import fp8

# A guidance of 4000 is the same number in every precision.
SETTINGS = {
    "prompt": "a red ball in the snow",
    "height": 32,
    "width": 48,
    "num_frames": 9,
    "num_inference_steps": 3,
    "guidance_scale": 4.0,
}


@pytest.fixture(scope="module")
def pipe(folder):
    return vcore.load(folder, device=DEVICE, dtype="float32")


@torch.no_grad()
def decoded(oracle, latents, tiling=True):
    oracle.vae.use_tiling = tiling
    pixels = oracle.vae.decode(latents / oracle.vae.config.scaling_factor).sample
    return (oracle.video_processor.postprocess_video(pixels, "np")[0] * 255).round().astype(np.uint8)


def assert_matches(pipe, oracle, flow_shift=None, **settings):
    video = pipe.generate(seed=7, flow_shift=flow_shift, **settings)
    if flow_shift:
        oracle = copy.copy(oracle)
        oracle.scheduler = oracle.scheduler.from_config(oracle.scheduler.config, shift=flow_shift)
    latents = oracle(**settings, generator=torch.Generator().manual_seed(7), output_type="latent").frames
    assert error(video.latents, latents) < 1e-4
    assert levels_apart(video.frames, decoded(oracle, latents)) <= 1
    assert video.frames.std() > 10


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"prompt": "", "num_frames": 1, "flow_shift": 17.0},
        {"prompt": " Un {café}\n雪 ", "guidance_scale": 6.5},
        {"true_cfg_scale": 3.0, "negative_prompt": "blurred, dark"},
        {"true_cfg_scale": 3.0, "negative_prompt": ""},
        {"latents": torch.randn(1, 4, 3, 4, 6, generator=torch.Generator().manual_seed(1))},
    ],
)
def test_it_matches_diffusers(pipe, oracle, changes, caplog):
    assert_matches(pipe, oracle, **SETTINGS | changes)
    assert "tokens" not in caplog.text


@pytest.mark.parametrize("changes", [{}, {"max_sequence_length": 5}])
def test_a_long_prompt_is_cut_as_in_diffusers_with_a_warning(pipe, oracle, changes, caplog):
    assert_matches(pipe, oracle, **SETTINGS | changes | {"prompt": "zq " * 100})
    assert f"301 tokens and was cut to max_sequence_length, {changes.get('max_sequence_length', 256)}" in caplog.text
    assert "covers 77 of its 202 tokens" in caplog.text


def test_the_prompt_and_both_kinds_of_guidance_matter(pipe):
    """Otherwise parity would say little about them."""
    base = pipe.denoise(**SETTINGS, seed=0)
    for change in ({"prompt": "a red ball in the video"}, {"guidance_scale": 6}, {"true_cfg_scale": 2}):
        assert error(pipe.denoise(**SETTINGS | change, seed=0), base) > 1e-3


def test_fused_kernels_match_diffusers(folder, oracle):
    pipe = vcore.load(folder, device=DEVICE, dtype="float32", kernels="triton")
    assert pipe.part("dit").single_blocks[0].ffn.fused
    small = {"prompt": "a ball", "width": 32, "num_frames": 5, "num_inference_steps": 1}
    assert_matches(pipe, oracle, **SETTINGS | small)


def frames_of(pipe, *chunks):
    decoder, cache = pipe.part("decoder"), {}
    with torch.no_grad():
        return [to_uint8(x).cpu().numpy() for chunk in chunks for x in decoder.decode(chunk.to(DEVICE), cache)]


@pytest.mark.parametrize("latent_frames", [4, 5, 6, 7, 8])
def test_a_long_clip_comes_in_windows_that_match_diffusers(pipe, oracle, latent_frames):
    latents = torch.randn(1, 4, latent_frames, 2, 2)
    chunks = frames_of(pipe, latents)
    assert len(chunks) == (latent_frames + 1) // 3
    assert levels_apart(np.concatenate(chunks), decoded(oracle, latents)) <= 1


def test_later_latents_continue_the_clip(pipe):
    assert [len(chunk) for chunk in frames_of(pipe, *torch.randn(1, 4, 5, 2, 2).split([3, 2], 2))] == [9, 8]


def test_tiles_match_diffusers_and_can_be_switched_off(pipe, folder, oracle):
    latents = torch.randn(1, 4, 5, 2, 34)
    untiled = vcore.load(folder, device=DEVICE, dtype="float32", model_options={"vae_tiling": False})
    tiled, whole = (np.concatenate(frames_of(each, latents)) for each in (pipe, untiled))
    assert levels_apart(tiled, decoded(oracle, latents)) <= 1
    assert levels_apart(whole, decoded(oracle, latents, tiling=False)) <= 1
    assert levels_apart(tiled, whole) > 1


def test_guidance_is_rounded_as_in_diffusers():
    assert [embedded_guidance(6, dtype) for dtype in (torch.float32, torch.float16, torch.bfloat16)] == [6e3, 6e3, 6016]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_half_precision_stays_close(pipe, folder, dtype, kernels):
    settings = {**SETTINGS, "seed": 0, "num_frames": 5}
    exact, options = pipe.generate(**settings), {"vae_dtype": None if DEVICE == "cuda" else "float32"}
    video = vcore.load(folder, device=DEVICE, dtype=dtype, kernels=kernels, model_options=options).generate(**settings)
    assert 0 < error(video.latents, exact.latents) < 0.03
    assert np.abs(video.frames.astype(int) - exact.frames).mean() < 4


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_fp8_stays_close_and_spares_the_modulation(pipe, folder, kernels):
    if obstacle := fp8.FP8().unsupported(Runtime.choose()):
        pytest.skip(obstacle)
    quantised = vcore.load(folder, dtype="bfloat16", quantize="fp8", kernels=kernels)
    block = quantised.part("dit").single_blocks[0]
    assert (block.ffn.down.weight.dtype, block.modulation.weight.dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    assert 0 < error(quantised.denoise(**SETTINGS, seed=0), pipe.denoise(**SETTINGS, seed=0)) < 0.06
