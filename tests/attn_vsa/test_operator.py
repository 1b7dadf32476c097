import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.block_sparse import oracle
from tests.helpers import error
from vcore import VcoreError
from vcore_attn_vsa import video_sparse_attention
from vcore_attn_vsa.attention import TILE, select, tiles_kept
from vcore_block_sparse import pool_tiles, tile_video


@pytest.mark.reference
@pytest.mark.parametrize("kernel", ["torch", "triton"])
@pytest.mark.parametrize("case", oracle.golden_cases("vsa"))
def test_golden_outputs_gradients_and_selections(case, kernel, launches):
    golden, dim = oracle.golden_tensors("vsa", case), case["head_dim"]
    names = ["q", "k", "v", *(["gate"] if case["has_gate"] else [])]
    inputs = [oracle.widened(golden[name], kernel, torch.float32).requires_grad_() for name in names]
    out = video_sparse_attention(
        *inputs[:3], case["grid"], case["sparsity"], *inputs[3:], scale=dim**-0.5, kernel=kernel
    )
    out[..., :dim].backward(golden["grad_out"].float())
    assert error(out[..., :dim], golden["out"]) < 2e-5
    for name, x in zip(names, inputs, strict=True):
        assert error(x.grad[..., :dim], golden[f"grad_{name}"]) < 2e-5
    assert launches == (set() if kernel == "torch" else {"triton", "triton backward"})

    tiling = tile_video(case["grid"], TILE, out.device)
    kept = [tiles_kept(tiling, case["sparsity"], budget) for budget in ("tiles", "tokens")]
    assert kept == [case["top_k"], case["top_k_february_2026"]]
    pooled = (pool_tiles(x[:, tiling.order], tiling, kernel).transpose(1, 2) for x in inputs[:2])
    assert torch.equal(select(*pooled, tiling, kept[0], kernel), golden["selected"])


def dense_vsa(q, k, v, gate, grid, sparsity, text_length, rounding):
    video = math.prod(grid)
    tile_of = oracle.coordinates(grid, TILE).unique(dim=0, return_inverse=True)[1].to(q.device)
    member = torch.nn.functional.one_hot(tile_of).to(q.dtype)
    pooled = [torch.einsum("bnhd,nt->bthd", x[:, :video], member / member.sum(0)) for x in (q, k, v)]
    scores = torch.einsum("bihd,bjhd->bhij", *(x.float().to(rounding).double() for x in pooled[:2]))
    chosen = scores.argsort(descending=True).argsort() < max(math.ceil((1 - sparsity) * member.shape[1]), 1)
    fine = oracle.masked_attention(
        q, k, v, oracle.with_text(chosen[:, :, tile_of][..., tile_of], text_length, q.shape[1] - video)
    )
    coarse = oracle.masked_attention(*pooled, torch.ones_like(chosen))[:, tile_of]
    return torch.cat([fine[:, :video] + gate[:, :video] * coarse, fine[:, video:]], 1)


@pytest.mark.parametrize(("kernel", "dtype"), [oracle.KERNELS[0], *oracle.SEARCHED])
@settings(max_examples=oracle.EXAMPLES + 1, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.tuples(st.integers(1, 6), st.integers(3, 7), st.integers(5, 9)), st.floats(0, 1), st.sampled_from([0, 7, 70]))
def test_odd_grids_with_text_match_dense_masked_attention(kernel, dtype, launches, grid, sparsity, slots):
    real = slots * 2 // 3
    oracle.assert_agrees(
        lambda q, k, v, gate: video_sparse_attention(q, k, v, grid, sparsity, gate, text_length=real, kernel=kernel),
        lambda *inputs: dense_vsa(*inputs, grid, sparsity, real, dtype),
        oracle.random_inputs(4, (1, math.prod(grid) + slots, 2, 24 if kernel == "torch" else 64), dtype),
    )
    assert launches == (set() if kernel == "torch" else {kernel, f"{kernel} backward"})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"grid": (3, 3, 3)}, "27 tokens"), ({"sparsity": 80}, "from 0 to 1"), ({"gate": torch.ones(3)}, "one shape")],
)
def test_bad_arguments_are_refused(arguments, message):
    q = torch.ones(1, 8, 1, 8)
    with pytest.raises(VcoreError, match=message):
        video_sparse_attention(q, q, q, **{"grid": (2, 2, 2), "sparsity": 0.5} | arguments)
