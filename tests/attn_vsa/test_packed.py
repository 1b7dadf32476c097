"""VSA on a packed sequence: video, then several kinds of other tokens."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import error
from vcore import VcoreError
from vcore.attention import Call, Case, Geometry, make_backend
from vcore.testing import masked_attention
from vcore_block_sparse import tile_video

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def reference(q, k, v, gate, grid, segments, sparsity):
    """From the definition, with the video in raster order."""
    cubes = (torch.cartesian_prod(*map(torch.arange, grid)) // 4).unique(dim=0, return_inverse=True)[1]
    tile_of, video = cubes, int(cubes.max()) + 1
    for length in segments:
        tile_of = torch.cat([tile_of, tile_of.max() + 1 + torch.arange(length) // 64])
    member = torch.nn.functional.one_hot(tile_of).to(q)
    pooled = [torch.einsum("bnhd,nt->bthd", x, member / member.sum(0)) for x in (q, k, v)]
    scores = torch.einsum("bihd,bjhd->bhij", *pooled[:2])
    seen = torch.ones_like(scores, dtype=torch.bool)
    ranks = scores[..., :video, :video].argsort(descending=True).argsort()
    seen[..., :video, :video] = ranks < max(math.ceil((1 - sparsity) * video), 1)
    return masked_attention(q, k, v, seen[:, :, tile_of][..., tile_of]) + gate * masked_attention(*pooled)[:, tile_of]


def ours(q, k, v, gate, grid, segments, **options):
    backend = make_backend("vsa", options)
    geometry = Geometry(grid, 1, *q.shape[2:], text_length=sum(segments), segments=segments)
    plan = backend.plan(Case(geometry, q.device, q.dtype))
    order = torch.cat([plan.order, torch.arange(len(plan.order), q.shape[1], device=q.device)])
    q, k, v, gate = (x[:, order] for x in (q, k, v, gate))
    return backend.attend(q, k, v, Call(plan, 0, 0, None, None, 0, {}, per_token=gate))[:, order.argsort()]


def inputs(grid, segments, head_dim, dtype):
    """Each cube's queries and keys lean one way, so that rounding cannot change which cubes are chosen."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(5, 1, math.prod(grid) + sum(segments), 2, head_dim, generator=generator)
    cubes = (torch.cartesian_prod(*map(torch.arange, grid)) // 4).unique(dim=0, return_inverse=True)[1]
    values[0, :, : len(cubes), :, 0] = 4
    values[1, :, : len(cubes), :, 0] = 4 * torch.randperm(int(cubes.max()) + 1, generator=generator)[cubes, None]
    values[1, ..., 0] /= 2
    return values.to(DEVICE, dtype).unbind()


def compare(tensors, grid, segments, sparsity, tolerance, **options):
    *tensors, grad = tensors
    first, second = ([x.to(dtype).clone().requires_grad_() for x in tensors] for dtype in (grad.dtype, torch.float64))
    found, expected = (
        ours(*first, grid, segments, sparsity=sparsity, **options),
        reference(*second, grid, segments, sparsity),
    )
    assert error(found, expected) < tolerance
    pairs = zip(
        torch.autograd.grad(found, first, grad), torch.autograd.grad(expected, second, grad.double()), strict=True
    )
    assert max(error(*pair) for pair in pairs) < 3 * tolerance


@settings(max_examples=15)
@given(
    st.tuples(st.integers(2, 9), *[st.integers(1, 9)] * 2),
    st.tuples(*[st.integers(0, 140)] * 3),
    st.sampled_from([0, 0.5, 0.9]),
)
def test_outputs_and_gradients(grid, segments, sparsity):
    tensors = torch.randn(5, 1, math.prod(grid) + sum(segments), 2, 8, generator=torch.Generator().manual_seed(0))
    compare(tensors.to(DEVICE).unbind(), grid, segments, sparsity, 1e-5, kernel="torch")


def test_on_the_triton_kernels():
    grid, segments = (5, 2, 6), (3, 66, 7)
    compare(inputs(grid, segments, 64, torch.float16), grid, segments, 0.5, 5e-3, kernel="triton")


@pytest.mark.parametrize("kernel", ["torch", "triton", pytest.param("auto", marks=pytest.mark.gpu)])
@torch.no_grad()
def test_in_int8(kernel):
    grid, segments = (5, 2, 6), (3, 66, 7)
    tensors = inputs(grid, segments, 128 if kernel == "auto" else 64, torch.float16)[:4]
    found = ours(*tensors, grid, segments, sparsity=0.5, precision="int8", kernel=kernel)
    assert 1e-3 < error(found, reference(*(x.double() for x in tensors), grid, segments, 0.5)) < 0.03


@pytest.mark.gpu
def test_on_the_fastest_kernels():
    grid, segments = (7, 6, 10), (60, 414, 77)
    compare(inputs(grid, segments, 128, torch.bfloat16), grid, segments, 0.75, 2e-2)


def test_segments_must_add_up():
    with pytest.raises(VcoreError, match="must add up to text_length"):
        tile_video((4, 4, 4), (4, 4, 4), DEVICE, 5, segments=(2, 2))
