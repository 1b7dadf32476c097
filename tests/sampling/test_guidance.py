import diffusers
import pytest
import torch
from diffusers import guiders

import vcore
from tests.helpers import error, picture
from tests.sampling.cases import KINDS, NEGATIVE, PROMPT, Only, diffusers_wan, latents_of
from vcore import sampling
from vcore.sampling import POSITIVE, Branch, Guidance

APG = {"eta": 0.3, "norm_threshold": 0.5, "momentum": -0.5}
SKIPPING = Branch(skipped_layers=frozenset([1]))
METHODS = {
    "cfg-zero-star": {"zero_init_steps": 1},
    "apg": APG,
    "skip-layer": {"layers": [1], "scale": 2, "start": 0.25, "stop": 0.75},
    "nag": {"scale": 5, "tau": 1.05, "alpha": 0.5},
}


class ByDiffusers(Guidance):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def branches(self, step):
        return [POSITIVE, sampling.NEGATIVE, SKIPPING][: 3 if self.name == "skip-layer" else 2]

    def combine(self, predictions, x, step):
        if self.name == "apg":
            if step.number == 0:
                self.momentum = guiders.adaptive_projected_guidance.MomentumBuffer(APG["momentum"])
            clean = guiders.adaptive_projected_guidance.normalized_guidance(
                *(x - step.sigma * velocity for velocity in predictions),
                *(step.scale - 1, self.momentum, APG["eta"], APG["norm_threshold"]),
                use_original_formulation=True,
            )
            return (x - clean) / step.sigma
        if self.name == "cfg-zero-star":
            guider = guiders.ClassifierFreeZeroStarGuidance(step.scale, zero_init_steps=1)
        else:  # diffusers leaves out the step at the start of its range.
            start = 0.25 - 1 / step.total
            guider = guiders.SkipLayerGuidance(step.scale, 2, start, 0.75, skip_layer_guidance_layers=[1])
        guider.set_state(step.number, step.total, None)
        return guider.forward(*predictions).pred


def plain_nag(positive, negative):
    """Equations 7 to 10 of the paper, whose phi is one less than the scale in its authors' code."""
    phi, tau, alpha = 5 - 1, 1.05, 0.5
    extrapolated = positive + phi * (positive - negative)
    ratio = extrapolated.norm(p=1, dim=-1, keepdim=True) / positive.norm(p=1, dim=-1, keepdim=True)
    return alpha * ratio.clamp(max=tau) / ratio * extrapolated + (1 - alpha) * positive


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["cfg-zero-star", "apg", "skip-layer"])
def test_a_method_equals_diffusers_guider(model, kind, name):
    ours, theirs, usual = (
        model(kind)(8, negative_prompt=NEGATIVE, **own)
        for own in ({"guidance": name, "guidance_options": METHODS[name]}, {"guidance": ByDiffusers(name)}, {})
    )
    assert error(ours, theirs) < min(1e-4, error(ours, usual) / 20)


def test_the_first_step_stands_still_even_where_its_scale_is_1(model):
    scales = [1, 3, 3, 3]
    assert (
        error(model()(scales, guidance="cfg-zero-star"), model()(scales, guidance=ByDiffusers("cfg-zero-star"))) < 1e-5
    )


def test_a_skipped_layer_is_as_diffusers_network_without_it(model, monkeypatch):
    ours = model()
    theirs = diffusers_wan(ours.options["model"], False)
    monkeypatch.setitem(theirs.transformer._modules, "blocks", theirs.transformer.blocks[:1])
    assert error(ours(guidance=Only(SKIPPING)), latents_of(theirs, ours.settings, guidance_scale=1)) < 1e-4


def test_hunyuan_counts_its_double_blocks_and_then_its_single_ones(model, hunyuan):
    ours, theirs = model("hunyuan"), diffusers.HunyuanVideoPipeline.from_pretrained(hunyuan, dtype=torch.float32)
    dit = theirs.transformer
    skipped = Branch(skipped_layers=frozenset([0, len(dit.transformer_blocks)]))
    del dit.transformer_blocks[0], dit.single_transformer_blocks[0]
    assert error(ours(guidance=Only(skipped)), latents_of(theirs, ours.settings)) < 1e-4


def test_skip_layer_works_without_cfg_and_only_in_its_steps(model, monkeypatch):
    options = {"layers": 1, "start": 0.28, "stop": 0.4}
    calls = model().calls(monkeypatch, guidance="skip-layer", guidance_options=options, num_inference_steps=25)
    steps = [call.step for call in calls]
    assert [step for step in range(25) if steps.count(step) == 2] == [7, 8, 9]
    assert error(model()(guidance="skip-layer"), model()()) > 1e-3


