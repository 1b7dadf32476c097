import pytest
import torch
from diffusers import FirstBlockCacheConfig, HunyuanVideoPipeline, WanPipeline

import vcore
from tests.helpers import error
from tests.sampling.cases import PROMPT, Tiny, case, latents_of
from vcore.attention import run_blocks
from vcore.sampling import StepCache

STEPS = {"num_inference_steps": 12}


class Plain(StepCache):
    """The rule, written out."""

    def __init__(self, threshold):
        super().__init__()
        self.threshold, self.skipped = threshold, []

    def start(self, steps, ranks):
        last = []

        def cached(blocks, x, signals, step):
            first = blocks[0](x)
            self.skipped.append(
                bool(last) and (first - x - last[0]).abs().mean() <= self.threshold * last[0].abs().mean()
            )
            if not self.skipped[-1]:
                last[:] = first - x, run_blocks(blocks[1:], first) - first
            return first + last[1]

        return cached


@pytest.fixture
def make(tiny, hunyuan, stepvideo):
    def make(kind, **own):
        options, settings = case(kind, tiny, hunyuan, stepvideo)
        return Tiny(kind, options | own, settings)

    return make


@pytest.mark.parametrize(
    ("kind", "oracle", "threshold"), [("t2v", WanPipeline, 0.5), ("hunyuan", HunyuanVideoPipeline, 0.5)]
)
def test_it_equals_diffusers_cache(make, kind, oracle, threshold):
    ours = make(kind, cache="first-block", cache_options={"threshold": threshold})
    theirs = oracle.from_pretrained(ours.options["model"], dtype=torch.float32)
    theirs.transformer.enable_cache(FirstBlockCacheConfig(threshold))
    settings = STEPS | {"guidance_scale": 3, "negative_prompt": "dark" if kind == "t2v" else None}
    cached = ours(**settings)
    assert (
        error(cached, latents_of(theirs, ours.settings, **settings)) < 1e-4 < error(cached, make(kind)(**settings)) / 10
    )


@pytest.mark.parametrize("kind", ["t2v-experts", "ti2v", "causal", "hunyuan", "stepvideo"])
def test_each_branch_and_expert_follows_the_rule(make, kind):
    plain, settings = Plain(0.8), {"scale": 3, "sampler": "euler", **STEPS}
    expected = make(kind, cache=plain)(**settings)
    assert error(make(kind, cache="first-block", cache_options={"threshold": 0.8})(**settings), expected) < 1e-5
    assert any(plain.skipped) and not any(plain.skipped[:2])


def test_a_threshold_of_0_changes_nothing(make):
    assert make("t2v", cache="first-block", cache_options={"threshold": 0})(3).equal(make("t2v")(3))


def test_teacache_is_short_for_the_cache_of_that_name():
    size, options = {"height": 32, "width": 48, "num_frames": 5, "seed": 0}, {"threshold": 0.3}
    short, named, without = (
        vcore.Pipeline(device="cpu", **own)
        for own in ({"teacache": options}, {"cache": "teacache", "cache_options": options}, {})
    )
    request = short.request(PROMPT, guidance_scale=1, **size)
    assert short.describe(request) == named.describe(request) and short.describe(request)["cache"] == "teacache"
    assert short.denoise(request).equal(named.denoise(request)) and not short.denoise(request).equal(
        without.denoise(request)
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"teacache": True, "cache": "first-block"}, "give only one"),
        ({"cache_options": {"threshold": 1}}, "names nothing to take them"),
        ({"cache": "first-block", "cache_options": {"treshold": 1}}, "Did you mean 'threshold'"),
        ({"cache": "firstblock"}, "Did you mean 'first-block'"),
    ],
)
def test_a_bad_choice_is_refused(options, message):
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.Pipeline(**options)
