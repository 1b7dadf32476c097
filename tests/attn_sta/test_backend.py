import gzip
import itertools
import json
import os
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vcore
from tests.helpers import error
from vcore import VcoreError
from vcore.attention import Call, Case, Geometry
from vcore_attn_sta import sliding_tile_attention
from vcore_attn_sta.backend import STA, STAOptions
from vcore_attn_sta.strategy import Strategy

CPU = torch.device("cpu")
REQUEST = {"height": 80, "width": 112, "num_frames": 9, "num_inference_steps": 3, "seed": 0}  # 3 x 5 x 7 tokens


def upstream_file(path, steps, layers, heads, window):
    places = itertools.product(range(steps), range(layers), range(heads))
    path.write_text(json.dumps({"_".join(map(str, place)): window(*place) for place in places}))
    return path


def latents(folder, **options):
    keywords = {"attention": "sta", "attention_options": options} if options else {}
    return vcore.load(folder, device="cpu", **keywords).denoise("a red ball", **REQUEST)


def test_windows_that_cover_the_canvas_are_exact_and_smaller_ones_are_not(tiny, caplog):
    exact = latents(tiny())
    assert error(latents(tiny(), tile="2,2,2", window="3,3,5", dense_steps=0), exact) < 1e-5
    assert "saves nothing" in caplog.text
    assert error(latents(tiny(), tile="2,2,2", window="1,1,1", dense_steps=0), exact) > 1e-3


def test_by_default_the_first_steps_are_dense():
    case = Case(Geometry((18, 48, 80), 2, 3, 16), CPU, torch.float32, 50)
    sparsity = STA().plan(case).strategy.sparsity((3, 6, 10))
    assert sparsity == pytest.approx([0] * 15 + [1 - 75 / 180] * 35)


def test_a_call_takes_its_windows_by_step_layer_and_global_head(tmp_path):
    def window(step, layer, head):
        return [1 + 2 * step, 1 + 2 * layer, 1 + 2 * (head % 2)]

    grid, tile = (6, 5, 7), (2, 2, 2)
    backend = STA(STAOptions(strategy=upstream_file(tmp_path / "s.json", 2, 2, 3, window), tile=tile))
    plan = backend.plan(Case(Geometry(grid, 2, 3, 8, text_length=4), CPU, torch.float32, 2))
    order = torch.cat([plan.order, torch.arange(210, 214)])
    inputs = torch.randn(3, 1, 214, 2, 8)
    for step, layer in itertools.product(range(2), range(2)):
        expected = sliding_tile_attention(*inputs, grid, [window(step, layer, head) for head in (1, 2)], tile, 4)
        out = backend.attend(*inputs[:, :, order], Call(plan, step, layer, None, None, 1, {}))
        assert error(out, expected[:, order]) < 1e-5


@pytest.mark.parametrize(
    ("shape", "dense", "message"),
    [
        ((3, 4, 3), [2, 3, 4], "for 4 layers of 3 heads"),
        ((50, 2, 3), [2, 3, 4], "for 50 steps, not 3"),
        ((3, 2, 3), [2, 4, 3], "canvas of 2 x 4 x 3 tiles, and this video has 2 x 3 x 4"),
    ],
)
def test_a_strategy_that_does_not_fit_is_refused_before_weights_load(tiny, tmp_path, shape, dense, message):
    file = upstream_file(tmp_path / "s.json", *shape, lambda step, *_: [1, 1, 1] if step else dense)
    pipe = vcore.Pipeline(tiny(), attention="sta", attention_options={"strategy": file, "tile": "2,2,2"})
    with pytest.raises(VcoreError, match=message):
        pipe.request("a", **REQUEST)


def test_rows_are_made_again_when_the_strategy_has_changed(cli, tiny):
    Path("p.txt").write_text("a ball")
    flags = [f"--{name}={value}" for name, value in REQUEST.items()]
    flags += ["-m", tiny(), "--attention=sta", "--set=attention.strategy=s.json", "--set=attention.tile=2,2,2"]
    said = []
    for window in ([1, 1, 1], [1, 1, 1], [1, 3, 1]):
        upstream_file(Path("s.json"), 3, 2, 3, lambda *_, window=window: window)
        said.append(cli("run", "--prompts", "p.txt", *flags)[2])
    assert ["skipping" in text for text in said] == [False, True, False] and "does not show its canvas" in said[0]


@pytest.mark.reference
def test_upstreams_hunyuan_strategy():
    strategy = Strategy.read(Path(os.environ["VCORE_REFERENCE_DIR"], "mask_strategy_hunyuan.json.gz"))
    assert sum(strategy.sparsity((5, 6, 10))) / 50 == pytest.approx(0.58375, abs=1e-5)
    fits = [
        strategy.misfit(Case(Geometry(grid, 60, 24, 128), CPU, torch.float32, 50), (6, 8, 8)) is None
        for grid in [(30, 48, 80), (30, 80, 48), (33, 45, 80)]
    ]
    assert fits == [True, False, False]


sizes = st.tuples(*[st.integers(1, 9)] * 3)


@given(st.tuples(*[st.integers(1, 3)] * 3), st.data(), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_a_strategy_reads_as_it_was_written_however_it_is_saved(tmp_path_factory, shape, data, encoding):
    steps, layers, heads = map(range, shape)
    windows = [[tuple(data.draw(sizes) for _ in heads) for _ in layers] for _ in steps]
    strategy, file = Strategy(windows, data.draw(sizes), data.draw(sizes)), tmp_path_factory.mktemp("s") / "s.json"
    strategy.write(file, False)
    file.write_bytes(gzip.compress(file.read_text().encode(encoding)))
    assert Strategy.read(file) == strategy


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "holds no windows"),
        ('{"0_0": [1, 1, 1]}', "not of the form"),
        ('{"0_0_0": [1, 1]}', "the window of 0_0_0 must be three"),
        ('{"0_0_0": [1, 1, 1], "999999_999999_999999": [1, 1, 1]}', "0_0_1 is missing"),
        ('{"version": 2}', "reads version 1"),
    ],
)
def test_a_damaged_strategy_is_refused(tmp_path, text, message):
    (tmp_path / "s.json").write_text(text)
    with pytest.raises(VcoreError, match=message):
        Strategy.read(tmp_path / "s.json")
