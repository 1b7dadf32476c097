import math

import pytest
import torch

from tests.block_sparse.hard_cases import CASES
from tests.block_sparse.oracle import masked_attention, random_inputs
from tests.helpers import DEVICE, error
from vcore import VcoreError, hopper
from vcore.attention import QKNorm
from vcore.layers import HeadNorm, PerHeadNorm, fuse
from vcore_block_sparse import pool_tiles, tile_video
from vcore_block_sparse.int8 import Int8Cache, dense_int8, quantised

KERNELS = [("triton", torch.float16, 128)]
if DEVICE == "cuda":
    KERNELS += [("triton", torch.bfloat16, 64)]
if hopper.available(torch.device(DEVICE)):
    KERNELS += [("hopper", torch.float16, 128), ("hopper", torch.bfloat16, 128)]
every_kernel = pytest.mark.parametrize(("kernel", "dtype", "dim"), KERNELS)
every_path = pytest.mark.parametrize(("kernel", "dtype", "dim"), [("torch", torch.float32, 24), *KERNELS])
# The Hopper kernel does the naive path's arithmetic. Triton's softmax weights are rounded differently.
APART = {"hopper": 0.005, "triton": 0.02}


def exact(q, k, v, visible=None):
    return masked_attention(q.double(), k.double(), v.double(), torch.tensor(True) if visible is None else visible)


@every_path
@pytest.mark.parametrize(("queries", "keys"), [(70, 300), (5, 1), (200, 17)])
def test_dense_attention_at_ragged_lengths(kernel, dtype, dim, queries, keys):
    [q], (k, v) = random_inputs(1, (2, queries, 2, dim), dtype), random_inputs(2, (2, keys, 2, dim), dtype)
    out = dense_int8(q, k, v, kernel=kernel)
    assert out.dtype == dtype and error(out, exact(q, k, v)) < 0.02
    assert error(out, dense_int8(q, k, v, kernel="torch")) <= APART.get(kernel, 0)


@pytest.mark.parametrize(
    ("kernel", "dtype", "dim"), [("torch", torch.float32, 128), *(x for x in KERNELS if x[2] == 128)]
)
@pytest.mark.parametrize("case", CASES)
def test_hard_cases(kernel, dtype, dim, case):
    keys = 200_000 if DEVICE == "cuda" else 20_000 if kernel == "torch" else 700
    [q], (k, v) = random_inputs(1, (1, 64, 1, dim), dtype), random_inputs(2, (1, keys, 1, dim), dtype)
    CASES[case](q, k, v)
    limit = {"outlier channels": 0.13, "peaked rows": 0.05}.get(case, 0.025)
    assert error(dense_int8(q, k, v, kernel=kernel), exact(q, k, v)) < limit


@every_path
def test_even_attention_gives_the_mean_though_the_values_round_one_way(kernel, dtype, dim):
    q, (k, v) = torch.zeros(1, 3, 2, dim, dtype=dtype, device=DEVICE), random_inputs(2, (1, 300, 2, dim), dtype)
    v[:, 2:] = 0.01
    assert error(dense_int8(q, k, v, kernel=kernel), exact(q, k, v)) < 0.005


@every_path
@pytest.mark.parametrize(
    ("grid", "tile", "text"), [((5, 6, 5), (4, 4, 4), 7), ((6, 8, 9), (6, 8, 8), 0), ((2, 8, 17), (2, 8, 8), 0)]
)
def test_a_mask_with_an_empty_row_and_a_gated_coarse_term(kernel, dtype, dim, grid, tile, text):
    tiling = tile_video(grid, tile, torch.device(DEVICE), text)
    q, k, v, gate = random_inputs(4, (2, len(tiling.order), 2, dim), dtype)
    mask = torch.rand(2, 2, tiling.tiles, tiling.tiles, generator=torch.Generator().manual_seed(0)).to(DEVICE) < 0.6
    mask[0, 1, 0] = False
    coarse, own = random_inputs(1, (2, tiling.tiles, 2, dim), dtype)[0] / 8, tiling.tile_of_token
    inputs, fine = quantised(q, k, v, tiling, kernel=kernel), exact(q, k, v, mask[:, :, own][..., own])
    out = inputs.attend(mask)
    assert error(out, fine) < 0.02 and not out[0, own == 0, 1].any()
    assert error(out, quantised(q, k, v, tiling, kernel="torch").attend(mask)) <= APART.get(kernel, 0)
    assert error(inputs.attend(mask, coarse, gate), out.float() + coarse[:, own].float() * gate) < 0.005
    assert error(inputs.attend(mask[1:, :1]), exact(q, k, v, mask[1:, :1, own][..., own])) < 0.02


