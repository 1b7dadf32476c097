import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.block_sparse.oracle import KERNELS, assert_agrees, masked_attention, random_inputs, tolerance
from tests.helpers import DEVICE, error
from vcore import VcoreError, hopper
from vcore_block_sparse import block_sparse_attention, choose_kernel, hopper_attention, tile_video, top_tiles


def random_mask(batch, heads, tiling):
    mask = torch.rand(batch, heads, tiling.tiles, tiling.tiles, generator=torch.Generator().manual_seed(0)) < 0.5
    mask[:, :, 0], mask[:, :, 1] = True, False
    return mask.to(DEVICE)


def assert_obeys_mask(tiling, mask, inputs, kernel="auto"):
    tile_of = tiling.tile_of_token
    assert_agrees(
        lambda q, k, v: block_sparse_attention(q, k, v, tiling, mask, kernel=kernel),
        lambda q, k, v: masked_attention(q, k, v, mask[:, :, tile_of][..., tile_of]),
        inputs,
    )


@pytest.mark.parametrize(("kernel", "dtype"), KERNELS)
@pytest.mark.parametrize(
    ("grid", "tile", "dim", "shared"), [((5, 7, 7), (4, 4, 4), 128, (2, 2)), ((7, 7, 9), (6, 7, 7), 64, (1, 1))]
)
def test_any_mask_on_ragged_tiles(kernel, dtype, grid, tile, dim, shared, launches):
    tiling = tile_video(grid, tile, torch.empty(0, device=DEVICE).device, 3, 5)
    inputs = random_inputs(3, (2, len(tiling.order), 2, dim), dtype)
    assert_obeys_mask(tiling, random_mask(*shared, tiling), inputs, kernel)
    assert launches == (set() if kernel == "torch" else {kernel, f"{kernel} backward"})


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [(4, 4, 4), (6, 8, 8)])
@pytest.mark.parametrize("dim", [64, 128])
def test_long_lists_go_round_the_pipeline_many_times(tile, dim):
    tiling = tile_video((13, 18, 19), tile, torch.device("cuda:0"))
    inputs = random_inputs(3, (1, len(tiling.order), 3, dim), torch.bfloat16)
    assert_obeys_mask(tiling, random_mask(1, 3, tiling), inputs)


on_hopper = pytest.mark.skipif(not hopper.available(torch.device(DEVICE)), reason="needs a Hopper GPU")


@pytest.mark.gpu
@on_hopper
@pytest.mark.parametrize("dim", [64, 128])
def test_a_staggered_walk_visits_each_key_once(dim, monkeypatch):
    monkeypatch.setattr(hopper_attention, "_stagger", lambda *_: 7)
    tiling = tile_video((13, 18, 19), (4, 4, 4), torch.device("cuda:0"), 3, 5)
    inputs = random_inputs(3, (2, len(tiling.order), 2, dim), torch.bfloat16)
    assert_obeys_mask(tiling, random_mask(2, 2, tiling), inputs)


@pytest.mark.gpu
@on_hopper
def test_a_long_video_is_staggered_alike_in_every_head():
    tiling = tile_video((21, 45, 80), (4, 4, 4), torch.device("cuda:0"))
    inputs, mask = random_inputs(3, (1, tiling.video_tokens, 2, 128), torch.bfloat16), random_mask(1, 1, tiling)
    assert hopper_attention._stagger(mask.device, tiling.video_tokens, 64, 128) > 1
    both = block_sparse_attention(*inputs, tiling, mask)
    assert torch.equal(both[:, :, 1:], block_sparse_attention(*(x[:, :, 1:] for x in inputs), tiling, mask))
    assert error(both, block_sparse_attention(*inputs, tiling, mask, kernel="triton")) < tolerance(both.dtype)


@given(st.lists(st.sampled_from([-torch.inf, -2.0, -0.0, 0.0, 1e-40, 1.0]) | st.floats(-9, 9), min_size=1), st.data())
def test_exactly_the_top_tiles_are_kept_and_ties_go_to_the_earliest(values, data):
    scores, count = torch.tensor([values], device=DEVICE), data.draw(st.integers(1, len(values)))
    best = sorted(range(len(values)), key=lambda index: -scores[0, index].item())[:count]
    for kernel in ("torch", "triton"):
        assert top_tiles(scores, count, kernel)[0].nonzero().flatten().tolist() == sorted(best)


@given(st.tuples(*[st.integers(1, 9)] * 3), st.tuples(*[st.integers(1, 7)] * 3), st.integers(0, 200))
def test_a_tiling_is_a_permutation_whose_blocks_cover_each_token_once(grid, tile, slots):
    tiling = tile_video(grid, tile, torch.device("cpu"), slots // 2, slots)
    tokens = torch.arange(len(tiling.order))
    assert torch.equal(tiling.order[tiling.inverse], tokens)
    assert tiling.starts[tiling.visible_tiles] == tiling.video_tokens + slots // 2
    covered = [(start + i, tile) for tile, start, length in tiling.blocks.tolist() for i in range(length)]
    assert sorted(covered) == list(enumerate(tiling.tile_of_token.tolist()))


def test_the_torch_path_never_makes_a_tokens_by_tokens_tensor():
    from torch.utils._python_dispatch import TorchDispatchMode

    largest = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            largest.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    q = torch.randn(1, 8192, 1, 8, requires_grad=True)
    tiling = tile_video((8, 32, 32), (4, 4, 4), q.device)
    with Watch():
        block_sparse_attention(q, q, q, tiling, torch.eye(128, dtype=torch.bool)[None, None]).sum().backward()
    assert max(largest) <= 8192 * 64


def test_a_kernel_that_was_asked_for_is_never_swapped():
    device = torch.device(DEVICE)
    assert choose_kernel("auto", device, torch.float16, 48) == "torch"
    with pytest.raises(VcoreError, match="heads of 64 or 128, not 48"):
        choose_kernel("triton", device, torch.float16, 48)
    with pytest.raises(VcoreError, match="Hopper GPU and 16-bit"):
        choose_kernel("hopper", device, torch.float32, 64)
