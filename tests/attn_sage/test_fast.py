"""`fast=True` with the real components, which only a GPU is offered."""

import pytest

import vcore
from vcore.media.metrics import similarity

pytestmark = pytest.mark.gpu
SETTINGS = {"prompt": "a red ball bouncing in the snow", "seed": 0}
CASES = {
    "dense": ({}, {"num_inference_steps": 8}),
    "sta": ({"attention": "sta", "attention_options": {"tile": (3, 2, 2)}}, {"num_inference_steps": 8}),
    "vsa": ({"attention": "vsa", "attention_options": {"sparsity": 0}}, {"num_inference_steps": 8}),
    "causal": ({"model_options": {"sampler": "causal"}}, {}),
}


@pytest.mark.parametrize("name", CASES)
def test_it_turns_on_8_bits_and_keeps_the_demos_picture(name):
    options, settings = CASES[name]
    exact, fast = (vcore.load("demo", kernels="triton", fast=fast, **options) for fast in (False, True))
    attention = {"attention": "sage"} if name == "dense" else {"attention.precision": "int8"}
    assert "quantize" in fast.fast and attention.items() <= fast.fast.items()
    # This seed is a sensitive one: on a CPU too, FP8 alone leaves it 23 dB.
    assert 20 < similarity(*(pipe.generate(**SETTINGS, **settings).frames for pipe in (fast, exact))).psnr < 70
