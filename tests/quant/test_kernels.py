"""The kernels against the same arithmetic in PyTorch."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, error
from vcore.layers import AddNorm, FeedForward, Gate, fuse
from vcore.runtime import Runtime
from vcore_quant import fp4, fp4_kernel, fp8, int8, int8_kernel, kernel, nvfp4
from vcore_quant.norm import QuantisingNorm, codes_of, quantise_norms
from vcore_quant.scaled import E4M3, group_for, quantise, reverse_groups

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
# Triton's interpreter does not round to FP8 as a GPU does.
FP8_TOLERANCE = 0.01 if DEVICE == "cuda" else 0.1
needs_fp8 = pytest.mark.skipif(bool(fp8.FP8().unsupported(Runtime.choose())), reason="this card has no FP8")
CODES = [torch.int8, pytest.param(E4M3, marks=needs_fp8)]


def assert_quantised(found, x, group):
    codes, scale = quantise(x.flatten(0, -2), found[0].dtype, group)
    expected = reverse_groups(codes, group).float() * scale
    assert error(found[0].float() * found[1], expected) < (FP8_TOLERANCE if codes.dtype == E4M3 else 0.002)


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(("width", "gelu"), [(48, False), (8960, True)])
def test_quantising(dtype, width, gelu):
    torch.manual_seed(0)  # A row with many exact ties may round them otherwise.
    x, group = 3 * torch.randn(2, 3, width, device=DEVICE).half(), 1 if dtype == E4M3 else group_for(width)
    assert_quantised(
        kernel.quantise(x, gelu, dtype, group), F.gelu(x.float(), approximate="tanh") if gelu else x, group
    )


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(("width", "given"), [(48, 0), (320, 1), (5120, 3)])
def test_the_quantising_norm(dtype, width, given):
    (x, update), group = torch.randn(2, 2, 5, width, device=DEVICE), 1 if dtype == E4M3 else group_for(width)
    gate, scale, shift = torch.randn(2, 3 if given == 3 else 1, 3, width, device=DEVICE).unbind(2)
    rows = torch.tensor([2, 0, 1, 1, 2], dtype=torch.int32, device=DEVICE) if given == 3 else None
    inputs = x + 1, update.half() if given else None, gate if given > 1 else None, scale, shift, rows
    (total, found), expected = kernel.add_norm(*inputs, 1e-6, dtype, group), AddNorm(width, 1e-6)(*inputs)
    assert error(total, expected[0]) < 1e-6
    assert_quantised(found, expected[1], group)


@torch.no_grad()
def test_a_norms_result_is_computed_only_for_other_readers_than_linear_layers():
    norm, exact = QuantisingNorm(64, 1e-6, torch.int8, 64), FeedForward(64, 128).to(DEVICE)
    layer = torch.nn.Sequential(int8.Linear(exact.up), int8.Linear(exact.down, after_gelu=True))
    fuse(norm), fuse(layer)
    x, tables = torch.randn(2, 7, 64, device=DEVICE), torch.randn(2, 1, 1, 64, device=DEVICE)
    expected, (h, again, late) = (
        AddNorm(64, 1e-6)(x, None, None, *tables)[1],
        (norm(x, None, None, *tables)[1] for _ in "abc"),
    )
    assert error(layer(h), exact(expected)) < 0.03 and codes_of(h, torch.int8)
    assert error(torch.cat(tensors=[again]), expected) < 1e-6
    h.neg_()
    assert not codes_of(h, torch.int8) and error(layer(h), exact(-expected)) < 0.03
    x.zero_()
    assert error(late, expected) < 0.02


class AddRMSNorm(AddNorm):
    centred = False


@pytest.mark.parametrize("dtype", CODES)
@pytest.mark.parametrize(("width", "span"), [(320, 1), (192, 12), (4096, 128)])
@torch.no_grad()
def test_gates_and_rms_norms_quantise_what_they_would_have_written(dtype, width, span):
    torch.manual_seed(0)
    group, x = 1 if dtype == E4M3 else group_for(width), torch.randn(1, 3, width, device=DEVICE) + 1
    logits, tables = torch.randn(1, 3, width // span, device=DEVICE), torch.randn(2, 1, 1, width, device=DEVICE)
    block = torch.nn.Sequential(Gate(sigmoid=span > 1), AddRMSNorm(width, 1e-6))
    expected = block[0](x, logits), block[1](x, None, None, *tables)[1]
    quantise_norms(block, dtype, lambda width: group)
    fuse(block)
    for found, exact in zip((block[0](x, logits), block[1](x, None, None, *tables)[1]), expected, strict=True):
        assert_quantised(codes_of(found, dtype), exact, group)
        assert error(found + 0, exact) < 1e-5


def test_a_nan_does_not_vanish_into_integers():
    x = torch.ones(2, 256, device=DEVICE)
    x[0, 3] = torch.nan
    assert kernel.quantise(x, False, torch.int8, 256)[1].isnan().flatten().tolist() == [True, False]


@pytest.mark.parametrize(("rows", "columns", "depth", "biased"), [(1, 48, 80, False), (1100, 272, 256, True)])
def test_the_integer_product(rows, columns, depth, biased):
    x, weight = (torch.randint(-127, 128, (n, depth), dtype=torch.int8, device=DEVICE) for n in (rows, columns))
    x_scale, (scale, bias) = torch.rand(rows, 1, device=DEVICE), torch.rand(2, columns, device=DEVICE)
    expected = x.double() @ weight.double().T * x_scale * scale + 1000 * bias * biased
    found = int8_kernel.product(x, x_scale, weight, scale, 1000 * bias if biased else None, torch.float32)
    assert error(found, expected) < 1e-6


@needs_fp8
def test_quantising_to_fp4():
    x = (torch.randn(130, 80, device=DEVICE) * torch.rand(130, 1, device=DEVICE)).half()
    found, expected = fp4_kernel.quantise(x), fp4.FP4.quantise(x)
    assert error(nvfp4._values(found), expected.values()) < (0.02 if DEVICE == "cuda" else 0.15)
    assert error(nvfp4._values(found), x) < 0.15 and not fp4.untile(found[1]).float()[130:].any()


@pytest.mark.parametrize(("capability", "kibibytes"), [(86, 99), (120, 99)])
@pytest.mark.skipif(DEVICE == "cuda", reason="the kernels themselves run here")
def test_they_compile_within_a_cards_shared_memory(capability, kibibytes):
    command = [sys.executable, Path(__file__).with_name("compile_for.py"), str(capability)]
    done = subprocess.run(command, env={**os.environ, "TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shared = json.loads(done.stdout)
    assert set(shared) == {"_quantise", "_add_norm", "_product"} and max(shared.values()) <= kibibytes << 10
