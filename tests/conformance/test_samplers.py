import pytest

from tests.helpers import edit_json
from vcore.testing import check_sampler


@pytest.mark.parametrize("sampler", ["scheduler", "euler", "unipc", "dpm++", "lcm", "dmd"])
def test_our_samplers(tiny, sampler):
    check_sampler(sampler, checkpoint=tiny())


def test_the_causal_sampler(checkpoint):
    edit_json(checkpoint / "model_index.json", _class_name="WanCausalDMDPipeline")
    check_sampler("causal", shifts={"video": 5}, checkpoint=checkpoint, settings={"num_frames": 9})


STRIDE, START = "velocity(x, now, step), after - now", "        previous = None\n"
BROKEN = {
    "`schedule` must give 9 noise levels": (
        "    def steps(",
        "    def schedule(self, steps, shift):\n        return super().schedule(steps, shift)[:-1]\n\n    def steps(",
    ),
    "step 1 left noise of 1.0. in the video, not 0.97": (STRIDE, "velocity(x, now, step), now - after"),
    "in the audio": (STRIDE, 'velocity(x, now, step), (after - now)["video"]'),
    "number the steps from 0": ("velocity(x, now, step)", "velocity(x, now, step + 1)"),
    "yield after each of the 8 steps": ("itertools.pairwise(sigmas)", "itertools.pairwise(sigmas[:-1])"),
    "one seed gave two videos": ("yield x", "yield x + torch.rand(()).item() / 100"),
    "with other `sigmas` than its own": (START, f"{START}        sigmas = schedule(self, self.request, self.model)\n"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_sampler_is_told_what_to_mend(scaffold, tiny, message):
    scaffold(
        "sampler",
        "import itertools",
        "import itertools, torch\nfrom vcore.sampling.denoise import schedule",
        *BROKEN[message],
    )
    with pytest.raises(AssertionError, match=f"the sampler sample: .*{message}"):
        check_sampler("sample", checkpoint=tiny())
