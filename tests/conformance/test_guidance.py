import pytest
from PIL import ImageOps

import vcore
from tests.helpers import SMALL, error, picture
from vcore.testing import check_guidance


@pytest.mark.parametrize(
    ("guidance", "options"),
    [
        ("cfg", None),
        ("cfg-zero-star", None),
        ("apg", {"momentum": -0.5, "norm_threshold": 5}),
        ("skip-layer", None),
        ("nag", None),
    ],
)
def test_our_guidance(tiny, guidance, options):
    check_guidance(guidance, options, checkpoint=tiny())


RESULT, CLASS = "guided.lerp(rescaled, self.options.strength)", "    options: RescaledOptions\n"
BROKEN = {
    "`branches` must give equal ones": (
        CLASS,
        f"{CLASS}    branches = lambda self, step: [Branch(mix=lambda a, b: a), Branch(negative=True)]\n",
    ),
    "must return the like of `x`": (RESULT, f"{RESULT}.half()"),
    "beside a stream of another shape.*Dimension out of range": ("guided.std()", "guided.std((2, 3, 4), keepdim=True)"),
    "keep any state by `step.stream`.: the video's velocity changed": (
        f"return {RESULT}",
        "self.mean = getattr(self, 'mean', 0) / 2 + guided.mean()\n        return guided - self.mean",
    ),
    "one seed gave two videos": (
        RESULT,
        "guided + next(COUNT) * (x.shape[-1] < 9)",
        "class Rescaled(",
        "COUNT = iter(range(999))\nclass Rescaled(",
    ),
    "must not wait for the device": ("positive.std()", "positive.std().item()"),
    "`reads_negative` must be true": (CLASS, f"{CLASS}    reads_negative = False\n"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_broken_guidance_is_told_what_to_mend(scaffold, tiny, message):
    scaffold("guidance", "import Guidance", "import Branch, Guidance", *BROKEN[message])
    with pytest.raises(AssertionError, match=f"the guidance sample: .*{message}"):
        check_guidance("sample", checkpoint=tiny())


def test_the_example_is_under_40_lines_with_its_registration(scaffold):
    sources = scaffold("guidance").glob("src/*/*.py")
    assert sum(bool(line) for source in sources for line in source.read_text().splitlines()) < 40


@pytest.mark.parametrize("family", ["t2v", "i2v", "ti2v", "t2v-experts", "i2v-experts", "hunyuan", "stepvideo"])
def test_the_example_runs_unchanged_on_every_family(scaffold, tiny, request, family):
    scaffold("guidance")
    folder = request.getfixturevalue(family) if family in ("hunyuan", "stepvideo") else tiny(family)
    pipe = vcore.Pipeline(folder, device="cpu")
    settings = {**SMALL, "num_frames": 17, "num_inference_steps": 4, pipe.request_type.cfg_setting: 4}
    settings |= {"height": 32, "width": 64, "image": picture(32, 64) if "i2v" in family else None}

    def latents(**changes):
        return pipe.denoise("a red ball", **{**settings, "guidance": "sample", **changes})

    plain, rescaled = latents(guidance="cfg"), latents()
    assert latents(guidance_options={"strength": 0}).equal(plain)
    assert error(rescaled, plain) > 1e-4
    if "i2v" in family:
        # The first frame may simply be the image, so the later ones show whether the DiT saw it.
        assert error(latents(image=ImageOps.invert(settings["image"]))[:, :, 1:], rescaled[:, :, 1:]) > 1e-4
    if "experts" in family:
        assert error(latents(switch_step=4), rescaled) > 1e-2
        assert error(latents(guidance_scale_2=8), rescaled) > 1e-4
