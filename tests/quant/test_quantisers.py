import pytest
import torch
from torch import nn

import vcore
from tests.helpers import DEVICE, SMALL, error
from tests.quant.files import kitchen
from vcore import VcoreError
from vcore.layers import fuse
from vcore.runtime import Runtime
from vcore.testing import check_transform
from vcore_demo.judge import judge
from vcore_quant import fp4, fp8, int8, nvfp4
from vcore_quant.scaled import E4M3, quantise
from vcore_quant.widened import Widened


def skip_unless_supported(name):
    if name == "fp8" and (why := fp8.FP8().unsupported(Runtime.choose())):
        pytest.skip(why)


def test_each_is_refused_with_the_reason_where_it_cannot_run(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "V100")
    runtime = Runtime(torch.device("cuda", 7), torch.float16)
    assert "not V100" in fp8.FP8().unsupported(runtime) and "not V100" in int8.INT8().unsupported(runtime)
    assert "Blackwell" in nvfp4.NVFP4(nvfp4.NVFP4Options(compute="fp4")).unsupported(runtime)
    assert nvfp4.NVFP4().unsupported(runtime) is None


@pytest.mark.parametrize(
    ("card", "dtype", "offers"),
    [
        ((7, 0), torch.float32, []),
        ((7, 5), torch.float16, []),
        ((7, 5), torch.float32, [int8.INT8]),
        ((8, 9), torch.bfloat16, [int8.INT8]),
        ((9, 0), torch.bfloat16, [fp8.FP8]),
        ((12, 0), torch.bfloat16, [int8.INT8]),
    ],
)
def test_a_card_is_offered_at_most_one_for_speed(monkeypatch, card, dtype, offers):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    kinds = fp8.FP8, int8.INT8, nvfp4.NVFP4
    assert [kind for kind in kinds if kind.fast(Runtime(torch.device("cuda"), dtype)) is not None] == offers
    assert all(kind.fast(Runtime(torch.device("cpu"), dtype)) is None for kind in kinds)


@pytest.mark.parametrize("dtype", [E4M3, torch.int8])
def test_each_row_has_its_own_scale(dtype):
    x = torch.randn(3, 64) * torch.tensor([[1e-6], [1e4], [0]])
    codes, scale = quantise(x, dtype)
    rows = codes.float() * scale
    assert max(error(rows[0], x[0]), error(rows[1], x[1])) < 0.04 and not rows[2].any()


def test_fp4_has_comfy_kitchens_bits():
    x = torch.randn(144, 80) * torch.rand(144, 1) ** 4
    x[0, :16], x[1] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5]).repeat(2) * 448, 0
    ours = fp4.FP4.quantise(x)
    codes, scales = kitchen().quantize_nvfp4(x, ours.scale.data)
    assert torch.equal(fp4.tile(ours.scales).view(torch.uint8), scales.view(torch.uint8))
    assert torch.equal(ours.values(), kitchen().dequantize_nvfp4(codes, ours.scale.data, scales, torch.float32))


@torch.no_grad()
def test_int8_is_comfy_kitchens_product_and_survives_outliers():
    exact, x = nn.Linear(512, 48), torch.randn(40, 512)
    x[:, 5] *= 100
    weight = kitchen().quantize_int8_convrot_weight(exact.weight, 256)
    found = int8.Linear(exact)(x)
    assert error(found, kitchen().int8_linear(x, *weight, exact.bias, torch.float32, convrot=True)) < 1e-3
    assert error(found, exact(x)) < 0.015


@pytest.mark.parametrize("kind", [fp8.Linear, int8.Linear, nvfp4.Linear, nvfp4.NVFP4().widened])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_a_layer_takes_any_floats_and_no_integers(kind, device):
    if device == "cuda" and kind is nvfp4.Linear and not nvfp4.NVFP4().linear_type(torch.device(device)):
        pytest.skip("needs Blackwell")
    skip_unless_supported("fp8" if device == "cuda" and kind is fp8.Linear else None)
    exact, x = nn.Linear(64, 32, device=device), torch.randn(2, 3, 64, device=device)
    layer = kind(exact)
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        assert (found := layer(x.to(dtype))).dtype == dtype and error(found, exact(x)) < 0.2
    with pytest.raises(VcoreError, match="floating-point"):
        layer(x.int())


@pytest.mark.parametrize(("name", "tolerance"), [("fp8", 0.03), ("int8", 0.01), ("nvfp4", 0.1)])
def test_they_conform(tiny, name, tolerance):
    check_transform(name, tolerance=tolerance, checkpoint=tiny())


def test_products_in_fp4_stay_close_and_stream(tiny):
    options = {"device": "cpu", "quantize": "nvfp4", "quantize_options": {"compute": "fp4"}}
    pipes = [vcore.load(tiny(), placement=placement, **options) for placement in ("resident", "streamed")]
    resident, streamed, exact = (x.denoise("a ball", **SMALL) for x in (*pipes, vcore.load(tiny(), device="cpu")))
    assert isinstance(pipes[0].part("dit").blocks[0].qkv, nvfp4.Linear)
    assert torch.equal(resident, streamed) and error(resident, exact) < 0.15


@pytest.mark.parametrize("family", ["wan", "hunyuan", "stepvideo"])
def test_every_familys_text_encoder_is_quantised_unless_spared(request, family):
    model = "demo" if family == "wan" else request.getfixturevalue(family)
    pipes = [
        vcore.load(model, device="cpu", quantize="int8", quantize_options={"text_encoder": x}) for x in (True, False)
    ]
    low, spared = ([type(layer) for layer in pipe.part("text_encoder").modules()] for pipe in pipes)
    assert any(issubclass(kind, Widened) for kind in low) and not any(issubclass(kind, Widened) for kind in spared)
    settings = {"num_frames": 1, "height": 32, "width": 32, "num_inference_steps": 1, "seed": 0}
    assert 0 < error(*(pipe.denoise("a red ball", **settings) for pipe in pipes)) < 0.1


def test_int8_on_the_kernels_is_int8_in_pytorch(tiny):
    first, second = (
        vcore.load(tiny(), device=DEVICE, dtype="float32", quantize="int8", kernels=kernels).denoise("a ball", **SMALL)
        for kernels in ("torch", "triton")
    )
    assert error(first, second) < 0.02


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "int8"])
def test_the_demo_survives_them(name):
    skip_unless_supported(name)
    pipe = vcore.load("demo", quantize=name, kernels="triton")
    frames = pipe.generate("a red ball bouncing in the snow", seed=0).frames
    assert list(judge(frames).values()) == ["red", "bouncing", "snow"]


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "fused"), [("fp8", False), ("int8", False), ("int8", True)])
@pytest.mark.parametrize(("inputs", "outputs"), [(5120, 15360), (8960, 1536)])
@torch.no_grad()
def test_wide_layers_take_any_number_of_tokens(name, fused, inputs, outputs):
    skip_unless_supported(name)
    exact = nn.Linear(inputs, outputs, device=DEVICE, dtype=torch.bfloat16)
    fuse(layer := {"fp8": fp8, "int8": int8}[name].Linear(exact), fused)
    for tokens in (1, 16, 127, 511, 512, 513, 2500):
        x = torch.randn(1, tokens, inputs, device=DEVICE, dtype=torch.bfloat16)
        assert error(layer(x), exact(x)) < (0.07 if name == "fp8" else 0.02)
