"""The DiT in training, and under each backend and speed-up."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import DEVICE, error, levels_apart
from tests.stepvideo.tiny import DIT, SMALL
from vcore.attention import Attention, Case, Geometry
from vcore.dense import Dense
from vcore.runtime import Runtime
from vcore_quant import fp8
from vcore_stepvideo.dit import StepVideoDiT
from vcore_stepvideo.spec import DiTConfig

EXACT = {"device": DEVICE, "dtype": "float32"}
# A grid of 3 x 5 x 6, which both sparse backends reorder.
WIDE = SMALL | {"height": 80, "width": 96, "guidance_scale": 1}


def test_a_batch_trains_as_its_samples_do_alone():
    torch.manual_seed(0)
    dit = StepVideoDiT(DiTConfig(**DIT))
    attention = Attention(
        Dense(), Dense().plan(Case(Geometry((3, 2, 3), 2, 3, 128), torch.device("cpu"), torch.float32))
    )
    latents, times, llm, clip = torch.randn(2, 4, 3, 2, 3), torch.rand(2), torch.randn(2, 9, 48), torch.randn(2, 5, 16)
    lengths = [7, 3]
    together = dit(latents, times, dit.context(llm, clip, lengths), attention)
    contexts = [dit.context(llm[i, None, :length], clip[i, None]) for i, length in enumerate(lengths)]
    alone = torch.cat([dit(latents[i, None], times[i, None], contexts[i], attention) for i in range(2)])
    assert error(together, alone) < 1e-5
    gradients = (torch.autograd.grad(x.square().sum(), list(dit.parameters())) for x in (together, alone))
    assert max(error(ours, theirs) for ours, theirs in zip(*gradients, strict=True)) < 1e-4
    assert not any(x._version for x in (latents, times, llm, clip)) and not contexts[0].cache


def test_fused_kernels_give_the_same_video(published, pipe):
    fused, settings = vcore.load(published, kernels="triton", **EXACT), SMALL | {"width": 16, "guidance_scale": 1}
    assert fused.part("dit").blocks[0].q_norm.fused
    video, expected = fused.generate("a cat", **settings), pipe.generate("a cat", **settings)
    assert error(video.latents, expected.latents) < 1e-4 and levels_apart(video.frames, expected.frames) <= 1
    assert expected.frames.std() > 10


def test_sta_is_dense_with_a_whole_window_and_not_with_a_small_one(published, pipe):
    def latents(window):
        options = {"tile": (2, 2, 2), "window": window, "dense_steps": 0, "kernel": "torch"}
        return vcore.load(published, attention="sta", attention_options=options, **EXACT).denoise("a cat", **WIDE)

    dense = pipe.denoise("a cat", **WIDE)
    assert error(latents((3, 3, 3)), dense) < 1e-5
    assert 1e-3 < error(latents((1, 1, 1)), dense) < 0.5


def test_a_checkpoint_with_vsa_gates_selects_vsa_and_applies_them(folder, pipe):
    options, dense = {"attention_options": {"sparsity": 0, "kernel": "torch"}, **EXACT}, pipe.denoise("a cat", **WIDE)
    assert error(vcore.load(folder, attention="vsa", **options).denoise("a cat", **WIDE), dense) < 1e-5
    shard = next(folder.glob("transformer/*.safetensors"))
    gates = {"weight": (384, 384), "bias": (384,)}.items()
    gates = {f"transformer_blocks.{i}.to_gate_compress.{n}": torch.randn(s) / 20 for i in (0, 1) for n, s in gates}
    save_file({name: x.clone() for name, x in load_file(shard).items()} | gates, shard)
    assert error(vcore.load(folder, **options).denoise("a cat", **WIDE), dense) > 1e-3


def test_teacache_skips_the_blocks(published):
    with pytest.raises(vcore.VcoreError, match="no coefficients"):
        vcore.Pipeline(published, teacache=True)
    pipe, passes = vcore.load(published, teacache={"coefficients": [1.0], "threshold": 1.5}, **EXACT), []
    pipe.part("dit").blocks[1].register_forward_hook(lambda *_: passes.append(1))
    pipe.denoise("a cat", **SMALL | {"num_inference_steps": 5})
    assert len(passes) == 2 * 3


def assert_near_float32(published, pipe, most, **options):
    settings = SMALL | {"guidance_scale": 2}
    lossy = vcore.load(published, device=DEVICE, dtype="bfloat16", **options)
    video, exact = lossy.generate("a cat", **settings), pipe.generate("a cat", **settings)
    assert 0 < error(video.latents, exact.latents) < most
    assert np.abs(video.frames.astype(int) - exact.frames).mean() < 100 * most
    return lossy


@pytest.mark.parametrize("kernels", ["torch", pytest.param("triton", marks=pytest.mark.gpu)])
def test_bfloat16_stays_close(published, pipe, kernels):
    assert_near_float32(published, pipe, 0.03, kernels=kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["torch", "triton"])
def test_fp8_stays_close(published, pipe, kernels):
    if obstacle := fp8.FP8().unsupported(Runtime.choose()):
        pytest.skip(obstacle)
    lossy = assert_near_float32(published, pipe, 0.15, kernels=kernels, quantize="fp8")
    assert lossy.part("dit").blocks[0].qkv.weight.dtype == torch.float8_e4m3fn
