"""What holds for both public operators."""

import gc

import numpy as np
import pytest
import torch

from tests.block_sparse.oracle import random_inputs
from tests.helpers import DEVICE, error
from vcore_attn_sta import sliding_tile_attention
from vcore_attn_vsa import video_sparse_attention
from vcore_block_sparse import tile_video

FAST = "auto" if DEVICE == "cuda" else "triton"


def sta(q, k, v, grid, text, kernel=FAST):
    return sliding_tile_attention(q, k, v, grid, [(1, 1, 1), (1, 3, 1)], (4, 4, 4), text, kernel=kernel)


def vsa(q, k, v, grid, text, kernel=FAST):
    return video_sparse_attention(q, k, v, grid, 0.5, v, text_length=text, kernel=kernel)


both = pytest.mark.parametrize("operator", [sta, vsa])


@both
@pytest.mark.parametrize("kernel", [FAST, "torch"])
def test_it_compiles_with_its_gradients_at_one_size_after_another(operator, kernel):
    torch.compiler.reset()
    on_gpu = DEVICE == "cuda" and kernel != "torch"
    compiled = torch.compile(operator, fullgraph=kernel != "torch", backend="inductor" if on_gpu else "aot_eager")
    for grid, text in [((1, 5, 3), 2), ((2, 6, 2), 3)]:
        q, k, v = random_inputs(3, (1, grid[0] * grid[1] * grid[2] + 3, 2, 64), torch.float16)
        results = []
        for function in (operator, compiled):
            out = function(leaf := q.clone().requires_grad_(), k, v, grid, text, kernel)
            results.append(torch.cat([out, *torch.autograd.grad(out.square().sum(), leaf)]))
        assert error(*results) < 2e-3


@both
@pytest.mark.gpu
def test_it_replays_from_a_cuda_graph_after_its_tiling_has_left_the_cache(operator):
    arguments = *random_inputs(3, (1, 5 * 9 * 10 + 7, 2, 128), torch.bfloat16), (5, 9, 10), 4
    operator(*arguments)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = operator(*arguments)
    arguments[0].normal_()
    expected = operator(*arguments)
    for text in range(40):
        tile_video((9, 10, 5), (4, 4, 4), out.device, text)
    gc.collect()
    graph.replay()
    assert torch.equal(out, expected)


@both
@pytest.mark.parametrize("kernel", [FAST, "torch"])
def test_what_padding_holds_reaches_no_real_token(operator, kernel):
    inputs = random_inputs(3, (1, 30 + 5, 2, 64), torch.float16)
    expected = operator(*inputs, (2, 5, 3), 2, kernel)[:, :32]
    for x in inputs:
        x[:, 32:] = torch.nan
    assert error(operator(*inputs, (2, 5, 3), 2, kernel)[:, :32], expected) < 1e-3


def test_sizes_may_be_arrays_or_tensors():
    inputs, windows = torch.randn(3, 1, 105, 2, 8), [(1, 1, 1), (1, 3, 3)]
    expected = sliding_tile_attention(*inputs, (3, 5, 7), windows, (2, 2, 2))
    for kind in (np.array, torch.tensor, lambda sizes: tuple(np.array(sizes))):
        assert torch.equal(sliding_tile_attention(*inputs, *map(kind, ((3, 5, 7), windows, (2, 2, 2)))), expected)
