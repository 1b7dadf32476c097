"""The VAE's Hopper kernels, each against its layer's PyTorch path."""

import pytest
import torch

from tests.helpers import DEVICE, error
from vcore import hopper
from vcore.decoding import exact_convolutions
from vcore.hopper import compiler
from vcore.layers import fuse
from vcore_wan.vae import causal_conv, int8
from vcore_wan.vae.layers import Activate, Conv, Deferred, DoubleSize, Planes, Sum

needs_hopper = pytest.mark.skipif(not hopper.available(torch.device(DEVICE)), reason="needs a Hopper GPU")
# More than a tile each way, and no multiple of one.
SIZE = 19, 21
MODES = "INT8", "DOUBLES", "PAIRS"


@pytest.fixture(autouse=True)
def exactly():
    torch.manual_seed(0)
    with torch.no_grad(), exact_convolutions():
        yield


def norm_of(channels, is_int8):
    norm = Activate(channels).to(DEVICE)
    norm.gamma.normal_(1, 0.3)
    norm.gain = int8.gain(norm.gamma) if is_int8 else None
    return norm


def filled(layer):
    layer.weight.normal_(std=layer.weight[0].numel() ** -0.5)
    layer.bias.normal_()
    return layer.to(DEVICE)


def noise(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(DEVICE, dtype)


def assert_close(actual, expected, what):
    """For [frames, height, width, channels], or planes. INT8 may round the other way now and then."""
    if isinstance(actual, Planes):
        actual = torch.stack(actual.frames).movedim(1, 3).flatten(3)
    assert actual.dtype == expected.dtype, what
    limit = 0.02 if actual.dtype == torch.int8 else 2 * torch.finfo(actual.dtype).eps
    if not (found := error(actual, expected)) < limit:
        wrong = ~((actual.float() - expected.float()).abs() < 0.1 * expected.float().std())
        axes = enumerate(("frames", "rows", "columns", "channels"))
        where = {name: wrong.nonzero()[:, axis].unique().tolist()[:24] for axis, name in axes}
        pytest.fail(f"{what}: error {found:.3g}, with {wrong.float().mean():.1%} of the values far off, in {where}")


def assert_kernel_matches(convolve, layers, following):
    """`convolve` gives a pending sum, and `following` is the norm that takes it, if any."""
    results = []
    for fused in (True, False):
        fuse(torch.nn.ModuleList(filter(None, [*layers, following])), fused)
        y = convolve()
        assert isinstance(y, Deferred) == fused
        results.append((following and following.window(y, {}, True), y.total()))
    (window, total), (expected_window, expected_total) = results
    assert_close(total, expected_total, "the sum")
    if following:
        assert_close(window, expected_window, "the activated frames")


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize("is_int8", [False, True])
@pytest.mark.parametrize("channels", [96, 384])
def test_the_norm_alone(channels, is_int8):
    norm, x = norm_of(channels, is_int8), noise(2, *SIZE, channels)
    expected = norm.window(Sum(x), {}, False)
    fuse(norm)
    assert_close(norm.window(Sum(x), {}, False), expected, "the activated frames")


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("outputs", "reads", "writes"),
    [
        (96, torch.bfloat16, torch.bfloat16),
        (96, torch.float16, torch.float16),
        (256, torch.bfloat16, torch.bfloat16),
        (12, torch.bfloat16, None),
        (96, torch.int8, torch.bfloat16),
        (96, torch.int8, torch.int8),
        (192, torch.int8, torch.int8),
        (256, torch.int8, torch.int8),
    ],
    ids=str,
)
def test_a_convolution_with_its_skip_and_norm(outputs, reads, writes):
    dtype, is_int8 = torch.float16 if reads == torch.float16 else torch.bfloat16, reads == torch.int8
    norm, conv = norm_of(96, is_int8), filled(Conv(96, outputs, is_int8))
    if is_int8:
        conv.quantise(norm.gain)
    conv.prepare(dtype)
    before, x, skip = (noise(2, *SIZE, channels, dtype=dtype) for channels in (96, 96, outputs))

    def convolve():
        norm.window(Sum(before), cache := {}, False)
        y = conv(norm.window(Sum(x), cache, False))
        y.skip = skip if writes else None
        return y

    assert_kernel_matches(convolve, [norm, conv], writes and norm_of(outputs, writes == torch.int8))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(
    ("outputs", "phases", "is_int8"),
    [(96, None, False), (192, None, True), (256, (1, 1), False), (256, (2, 1), True), (96, (2, 2), True)],
    ids=str,
)
def test_a_doubling_with_its_skip_and_norm(outputs, phases, is_int8):
    double = filled(DoubleSize(64, outputs))
    double.prepare(torch.bfloat16)
    x, skip = noise(2, *SIZE, 64), phases and noise(2, *phases, *SIZE, outputs)
    assert_kernel_matches(lambda: double(x, skip), [double], norm_of(outputs, is_int8))


@pytest.mark.gpu
@needs_hopper
@pytest.mark.parametrize(("outputs", "counts"), [(256, [1, 2, 4]), (96, [3, 1])], ids=str)
def test_frames_in_pairs(outputs, counts):
    norm, conv = norm_of(64, False), filled(Conv(64, outputs, pairs=True))
    norm.pairs = True
    conv.prepare(torch.bfloat16)
    caches = {True: {}, False: {}}

    def convolve():
        y = conv(norm.window(Sum(x), caches[norm.fused], False))
        y.skip = skip
        return y

    for count in counts:
        x, skip = noise(count, *SIZE, 64), noise(count, *SIZE, outputs)
        assert_kernel_matches(convolve, [norm, conv], None)


@pytest.mark.skipif(compiler.nvrtc() is None, reason="needs the NVRTC library")
@pytest.mark.parametrize(
    ("name", "mode"),
    [*(("causal_conv", mode) for mode in MODES), ("norm_planes", None), ("norm_pairs", None)],
)
def test_the_kernels_compile(name, mode):
    constants = {"THREADS": 384, "SHARED_BYTES": 227 << 10, "MAX_FRAMES": 8, "BLOCK": 32}
    constants |= {other: other == mode for other in MODES}
    assert name.encode() in hopper.compile_kernel(causal_conv.SOURCE.with_stem(name), torch.bfloat16, constants)
