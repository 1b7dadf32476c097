from pathlib import Path

import pytest

from vcore.testing import check_method

BLOCKS = {"attention_options": {"frames_per_block": 1}}
# Each method's options, and further keywords of `check_method`.
OURS = {
    "finetune": ({}, {"steps": 2}),
    "dmd2": ({"student_interval": 2}, {"steps": 4}),
    "ode-init": ({}, {"steps": 2, "data": "trajectories", **BLOCKS}),
    "self-forcing": ({"student_interval": 1, "timesteps": [1000, 500]}, {"steps": 2, **BLOCKS}),
}


@pytest.mark.parametrize("method", OURS)
def test_our_methods_resume_exactly(tiny, cli, method):
    options, keywords = OURS[method]
    if "data" in keywords:
        Path("prompts.txt").write_text("a ball\na red cube\n")
        flags = "--trajectories", "--height", 32, "--width", 48, "--num-frames", 5, "--steps", 4, "--device", "cpu"
        assert cli("prepare", "prompts.txt", "-m", tiny(), "-o", keywords["data"], *flags)[0] == 0
    check_method(method, options, checkpoint=tiny(), **keywords)


LOSS = 'yield Loss("student", '
BROKEN = {
    "two runs from one seed differ. Draw only from `batch.noise`": (LOSS, f"{LOSS}velocity.new_empty(()).normal_() * "),
    "resumed after step 1 differs in the losses of step 2. Keep nothing": (
        LOSS,
        f'self.calls = getattr(self, "calls", 0) + 1\n        {LOSS}self.calls * ',
    ),
    "differs in the losses of step 2": (
        LOSS,
        f"HuberFlow.calls = 1 if batch.step == 1 else HuberFlow.calls + 1\n        {LOSS}self.calls * ",
    ),
    "the role 'student' got no gradient": (LOSS, f"{LOSS}0 * "),
    "the role 'critic' got no gradient": ("Role(exported=True)", 'Role(exported=True), "critic": Role()'),
    "with batch_size=2: RuntimeError": ("noise_level(timesteps))", "timesteps / 1000)"),
    "with batch_size=1: ": ("noise_level(timesteps))", "noise_level(timesteps.squeeze()))"),
    "calls `roles` before `prepare`": ("Role(exported=True)", "Role(exported=self._shift > 0)"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_method_is_told_what_to_mend(scaffold, tiny, message):
    scaffold("method", *BROKEN[message])
    with pytest.raises(AssertionError, match=f"the training method sample: .*{message}"):
        check_method("sample", checkpoint=tiny(), steps=2)
