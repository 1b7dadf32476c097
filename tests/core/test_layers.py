"""Each fused kernel against its layer's plain PyTorch."""

import pytest
import torch
import torch.nn.functional as F

from tests.helpers import DEVICE, KERNEL_DTYPES, assert_fused_matches, error
from vcore.layers import AddNorm, CrossAttention, FeedForward, HeadNorm, PerHeadNorm

pytestmark = pytest.mark.parametrize("dtype", KERNEL_DTYPES)


def randn(*shape, dtype=torch.float32):
    return torch.randn(*shape, device=DEVICE).to(dtype)


@pytest.mark.parametrize("given", ["update", "update gate", "scale shift", "update gate scale shift rows"])
@pytest.mark.parametrize("width", [40, 1536])
def test_add_norm(dtype, given, width):
    gate, scale, shift = randn(2, 3 if "rows" in given else 1, 3, width).unbind(2)
    inputs = {"update": randn(2, 5, width, dtype=dtype), "gate": gate, "scale": scale[:1], "shift": shift}
    inputs["rows"] = torch.tensor([2, 0, 1, 1, 2], dtype=torch.int32, device=DEVICE)
    for x in (randn(2, 5, width, dtype=dtype) + 3, randn(2, 5, width)):
        assert_fused_matches(AddNorm(width, 1e-6), x, dtype=dtype, **{name: inputs[name] for name in given.split()})


@pytest.mark.parametrize(("heads", "dim", "with_rope"), [(3, 12, True), (12, 128, True), (5, 64, False)])
def test_head_norm(dtype, heads, dim, with_rope):
    layer = HeadNorm(heads, dim, 1e-6).to(DEVICE, dtype)
    torch.nn.init.normal_(layer.weight)
    x = randn(2, 5, 3 * heads * dim, dtype=dtype).chunk(3, -1)[1]
    assert_fused_matches(layer, x, randn(5, dim // 2, 2) if with_rope else None)


@pytest.mark.parametrize(("heads", "dim", "turned", "halves"), [(3, 12, 5, (8, 4)), (24, 128, 3, ()), (2, 64, 0, ())])
def test_per_head_norm(dtype, heads, dim, turned, halves):
    layer = PerHeadNorm(heads, dim, 1e-6, halves).to(DEVICE, dtype)
    torch.nn.init.normal_(layer.weight)
    by_kind, by_head = randn(2, 5, 3, heads, dim, dtype=dtype), randn(2, 5, heads, 3, dim, dtype=dtype)
    for x in (by_kind[:, :, 1], by_head[:, :, :, 1]):
        assert_fused_matches(layer, x, randn(turned, dim // 2, 2) if turned else None)


def test_halves_come_side_by_side_and_must_fill_a_head(dtype):
    out = PerHeadNorm(1, 6, 0, (4, 2))(torch.arange(6, dtype=dtype).view(1, 1, 1, 6)).flatten()
    assert (5 * out / out.max()).round().tolist() == [0, 2, 1, 3, 4, 5]
    for halves in ((4,), (3, 3)):
        with pytest.raises(ValueError, match="add up to 6"):
            PerHeadNorm(1, 6, 0, halves)


@pytest.mark.parametrize(("dim", "keys", "repeats"), [(12, 1, 512), (64, 33, 480), (128, 257, 1), (128, 64, 2)])
def test_cross_attention_counts_the_last_key_many_times(dtype, dim, keys, repeats):
    layer, q, (k, v) = CrossAttention(2, dim), randn(2, 70, 2, dim, dtype=dtype), randn(2, 2, keys, 2, dim, dtype=dtype)
    assert_fused_matches(layer, q, k, v, repeats)
    index = torch.arange(keys + repeats - 1).clamp_max(keys - 1)
    spelt_out = F.scaled_dot_product_attention(*(x.double().transpose(1, 2) for x in (q, k[:, index], v[:, index])))
    assert error(layer(q, k, v, repeats), spelt_out.transpose(1, 2)) < 100 * torch.finfo(dtype).eps


def test_cross_attention_of_many_queries_has_the_right_gradients(dtype):
    inputs = [randn(2, tokens, 2, 16, dtype=dtype).requires_grad_() for tokens in (4104, 5, 5)]
    (q, k, v), index = (x.double().transpose(1, 2) for x in inputs), torch.arange(8).clamp_max(4)
    exact = F.scaled_dot_product_attention(q, k[:, :, index], v[:, :, index]).transpose(1, 2)
    ours, weights = CrossAttention(2, 16)(*inputs, 4), randn(*exact.shape)
    found, expected = ([y, *torch.autograd.grad((y * weights).sum(), inputs)] for y in (ours, exact))
    assert max(map(error, found, expected)) < 20 * torch.finfo(dtype).eps


@pytest.mark.gpu
@pytest.mark.parametrize("bias", [True, False])
def test_feed_forward(dtype, bias):
    assert_fused_matches(FeedForward(64, 256, bias=bias).to(DEVICE, dtype), 3 * randn(2, 70, 64, dtype=dtype))
