"""Dense masked attention, written from the definitions, and the plumbing that the sparse tests share."""

import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import DEVICE, KERNEL_DTYPES, error
from vcore import hopper

KERNELS = [("torch", torch.float32), *(("triton", dtype) for dtype in KERNEL_DTYPES)]
if hopper.available(torch.device(DEVICE)):
    KERNELS += [("hopper", torch.float16), ("hopper", torch.bfloat16)]
# The interpreter is slow, so there the property tests draw fewer cases, in one precision.
SEARCHED = [pair for pair in KERNELS[1:] if DEVICE == "cuda" or pair[1] == torch.float16]
EXAMPLES = 6 if DEVICE == "cuda" else 3


def tolerance(dtype):
    return max(2 * torch.finfo(dtype).eps, 2e-5)


def coordinates(grid, tile):
    """Each token's tile position, [tokens, 3]."""
    return torch.cartesian_prod(*map(torch.arange, grid)).view(-1, 3) // torch.tensor(tile)


def masked_attention(q, k, v, visible):
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    weights = logits.masked_fill(~visible.to(q.device), -1e30).softmax(-1) * visible.to(q.device)
    return torch.einsum("bhqk,bkhd->bqhd", weights, v)


def with_text(visible, text_length, slots):
    visible = torch.nn.functional.pad(visible, (0, slots, 0, slots), value=True)
    visible[..., visible.shape[-1] - slots + text_length :] = False
    return visible


def random_inputs(count, shape, dtype):
    """Slices of one tensor, as a fused projection gives them."""
    generator = torch.Generator().manual_seed(sum(shape))
    return list(torch.randn(*shape[:2], count, *shape[2:], generator=generator).to(DEVICE, dtype).unbind(2))


def assert_agrees(sparse, dense, inputs):
    """In outputs, with and without autograd, and in gradients. `dense` gets float64."""
    ours, exact = (
        [x.detach().to(dtype).requires_grad_() for x in inputs] for dtype in (inputs[0].dtype, torch.float64)
    )
    actual, expected, limit = sparse(*ours), dense(*exact), tolerance(inputs[0].dtype)
    assert error(actual, expected) < limit
    assert error(sparse(*inputs), expected) < limit
    weights = random_inputs(1, actual.shape, actual.dtype)[0]
    gradients = torch.autograd.grad(actual, ours, weights), torch.autograd.grad(expected, exact, weights.double())
    for found, wanted in zip(*gradients, strict=True):
        assert (found - wanted).norm() < limit * (wanted.norm() + weights.norm().double() / 2)


def golden_cases(name, key="cases"):
    if not (folder := os.environ.get("VCORE_REFERENCE_DIR")):
        return [pytest.param(None, id="unavailable")]
    return [pytest.param(case, id=case["name"]) for case in json.loads(Path(folder, f"{name}.json").read_text())[key]]


def golden_tensors(name, case):
    tensors = load_file(Path(os.environ["VCORE_REFERENCE_DIR"], f"{name}.safetensors"))
    return {key.split(".")[1]: x.to(DEVICE) for key, x in tensors.items() if key.startswith(f"{case['name']}.")}


def widened(x, kernel, dtype):
    """The kernels take heads of 64 or 128; zero channels change nothing if the scale is kept."""
    return torch.nn.functional.pad(x.to(dtype), (0, 0 if kernel == "torch" else -x.shape[-1] % 64))
