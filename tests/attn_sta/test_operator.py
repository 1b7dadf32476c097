import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.block_sparse import oracle
from tests.helpers import DEVICE, error
from vcore import VcoreError
from vcore_attn_sta import sliding_tile_attention
from vcore_attn_sta.attention import window_mask

triples = lambda least, most: st.tuples(*[st.integers(least, most)] * 3)  # noqa: E731


@pytest.mark.reference
@pytest.mark.parametrize("kernel", ["torch", "triton"])
@pytest.mark.parametrize("case", oracle.golden_cases("sta"))
def test_golden_outputs(case, kernel, launches):
    golden, dim = oracle.golden_tensors("sta", case), case["head_dim"]
    # Six heads of 300 tiles would take the interpreter minutes, so it gets the first two.
    heads = slice(2 if kernel == "triton" and DEVICE == "cpu" and case["heads"] == 6 else None)
    q, k, v = (oracle.widened(golden[name][:, :, heads], kernel, torch.float32) for name in "qkv")
    settings = case["grid"], case["windows"][heads], case["tile"], case["text_length"]
    out = sliding_tile_attention(q, k, v, *settings, scale=dim**-0.5, kernel=kernel)
    real = math.prod(case["grid"]) + case["text_length"]
    assert error(out[:, :real, :, :dim], golden["out"][:, :real, heads]) < 1e-5
    assert launches == {kernel} - {"torch"}


@pytest.mark.gpu
@pytest.mark.reference
@pytest.mark.parametrize("case", oracle.golden_cases("sta"))
def test_golden_outputs_in_bfloat16(case):
    golden, dim = oracle.golden_tensors("sta", case), case["head_dim"]
    q, k, v = (oracle.widened(golden[name], "auto", torch.bfloat16) for name in "qkv")
    out = sliding_tile_attention(q, k, v, *map(case.get, ("grid", "windows", "tile", "text_length")), scale=dim**-0.5)
    real = math.prod(case["grid"]) + case["text_length"]
    assert error(out[:, :real, :, :dim], golden["out"][:, :real]) < 4e-3


@pytest.mark.reference
@pytest.mark.parametrize("case", oracle.golden_cases("sta", "tile_masks"))
def test_golden_masks_of_the_real_canvases(case):
    golden = oracle.golden_tensors("sta", case)["tile_mask"]
    tile_grid = tuple(side // size for side, size in zip(case["grid"], case["tile"], strict=True))
    for window, expected in zip(case["windows"], golden, strict=True):
        assert torch.equal(window_mask(tuple(window), tile_grid, len(expected), len(expected), golden.device), expected)


def visible(grid, tile, window):
    """The rule as upstream states it: the window's centre is held away from the borders."""
    position, radius = oracle.coordinates(grid, tile), torch.tensor(window) // 2
    centre = torch.minimum(torch.maximum(position, radius), position.amax(0) - radius)
    whole_axis = 2 * radius >= position.amax(0)
    return (((centre[:, None] - position[None]).abs() <= radius) | whole_axis).all(-1)


def assert_matches_dense(kernel, dtype, grid, tile, windows, slots):
    mask = oracle.with_text(torch.stack([visible(grid, tile, window) for window in windows]), slots // 2, slots)
    oracle.assert_agrees(
        lambda q, k, v: sliding_tile_attention(q, k, v, grid, windows, tile, slots // 2, kernel=kernel),
        lambda q, k, v: oracle.masked_attention(q, k, v, mask),
        oracle.random_inputs(3, (1, math.prod(grid) + slots, 2, 10 if kernel == "torch" else 64), dtype),
    )


@given(triples(1, 7), triples(1, 4), st.lists(triples(1, 6), min_size=1, max_size=2), st.integers(0, 9))
def test_any_grid_tile_and_windows_match_dense_masked_attention(grid, tile, windows, slots):
    assert_matches_dense("torch", torch.float32, grid, tile, windows, slots)


@pytest.mark.parametrize(("kernel", "dtype"), oracle.SEARCHED)
@settings(max_examples=oracle.EXAMPLES, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(triples(5, 8), triples(4, 7), st.lists(triples(1, 3), min_size=2, max_size=2), st.sampled_from([9, 0]))
def test_the_kernels_match_it_too(kernel, dtype, launches, grid, tile, windows, slots):
    assert_matches_dense(kernel, dtype, grid, tile, windows, slots)
    assert launches == {kernel, f"{kernel} backward"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"windows": [(1, 1, 1)] * 3}, "3 windows for 2 heads"),
        ({"windows": (0, 1, 1)}, "three positive"),
        ({"windows": 3}, "three positive"),
        ({"text_length": [1, 2]}, "one whole number"),
        ({"scale": math.nan}, "must be positive"),
        ({"tile": (2, 2)}, "tile must be three"),
        ({"text_length": 5}, "0 tokens follow"),
        ({"grid": (3, 3, 3)}, "27 tokens"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    q = torch.ones(1, 8, 2, 8)
    with pytest.raises(VcoreError, match=message):
        sliding_tile_attention(q, q, q, **{"grid": (2, 2, 2), "windows": (1, 1, 1)} | arguments)
