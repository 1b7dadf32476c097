import json
from pathlib import Path

import pytest
import torch

import vcore
from tests.helpers import SMALL, error
from vcore import VcoreError
from vcore.parallel.groups import ALONE
from vcore_cache.teacache import Schedule, TeaCache, TeaCacheOptions
from vcore_wan import presets
from vcore_wan.dit import Block

STEPS = {**SMALL, "num_inference_steps": 8}


@pytest.fixture
def passes(monkeypatch):
    """The step and CFG branch of each pass through the blocks."""
    seen, forward = [], Block.forward

    def spy(self, *arguments):
        if self.attend.layer == 0:
            seen.append((arguments[-1].step, arguments[-1].negative))
        return forward(self, *arguments)

    monkeypatch.setattr(Block, "forward", spy)
    return seen


def test_estimates_add_up_to_the_threshold_and_forced_steps_reset_them():
    schedule = Schedule(TeaCacheOptions(signal="s", coefficients=(2, 0.1), threshold=1, first_steps=2), 9)
    changes = [None, 0.1, 0.1, 0.1, 0.1, 0.1, 0.5, 0.1, 0.1]
    assert [step for step, change in enumerate(changes) if schedule.must_run(step, change)] == [0, 1, 5, 6, 8]


def test_a_skipped_step_adds_the_last_residual():
    cache, signal = (
        TeaCache(TeaCacheOptions(signal="s", coefficients=(0,), threshold=1)).start(3, ALONE),
        {"s": torch.ones(2)},
    )
    outputs = [cache([lambda x: 3 * x], torch.tensor(x), signal, step) for step, x in enumerate([1.0, 5.0, 7.0])]
    assert outputs == [3, 7, 21]


def test_a_falling_polynomial_is_not_trusted_past_its_last_root():
    [preset] = [preset for preset in presets.fitting("t2v", 1, 1536, "scheduler") if not preset.only_by_name]
    options = TeaCache.configure({}, preset.cache_options["teacache"], ["time_projection", "time_embedding"]).options
    assert (options.signal, options.threshold, options.first_steps) == ("time_projection", 0.08, 5)
    assert [Schedule(options, 50).must_run(10, change) for change in (0.01, 0.5)] == [False, True]


def test_each_branch_and_expert_has_its_own_state(tiny, passes, caplog):
    def latents(**keywords):
        passes.clear()
        return vcore.load(tiny("t2v-experts"), device="cpu", **keywords).denoise("a red ball", **STEPS)

    exact = latents()
    assert torch.equal(latents(teacache={"coefficients": [1], "threshold": 0}), exact)
    vcore.load(tiny(), teacache={"coefficients": [1], "threshold": 0}).denoise("a", **SMALL)
    assert "skipped no step" in caplog.text
    assert error(latents(teacache={"coefficients": [0], "threshold": 1}), exact) > 1e-4
    first, handover, last = sorted({step for step, _ in passes})
    assert (first, last) == (0, 7)
    assert passes == [(step, negative) for step in (first, handover, last) for negative in (False, True)]


def test_a_checkpoint_without_coefficients_is_pointed_to_the_fit(tiny):
    with pytest.raises(VcoreError, match="vcore teacache fit"):
        vcore.Pipeline(tiny(), teacache=True)


def test_a_fit_gives_the_speed_up_that_it_reports(cli, tiny, passes):
    common = ["a red ball", "-m", tiny(), "--height", 32, "--width", 48, "--num-frames", 5, "--steps", 12]
    common += ["--device", "cpu"]
    assert "4 is the most" in cli("teacache", "fit", *common, "--speed-up", 5)[2]
    code, out, err = cli("teacache", "fit", *common, "--speed-up", 1.5)
    assert code == 0 and len(passes) == 24, err
    passes.clear()
    assert cli("run", *common, "--config", "teacache.json", "--teacache")[0] == 0
    assert len(passes) <= 16 and f"{24 / len(passes):.2f} times" in out
    assert json.loads(Path("teacache.json").read_text())["version"] == 1


def test_the_demo_has_its_own_fit(passes):
    vcore.load(teacache=True).denoise("a red ball", **SMALL | {"num_inference_steps": 20})
    assert 20 < len(passes) < 30
