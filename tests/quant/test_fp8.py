import pytest
import torch
import torch.nn.functional as F

import vcore
from tests.helpers import DEVICE, error
from vcore import VcoreError
from vcore.layers import AddNorm, FeedForward, fuse
from vcore.runtime import Runtime
from vcore_demo.judge import judge
from vcore_quant import fp8

needs_fp8 = pytest.mark.skipif(bool(fp8.FP8().unsupported(Runtime.choose())), reason="needs a GPU with FP8")


def restored(quantised):
    return quantised[0].float() * quantised[1]


def test_it_is_refused_with_the_reason_where_it_cannot_run(tiny, monkeypatch):
    with pytest.raises(VcoreError, match=r"compute capability 8\.9 .* not the CPU"):
        vcore.Pipeline(tiny(), device="cpu", quantize="fp8")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A100")
    assert "not A100" in fp8.FP8().unsupported(Runtime(torch.device("cuda"), torch.bfloat16))


def test_each_row_has_its_own_scale():
    x = torch.randn(3, 64) * torch.tensor([[1e-6], [1e4], [0]])
    rows = restored(fp8.quantise(x))
    assert max(error(rows[0], x[0]), error(rows[1], x[1])) < 0.04 and not rows[2].any()


@needs_fp8
@pytest.mark.parametrize(("width", "gelu"), [(48, False), (256, True), (1536, False), (8960, True)])
def test_the_kernel_quantises_as_pytorch_does(width, gelu):
    from vcore_quant import kernel

    x = 3 * torch.randn(2, 5, width, device=DEVICE).bfloat16()
    expected = fp8.quantise(F.gelu(x.float(), approximate="tanh") if gelu else x)
    assert error(restored(kernel.quantise(x, gelu)), restored(expected)) < 0.01


@needs_fp8
@torch.no_grad()
def test_a_norm_hands_its_quantised_result_to_the_next_layer_unless_it_was_changed():

    norm, exact = AddNorm(96, 1e-6), FeedForward(96, 160).to(DEVICE, torch.bfloat16)
    norm.feeds_fp8, layer = True, fp8._converted(exact)
    fuse(norm), fuse(layer)
    x, (scale, shift) = torch.randn(2, 7, 96, device=DEVICE).bfloat16(), torch.randn(2, 1, 1, 96, device=DEVICE)
    h = norm(x, None, None, scale, shift)[1]
    assert AddNorm.fp8_of(h) and error(layer(h), exact(h)) < 0.07
    h.neg_()
    assert not AddNorm.fp8_of(h) and error(layer(h), exact(h)) < 0.07


@needs_fp8
@pytest.mark.parametrize(("kernels", "dtype"), [("torch", "bfloat16"), ("triton", "bfloat16"), ("triton", "float16")])
def test_the_demo_survives_it(kernels, dtype):
    pipe = vcore.load(quantize="fp8", kernels=kernels, dtype=dtype)
    assert pipe.part("dit").blocks[0].qkv.weight.dtype == torch.float8_e4m3fn
    frames = pipe.generate("a red ball bouncing in the snow", seed=0).frames
    assert list(judge(frames).values()) == ["red", "bouncing", "snow"]


@needs_fp8
@torch.no_grad()
@pytest.mark.parametrize(("inputs", "outputs"), [(5120, 15360), (13824, 5120), (8960, 1536), (24576, 6144)])
def test_wide_layers_take_any_number_of_tokens(inputs, outputs):
    exact = torch.nn.Linear(inputs, outputs, device=DEVICE, dtype=torch.bfloat16)
    layer = fp8.Linear(exact)
    for tokens in (1, 16, 127, 256, 511, 512, 513, 1000):
        x = torch.randn(1, tokens, inputs, device=DEVICE, dtype=torch.bfloat16)
        assert error(layer(x), exact(x)) < 0.07