@pytest.mark.parametrize("kind", ["i2v", "t2v-experts", "ti2v", "causal", "stepvideo"])
def test_nag_follows_the_paper(model, kind):
    ours, negative = model(kind), {"negative_prompt": NEGATIVE}
    nag = ours(guidance="nag", guidance_options=METHODS["nag"], **negative)
    assert error(nag, ours(guidance=Only(Branch(mix=plain_nag)), **negative)) < 1e-5 < error(nag, ours())
    # The two results that it mixes are each prompt's own.
    assert error(ours(guidance=Only(Branch(mix=lambda own, other: own)), **negative), ours()) < 1e-5
    theirs = ours(guidance=Only(Branch(mix=lambda own, other: other)), **negative)
    assert error(theirs, ours(guidance=Only(sampling.NEGATIVE), **negative)) < 1e-5


def test_nag_equals_diffusers_network_with_the_formula_in_its_cross_attention(model):
    ours = model()
    theirs = diffusers.WanPipeline.from_pretrained(ours.options["model"])
    dit = theirs.transformer
    unwanted = dit.condition_embedder.text_embedder(theirs._get_t5_prompt_embeds(NEGATIVE, max_sequence_length=512))
    for block in dit.blocks:
        read, out = block.attn2.forward, block.attn2.to_out[0]
        block.attn2.to_out[0] = torch.nn.Identity()
        block.attn2.forward = lambda x, text, *_, read=read, out=out: out(plain_nag(read(x, text), read(x, unwanted)))
    expected = latents_of(theirs, ours.settings, guidance_scale=1)
    nag = ours(guidance="nag", guidance_options=METHODS["nag"], negative_prompt=NEGATIVE)
    assert error(nag, expected) < error(nag, ours()) / 20


@pytest.mark.parametrize("name", METHODS)
def test_the_image_and_the_second_expert_still_count(model, name):
    settings = {"guidance": name, "negative_prompt": NEGATIVE}
    for kind in ("i2v-experts", "ti2v", "causal-experts"):
        usual, other = (model(kind)(3, image=x, **settings) for x in (picture(32, 32), picture(32, 32).rotate(90)))
        assert error(usual[:, :, 1:], other[:, :, 1:]) > 1e-4, kind
    assert model("ti2v")(3, **settings)[:, :, 0].equal(model("ti2v")()[:, :, 0])
    assert error(model("t2v-experts")(3, **settings), model("t2v-experts")(3, switch_step=4, **settings)) > 1e-2


def test_an_object_keeps_no_state_between_videos_or_blocks(model):
    firsts = []

    class Counting(Guidance):
        count = 0

        def combine(self, predictions, x, step):
            firsts.extend([self.count] if step.number == 0 else [])
            self.count += 1
            return predictions[0]

    guidance = Counting()
    for _ in range(2):
        model("causal")(2, guidance=guidance)
    assert firsts == [0, 0, 0, 0] and guidance.count == 0


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("t2v", {"guidance": "apg"}, "guidance_scale: expected more than 1"),
        ("hunyuan", {"guidance": "cfg-zero-star"}, "true_cfg_scale: expected more than 1"),
        ("hunyuan", {"guidance": "nag", "negative_prompt": NEGATIVE}, "no cross-attention"),
        ("causal", {"guidance": "nag"}, "something for NAG to steer away from"),
        ("t2v", {"guidance": "5"}, "use guidance_scale"),
        ("t2v", {"guidance_options": {"eta": 1}}, "unknown option 'eta'"),
        ("t2v", {"guidance": Guidance(), "guidance_options": {"eta": 1}}, "an object that is passed has its own"),
        ("t2v", {"guidance": "skip-layer", "guidance_options": {"layers": "1,2"}}, "numbers below 2"),
        ("t2v", {"guidance": "skip-layer", "guidance_options": {"start": 0.3, "stop": 0.4}}, "a step between"),
        ("t2v", {"scale": 2, "guidance": "cfg-zero-star", "guidance_options": {"zero_init_steps": 4}}, "fewer than"),
    ],
)
def test_guidance_that_would_do_nothing_is_refused(model, kind, settings, message):
    with pytest.raises(vcore.VcoreError, match=message):
        model(kind)(**settings)


def test_the_method_and_its_options_are_recorded(model):
    pipe = model().pipe
    options = ({}, {"guidance": "apg"}, {"guidance": "apg", "guidance_options": {"eta": 0.5}}, {"sampler": "euler"})
    requests = [pipe.request(PROMPT, **model().settings, **own) for own in options]
    assert len(set(map(pipe.digests(), requests))) == 4
    assert pipe.describe(requests[2])["guidance_options"] == {"eta": 0.5, "momentum": 0}


def test_a_causal_models_estimate_counts_each_branchs_cache(model):
    pipe = model("causal").pipe
    requests = (
        pipe.request(PROMPT, **x) for x in ({}, {"guidance_scale": 2}, {"guidance_scale": 2, "guidance": "skip-layer"})
    )
    one, two, three = (pipe.model.working_memory(request, pipe.runtime)["dit"] for request in requests)
    assert three - two == two - one > 0
