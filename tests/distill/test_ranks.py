import pytest

from tests.distill.test_aware import AWARE
from tests.distill.test_experts import METHODS, ODE_INIT, write_trajectories
from tests.distill.test_sound import LTX2_DMD2, fasth3
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from tests.parallel.test_training import assert_states_match
from tests.train import runs

COMMON = {"steps": 2, "batch_size": 2, "optimizer": {"lr": 0.01, "eps": 1e-3}}


def test_two_ranks_equal_one(tiny, sounding, tmp_path):
    runs.random_set(tmp_path / "set")
    (h3, h3_data), (ltx2, ltx2_data) = sounding("h3"), sounding("ltx2")
    trajectories = write_trajectories(tiny("t2v-experts"), tmp_path / "trajectories")
    cases = {name: (tiny("t2v-experts"), COMMON | {"method": name} | own) for name, own in METHODS.items()}
    cases |= {
        "fasth3": (h3, COMMON | fasth3() | {"data": h3_data}),
        "fasth3, sharing tokens": (h3, COMMON | fasth3(rollout="simulate") | {"data": h3_data, "batch_size": 1}),
        "ltx2": (ltx2, COMMON | {"data": ltx2_data}),
        "ltx2's dmd2": (ltx2, COMMON | LTX2_DMD2 | {"data": ltx2_data, "steps": 1}),
        "ode-init": (tiny("t2v-experts"), COMMON | ODE_INIT | {"data": trajectories}),
        "aware": (tiny(), COMMON | AWARE | {"quantization_options": {"compute": "widened"}}),
    }
    cases = {name: (model, tmp_path, options) for name, (model, options) in cases.items()}
    expected = work.train(cases)
    for name, (figures, state, _) in on_ranks(2, work.train, cases)[-1].items():
        assert figures == [pytest.approx(step, rel=1e-3) for step in expected[name][0]], name
        assert_states_match(state, expected[name][1], 1e-3)
