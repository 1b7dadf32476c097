"""What a denoiser holds, such as a KV cache, must go as soon as it is finished, and not wait for the collector."""

import gc
import weakref

import pytest

import vcore
from tests.helpers import SMALL
from vcore.sampling import Denoiser


@pytest.mark.parametrize("sampler", ["euler", "causal"])
def test_a_denoiser_is_freed_with_its_request(tiny, monkeypatch, sampler):
    made, construct = [], Denoiser.__init__
    monkeypatch.setattr(Denoiser, "__init__", lambda own, *rest: made.append(weakref.ref(own)) or construct(own, *rest))
    pipe = vcore.load(tiny(), device="cpu", sampler=sampler, cache="first-block")
    gc.disable()
    try:
        pipe.generate("a ball", **SMALL | {"num_inference_steps": 4, "num_frames": 17})
        assert [denoiser() for denoiser in made] == [None]
    finally:
        gc.enable()
