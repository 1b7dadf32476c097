import json
import math
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from vcore.attention import Call, Case, Geometry
from vcore.dense import dense_attention
from vcore_attn_sta import sliding_tile_attention
from vcore_attn_sta.search import Losses, Search
from vcore_attn_sta.strategy import Strategy
from vcore_attn_sta.tuning import largest_windows, tune

LENGTH = ["--num-frames", 9, "--steps", 3, "--device", "cpu"]
SIZE = ["--height", 80, "--width", 112, *LENGTH]


@pytest.fixture
def calibrate(cli, tiny):
    return lambda *arguments: cli("sta", "calibrate", "-m", tiny("t2v-experts"), *SIZE, "--tile", "2,2,2", *arguments)


def test_wans_canvas_gets_upstreams_candidates():
    upstream = {(3, 1, 10), (1, 5, 7), (3, 3, 3), (1, 6, 5), (1, 3, 10), (3, 6, 1)}
    assert set(largest_windows((3, 6, 10), 0.8)) == upstream


@given(st.tuples(*[st.integers(1, 12)] * 3), st.floats(0.01, 0.99))
def test_candidates_are_sparse_enough_and_none_lies_inside_another(tile_grid, sparsity):
    windows = largest_windows(tile_grid, sparsity)
    assert all(math.prod(window) <= max((1 - sparsity) * math.prod(tile_grid), 1) + 1e-6 for window in windows)
    assert not any(a != b and all(np.less_equal(a, b)) for a in windows for b in windows)


def test_the_search_records_upstreams_loss_by_branch_and_passes_the_dense_result_on():
    search, grid, cpu = Search((2, 2, 2)), (3, 5, 6), torch.device("cpu")
    plan, inputs = search.plan(Case(Geometry(grid, 1, 2, 8), cpu, torch.float32)), torch.randn(3, 1, 90, 2, 8)
    search.begin([(1, 3, 1)], 1, 1, 2, cpu)
    out = search.attend(*inputs[:, :, plan.order], Call(plan, 0, 0, None, None, 0, {}, negative=True))
    dense, losses = dense_attention(*inputs), search.end().windows[1, 3, 1]
    torch.testing.assert_close(out, dense[:, plan.order])
    expected = (sliding_tile_attention(*inputs, grid, (1, 3, 1), (2, 2, 2)) - dense).square().mean((0, 1, 3))
    assert losses[1, 0, 0] == pytest.approx(expected.numpy(), rel=1e-4)
    assert np.isnan(losses[0]).all()


def test_tuning_takes_the_least_loss_or_the_sparsest_within_a_budget():
    small, large, whole = (1, 1, 1), (1, 3, 3), (3, 3, 3)

    def by_head(positive, negative):
        return np.array([[[positive]] * 2, [[negative]] * 2], np.float32)

    losses = {
        small: by_head([0.01, 0.5, 0.9, 0.0], [0.01, 0.5, 0.9, 0.6]),
        large: by_head([0.0, 0.02, 0.9, 0.1], [0.0, 0.02, 0.9, 0.1]),
    }
    searches = [Losses(by_head([1] * 4, [1] * 4), losses)]

    def chosen(budget, branches):
        windows, errors = tune(searches, [small, large], whole, 1, budget, branches)
        assert windows[0] == [(whole,) * 4] and errors.max() <= (budget or 1)
        return windows[1][0]

    assert chosen(None, 2) == (large, large, small, large)
    assert chosen(None, 1) == (large, large, small, small)
    assert chosen(0.2, 2) == (small, large, whole, whole)


def test_the_command_writes_a_strategy_that_runs_and_resumes_its_search(calibrate, cli, tiny, monkeypatch):
    Path("more.txt").write_text("a blue cube\n")
    code, out, err = calibrate("a red ball", "--prompts", "more.txt")
    assert code == 0, err
    strategy = Strategy.read(Path("strategy.json"))
    sparsity = strategy.sparsity((2, 3, 4))
    assert sparsity[0] == 0 and min(sparsity[1:]) >= 0.8 and f"Sparsity: {sum(sparsity) / 3:.3f}" in out
    assert len(ElementTree.parse("strategy.svg").findall(".//{*}polyline")) == 3
    first, second = sorted(Path("sta-search").iterdir())
    assert np.isfinite(Losses.read(first).dense).all()

    sta = ["--attention", "sta", "--set", "attention.strategy=strategy.json"]
    run = ["run", "a", "-m", tiny("t2v-experts"), *LENGTH, *sta]
    assert "sta attention on sparse PyTorch" in cli(*run, "--height", 80, "--width", 112)[1]
    assert "is for 3 x 5 x 7 tokens, not 3 x 7 x 5" in cli(*run, "--height", 112, "--width", 80)[2]
    assert "already exists" in calibrate("a red ball")[2]

    second.write_bytes(second.read_bytes()[:100])
    assert calibrate("a blue cube", "a red ball", "-o", "again.json")[2].count("searched already") == 1
    assert Strategy.read(Path("again.json")) == strategy

    assert calibrate("a red ball", "-o", "loose.json", "--error-budget", 100)[0] == 0
    monkeypatch.setattr(Search, "attend", None)
    assert calibrate("a red ball", "-o", "tight.json", "--error-budget", 1e-9, "--skip-time-steps", 0)[0] == 0
    assert Strategy.read(Path("loose.json")).distinct(slice(1, None)) <= {(1, 1, 1), (2, 1, 1)}
    assert set(map(tuple, json.loads(Path("tight.json").read_text())["windows"].values())) == {(2, 3, 4)}


def test_one_step_gives_a_strategy_for_training(cli, tiny):
    flags = ["--height", 80, "--width", 112, "--num-frames", 9, "--tile", "2,2,2", "--device", "cpu"]
    assert cli("sta", "calibrate", "a ball", "-m", tiny(), *flags, "--steps", 1, "--skip-time-steps", 0)[0] == 0
    [sparsity] = Strategy.read(Path("strategy.json")).sparsity((2, 3, 4))
    assert sparsity >= 0.8


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "one or more prompts"),
        (["a", "--window", "3,3,5"], "saves nothing"),
        (["a", "--window", "3,3"], "window"),
        (["a", "--skip-time-steps", 3], "none is left"),
        (["a", "--set", "attention=vsa"], "sets attention itself"),
        (["a", "--branches", "all"], "'both' or 'positive'"),
    ],
)
def test_a_mistake_is_refused_before_any_search(calibrate, arguments, message):
    code, _, err = calibrate(*arguments)
    assert code == 1 and message in err and not list(Path().iterdir())
