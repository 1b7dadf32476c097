from functools import partial

import pytest
import torch

import vcore
from tests.block_sparse.oracle import random_inputs
from tests.helpers import DEVICE, SMALL, error
from tests.wan.test_causal import as_published
from vcore import VcoreError
from vcore.attention import Case, Geometry, make_backend
from vcore.media.metrics import similarity
from vcore.runtime import Runtime
from vcore_attn_sage.backend import Sage
from vcore_block_sparse.int8 import attention as int8

PROMPT = "a red ball bouncing in the snow"
STA = {"tile": (1, 2, 2), "window": (1, 1, 1), "dense_steps": 1}
PAIRS = {
    "sage": (("dense", {}), ("sage", {})),
    "sta": (("sta", STA), ("sta", {**STA, "precision": "int8"})),
    "vsa": (("vsa", {"sparsity": 0}), ("vsa", {"sparsity": 0, "precision": "int8"})),
}


@pytest.mark.parametrize("name", PAIRS)
@pytest.mark.parametrize("family", ["wan", "hunyuan", "stepvideo"])
def test_each_family_comes_out_close_but_not_equal(name, family, request):
    folder = request.getfixturevalue("tiny")() if family == "wan" else request.getfixturevalue(family)
    size = SMALL | {"num_frames": 17}
    exact, rounded = (
        vcore.load(folder, device="cpu", attention=backend, attention_options=options).denoise(PROMPT, **size)
        for backend, options in PAIRS[name]
    )
    assert 1e-6 < error(rounded, exact) < 0.02


@pytest.mark.parametrize("layout", [{}, {"window": 4, "sink": 1, "frames_per_block": 2}], ids=str)
def test_a_causal_models_cache(tiny, tmp_path, layout):
    folder, size = as_published(tiny(), tmp_path / "causal", 5.0), {"height": 32, "width": 48, "num_frames": 29}
    exact, rounded = (
        vcore.load(folder, device="cpu", attention_options={**layout, "precision": x}).denoise(PROMPT, seed=0, **size)
        for x in ("exact", "int8")
    )
    assert 1e-6 < error(rounded, exact) < 0.02


def test_the_demo_keeps_its_picture():
    exact, rounded = (
        vcore.load("demo", attention=name).generate(PROMPT, seed=0, num_frames=9, num_inference_steps=8).frames
        for name in ("dense", "sage")
    )
    assert similarity(rounded, exact).psnr > 35


@pytest.mark.parametrize("name", PAIRS)
def test_the_norm_is_applied_once_whoever_applies_it(name, tiny):
    backend, options = PAIRS[name][1]
    settings = {**SMALL, "num_frames": 1, "guidance_scale": 1}
    plain, fused = (
        vcore.load(tiny(), dtype="float32", kernels=kernels, attention=backend, attention_options=options).denoise(
            PROMPT, **settings
        )
        for kernels in ("torch", "triton")
    )
    assert error(fused, plain) < 0.005


@pytest.mark.parametrize("family", ["hunyuan", "stepvideo"])
def test_other_families_leave_their_norms_to_the_backend_but_not_to_its_subclass(family, request, monkeypatch):
    class Watching(Sage):
        def attend(self, q, k, v, call):
            given.append("normed")
            return super().attend(q, k, v, call)

    given, real = [], Sage.norm_and_attend
    monkeypatch.setattr(Sage, "norm_and_attend", lambda *inputs: given.append("due") or real(*inputs))
    settings = {**SMALL, "num_frames": 1, "num_inference_steps": 1, "guidance_scale": 1}
    load = partial(vcore.load, request.getfixturevalue(family), dtype="float32", kernels="triton")
    fused = load(attention="sage").denoise(PROMPT, **settings)
    layers = len(given)
    assert error(load(attention=Watching()).denoise(PROMPT, **settings), fused) < 0.005
    assert layers and given == ["due"] * layers + ["normed"] * layers


@pytest.mark.parametrize("name", ["sage", "sta", "vsa", "causal"])
def test_training_is_refused_and_fast_takes_8_bits_only_with_kernels(name):
    backend = make_backend(name, {} if name == "sage" else {"precision": "int8"})
    case = Case(Geometry((4, 8, 8), 1, 1, 64), torch.device("cpu"), torch.float32, needs_grad=True)
    assert "no gradients" in backend.unsupported(case)
    assert backend.fast(Runtime.choose("cpu")) is None
    assert (backend.fast(Runtime.choose(DEVICE)) is not None) == (DEVICE == "cuda")


def test_a_kernel_that_cannot_run_is_refused():
    with pytest.raises(VcoreError, match="hopper"):
        int8.dense_int8(*random_inputs(3, (1, 4, 1, 64), torch.float16), kernel="hopper")