def norm_of(family, heads, tokens, dim, dtype):
    def layers(make, count=2):
        made = [make().to(DEVICE, dtype).requires_grad_(False) for _ in range(count)]
        for layer in made:
            layer.weight.uniform_(0.5, 1.5)
            fuse(layer)
        return made

    angles = torch.randn(tokens, dim // 2, device=DEVICE)
    rope = torch.stack([angles.cos(), angles.sin()], -1)
    if family == "wan":
        return QKNorm(*layers(lambda: HeadNorm(heads, dim, 1e-6)), rope)
    if family == "ltx2":
        kind = pytest.importorskip("vcore_ltx2.layers").RotaryNorm
        return QKNorm(*layers(lambda: kind(heads, dim)), torch.rand(tokens, heads, dim // 2).to(DEVICE) * 6 - 3)
    if family == "hunyuan":
        text = layers(lambda: PerHeadNorm(heads, dim, 0.1))
        return QKNorm(*layers(lambda: PerHeadNorm(heads, dim, 1e-6)), rope[:-21], *text)
    halves = {"minimax": (dim - 24, 24), "stepvideo": (dim // 2, dim // 4, dim // 4), "odd": (dim - 6, 6)}[family]
    return QKNorm(*layers(lambda: PerHeadNorm(heads, dim, 1e-6, halves)), rope)


@every_kernel
@pytest.mark.parametrize("family", ["wan", "hunyuan", "minimax", "stepvideo", "ltx2", "odd"])
def test_the_fused_norm_and_the_tiles_means(kernel, dtype, dim, family):
    torch.manual_seed(0)
    interpreted = (3, (3, 10, 9)) if family == "wan" else (2, (1, 5, 9))
    heads, grid = (7, (3, 10, 9)) if DEVICE == "cuda" else interpreted
    tiling, tokens = tile_video(grid, (4, 4, 4), torch.device(DEVICE)), math.prod(grid)
    norm, [fused] = norm_of(family, heads, tokens, dim, dtype), random_inputs(1, (2, tokens, 3 * heads, dim), dtype)
    q, k, v = fused.unflatten(2, (heads, 3)).unbind(3) if family == "stepvideo" else fused.chunk(3, 2)
    with torch.no_grad():
        q, k = q.mul_(7), k.mul_(0.1).add_(0.3)
        inputs, normed = quantised(q, k, v, tiling, norm, kernel, with_means=True), norm(q, k)
        out = inputs.attend(torch.ones(1, 1, tiling.tiles, tiling.tiles, dtype=torch.bool, device=DEVICE))
    assert error(out, exact(*normed, v)) < 0.02
    for mean, x in zip(inputs.means(), (*normed, v), strict=True):
        assert error(mean, pool_tiles(x, tiling, "torch")) < torch.finfo(dtype).eps


@every_path
@pytest.mark.parametrize(("tokens", "queries"), [(70, 37), *([(1560, 8000)] if DEVICE == "cuda" else [])])
def test_a_cache_follows_keys_and_values_that_drift(kernel, dtype, dim, tokens, queries):
    """Each block has its own offset of the keys, and values far outside the last one's range, or all alike."""
    torch.manual_seed(0)
    caches, kept = [Int8Cache(5, name) for name in (kernel, "torch")], torch.zeros(2, 2, 5, tokens, 2, dim).to(DEVICE)
    steps = [([0, 1], [(0, 2)]), ([2, 3], [(0, 2), (2, 4)]), ([4, 1], [(0, 1), (1, 2), (2, 4), (4, 5)])]
    shared = 30 * torch.randn(dim, device=DEVICE)
    for number, (slots, seen) in enumerate(steps):
        q, (k, v) = torch.randn(2, queries, 2, dim).to(DEVICE), torch.randn(2, 2, 2 * tokens, 2, dim).to(DEVICE)
        k, v = k + shared + torch.randn(dim, device=DEVICE), (v + number) * 3**number
        v[..., number] = 5
        q, k, v = (x.to(dtype) for x in (q, k, v))
        kept[:, :, slots] = torch.stack([k, v]).unflatten(2, (2, tokens)).float()
        rest = None, slots, [range(*run) for run in seen]
        out, simulated = caches[0].attend(q, k, v, *rest), caches[1].attend(q.float(), k.float(), v.float(), *rest)
        assert error(out[:, ::7], exact(q[:, ::7], *kept[:, :, : seen[-1][1]].flatten(2, 3))) < 0.02
        assert error(out, simulated) <= APART.get(kernel, 0)


@every_path
def test_zeros_and_huge_logits_stay_finite(kernel, dtype, dim):
    q, k, v = random_inputs(3, (1, 150, 1, dim), dtype)
    assert not dense_int8(0 * q, 0 * k, 0 * v, kernel=kernel).any()
    assert error(dense_int8(0 * q, k, v + 1, kernel=kernel), (v + 1).mean(1, keepdim=True).expand_as(v)) < 0.005
    q = torch.nn.functional.normalize(q, dim=-1) * 10
    assert error(dense_int8(100 * q, 100 * q, v, kernel=kernel), v) < 0.01


@pytest.mark.gpu
@every_kernel
@pytest.mark.parametrize(("grid", "tile"), [((21, 30, 52), (4, 4, 4)), ((18, 32, 40), (6, 8, 8))])
def test_more_jobs_than_the_card_runs_at_once(kernel, dtype, dim, grid, tile):
    tiling = tile_video(grid, tile, torch.device(DEVICE))
    q, k, v = random_inputs(3, (1, len(tiling.order), 4, dim), dtype)
    torch.manual_seed(0)
    mask, own = torch.rand(1, 4, tiling.tiles, tiling.tiles, device=DEVICE) < 0.2, tiling.tile_of_token
    inputs = quantised(q, k, v, tiling, kernel=kernel)
    out = inputs.attend(mask)
    assert torch.equal(out, inputs.attend(mask))
    assert error(out[:, ::61], exact(q[:, ::61], k, v, mask[:, :, own[::61]][..., own])) < 0.025


@pytest.mark.gpu
@every_kernel
def test_a_cuda_graph_can_meet_a_new_number_of_keys(kernel, dtype, dim):
    (q, k, v), graph = random_inputs(3, (1, 999, 2, dim), dtype), torch.cuda.CUDAGraph()
    dense_int8(q, k[:, :500], v[:, :500], kernel=kernel)
    with torch.cuda.graph(graph):
        out = dense_int8(q, k, v, kernel=kernel)
    for _ in range(2):
        v += 1
        graph.replay()
        assert torch.equal(out, dense_int8(q, k, v, kernel=kernel))


def test_gradients_are_refused():
    q = torch.ones(1, 4, 1, 8, requires_grad=True)
    with pytest.raises(VcoreError, match="no gradients"):
        dense_int8(q, q, q)
