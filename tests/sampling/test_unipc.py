import pytest
import torch
from diffusers import UniPCMultistepScheduler
from hypothesis import given, settings
from hypothesis import strategies as st

from vcore import VcoreError
from vcore.sampling._unipc import FlowUniPC, is_flow_unipc

FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
FILE = {**UniPCMultistepScheduler(**FLOW).config, "_class_name": "UniPCMultistepScheduler"}


@settings(max_examples=25)
@given(steps=st.integers(1, 50), shift=st.sampled_from([0.5, 1, 3, 5, 12.0, 17]))
def test_every_step_is_that_of_diffusers(steps, shift):
    ours, theirs = FlowUniPC(steps, shift), UniPCMultistepScheduler(**FLOW, flow_shift=shift)
    theirs.set_timesteps(steps)
    theirs.set_begin_index(0)
    assert torch.equal(ours.timesteps, theirs.timesteps) and torch.equal(ours.sigmas, theirs.sigmas)
    x = y = torch.linspace(-2, 2, 12).view(1, 3, 4)
    for timestep in ours.timesteps:
        x = ours.step((2 * x + timestep / 300).sin(), timestep, x, False)[0]
        y = theirs.step((2 * y + timestep / 300).sin(), timestep, y).prev_sample
        torch.testing.assert_close(x, y, atol=2e-5, rtol=0)


@pytest.mark.parametrize(("shift", "sigmas"), [(1e7, None), (1, [0.5, 0.5 - 1e-11, 0.2]), (1, [0.5, 0.2, 1e-50])])
def test_levels_that_round_alike_are_refused_at_the_first_step(shift, sigmas):
    solver, x = FlowUniPC(3, shift, sigmas), torch.zeros(1)
    with pytest.raises(VcoreError, match="too close"):
        solver.step(x, solver.timesteps[0], x, False)


@pytest.mark.parametrize(
    "change",
    [
        {"solver_order": 3},
        {"solver_type": "bh1"},
        {"disable_corrector": [0]},
        {"use_flow_sigmas": False},
        {"shift_terminal": 0.1},
        {"final_sigmas_type": "sigma_min"},
        {"_class_name": "DPMSolverMultistepScheduler"},
    ],
)
def test_a_file_that_asks_for_anything_else_is_left_to_diffusers(change):
    assert is_flow_unipc(FILE) and not is_flow_unipc(FILE | change)
