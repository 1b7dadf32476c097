"""The GPU's kernels and FSDP's streams under the exchanges, with one card."""

import numpy as np
import pytest

import vcore
from tests.helpers import SMALL, error, levels_apart
from tests.minimax.tiny import SIZE as H3
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from tests.parallel.test_tensor import LTX2
from tests.train.sets import fastvideo_row, floats, write_rows

pytestmark = pytest.mark.gpu


def test_two_ranks_generate_what_one_does(stepvideo):
    gpu, steps = {"device": "cuda", "kernels": "triton"}, {"num_inference_steps": 2, "seed": 0, "guidance_scale": 1}
    sta = {"attention": "sta", "attention_options": {"tile": (3, 2, 2), "dense_steps": 0}}
    cases = {
        "decoded": (gpu, steps | {"guidance_scale": 2}),
        "vsa": (gpu | {"attention": "vsa"}, steps),
        "sta sharded": (gpu | sta | {"placement": "sharded"}, steps),
        "heads of 128": (gpu | {"model": stepvideo}, steps | {"height": 112, "width": 208, "num_frames": 17}),
    }
    # Two ranks split the text encoder, which rounds otherwise, so each side is held against float32.
    alone, exact = (
        work.generate({name: (options | {"placement": "auto"} | more, rest) for name, (options, rest) in cases.items()})
        for more in ({}, {"dtype": "float32", "kernels": "torch"})
    )
    for name, (latents, frames, *_) in on_ranks(2, work.sharing_one_gpu, work.generate, cases, gpu=True)[1].items():
        assert error(latents, exact[name][0]) < max(2 * error(alone[name][0], exact[name][0]), 0.02), name
        assert frames is None or levels_apart(frames, np.concatenate(list(vcore.load(**gpu).decode(latents)))) < 16


def test_two_ranks_that_share_layers_or_low_bits_agree_with_one_in_bfloat16(stepvideo, hunyuan, minimax, ltx2):
    gpu, heads, tokens = {"device": "cuda", "kernels": "triton"}, {"tp_size": 2}, {"sp_size": 2}
    steps = {"num_inference_steps": 2, "seed": 0, "guidance_scale": 1}
    cases = {
        "wan": (gpu, steps, heads),
        "vsa, streamed": (gpu | {"attention": "vsa"}, steps, heads | {"placement": "streamed"}),
        "hunyuan": (gpu | {"model": hunyuan}, SMALL, heads),
        "stepvideo": (gpu | {"model": stepvideo}, SMALL | {"num_frames": 17}, heads),
        "minimax": (gpu | {"model": minimax}, H3, heads),
        "minimax's tokens": (gpu | {"model": minimax}, H3, tokens),
        "ltx2": (gpu | {"model": ltx2}, LTX2, heads),
        "int8": (gpu | {"quantize": "int8"}, steps, heads),
        "int8 in shards": (gpu | {"quantize": "int8"}, steps, tokens | {"placement": "sharded"}),
        "sage": (gpu | {"attention": "sage"}, steps, tokens),
    }
    plain = {"device": "cuda", "dtype": "float32"}
    exact = {name: (plain | {"model": x.get("model")}, settings, {}) for name, (x, settings, _) in cases.items()}
    exact["vsa, streamed"][0]["attention"] = "vsa"
    exact, alone = work.denoise(exact), work.denoise(cases)
    for name, (latents, *_) in on_ranks(2, work.sharing_one_gpu, work.denoise, cases, gpu=True)[1].items():
        assert error(latents, exact[name][0]) < max(2 * error(alone[name][0], exact[name][0]), 0.02), name


def test_two_ranks_train_as_one_does(tmp_path):
    rows = [fastvideo_row(n, vae_latent=floats(16, 5, 14, 22, seed=n), text_embedding=floats(8, 64)) for n in range(2)]
    write_rows(tmp_path / "set/rows.parquet", rows)
    options = {"device": "cuda", "steps": 2, "batch_size": 2, "optimizer": {"lr": 1e-5}}
    options |= {"method": "dmd2", "method_options": {"student_interval": 1, "timesteps": [1000]}}
    options |= {"attention": "vsa", "attention_options": {"sparsity": 0}}
    [(expected, *_)] = work.train({"alone": ("demo", tmp_path, options)}).values()
    cases = {size: ("demo", tmp_path, options | {"sp_size": size}) for size in (1, 2)}
    cases["heads"] = "demo", tmp_path, options | {"tp_size": 2}
    for figures, *_ in on_ranks(2, work.sharing_one_gpu, work.train, cases, gpu=True)[1].values():
        assert figures == [pytest.approx(step, rel=0.1) for step in expected]


def test_the_exchange_runs_on_nccl():
    assert on_ranks(1, work.exchange_on_nccl, gpu=True) == [([0, 2, 4, 6], "ProcessGroupNCCL")]
