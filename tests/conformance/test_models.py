"""`check_model` also checks each of a model's stages, and ours are all models' own."""

import pytest

from vcore.testing import check_model

ALL = {"dense", "causal", "sta", "vsa"}


@pytest.mark.parametrize(("variant", "sampler"), [("i2v", None), ("t2v-experts", None), ("ti2v", "dmd")])
def test_wan(tiny, variant, sampler):
    assert set(check_model(tiny(variant), {"sampler": sampler})) >= ALL


def test_causal_wan(tiny):
    assert check_model(tiny(), {"sampler": "causal"}, settings={"num_frames": 17}) == ["causal"]


def test_hunyuan(hunyuan):
    assert set(check_model(hunyuan)) >= ALL - {"causal"}


def test_stepvideo(stepvideo):
    assert set(check_model(stepvideo, settings={"num_frames": 17})) >= ALL


@pytest.fixture
def toy(scaffold, cli):
    def toy(*edits):
        scaffold("model", *edits)
        assert cli("sample-checkpoint", "toy")[0] == 0
        return "toy"

    return toy


BRANCHES = "[run.attention(geometry, negative) for negative in (False, True)]"
SIGNALS = "class Toy(Model):", 'class Toy(Model):\n    cache_signals = ("time",)'
BROKEN = {
    "preset base break `size_rule`.*height: expected a multiple of 8": ('"height": 64', '"height": 60'),
    "name map 'names' of the part 'dit'.*norm_k.weight.* did not come back": (
        'Rule("head", "proj_out"),',
        'Rule("blocks.{n}.norm_q", "blocks.{n}.norm"), Rule("blocks.{n}.norm_k", "blocks.{n}.norm"),',
    ),
    "fit the checkpoint's files.*missing tensors": ("part.names.to_stored(part.module", "(part.module"),
    "build 'dit' anew": ("def make_parts", "@__import__('functools').cache\ndef make_parts"),
    "one seed gave two videos.*`run.generator`": ("iter([latents])", "iter([latents + torch.rand(())])"),
    "two seeds gave one video": ('run.part("dit"), state[NOISE]', 'run.part("dit"), 0 * state[NOISE]'),
    "NaN": ("iter([latents])", "iter([latents * torch.nan])"),
    "`latent_shape` says": ("iter([latents])", "iter([latents[:, :, :1]])"),
    "Mend `size_rule`": ("scale_factor=STRIDE", "scale_factor=4"),
    "'denoise' never took 'decoder'": ('uses = ("dit",)', 'uses = ("dit", "decoder")'),
    "Number each SelfAttention": ("SelfAttention(layer,", "SelfAttention(0,"),
    "`geometry` promises .12, 1, 64.": ("self.config.layers, self.config.heads,", "self.config.layers, 1,"),
    "Set `attention.step`": ("branches[negative].step = step", "pass"),
    "RoPE tables included": ("attention.enter(rope, 0)", "rope"),
    "through `attention.leave`": ("attention.leave(self.head(x))", "self.head(x)"),
    "gave two videos.*keep nothing": (
        "encode(run.request.prompt)",
        'vars(self).setdefault("t", encode(run.request.prompt))',
    ),
    "in bfloat16.*dtype": (".mT.to(dtype)", ".mT"),
    "cannot tell the CFG branches apart": (BRANCHES, "[run.attention(geometry)] * 2"),
    "CFG branches apart": (
        BRANCHES,
        "[run.attention(geometry)] * 2",
        ".step = step",
        ".step, branches[0].negative = step, negative",
    ),
    "must count time, height and width": (
        "Geometry(grid,",
        "Geometry((grid[0], grid[2], grid[1]),",
        "*self.geometry(request).grid",
        "request.num_frames, request.height // STRIDE, request.width // STRIDE",
    ),
    "never called `run.step`": ('run.step(step + 1, steps, "latents", latents)', "pass"),
    "`cache_signals` promises time": SIGNALS,
    "to `attention.through`": (*SIGNALS, "attention.through(blocks, x, {})", "blocks(x)"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_model_is_told_what_to_mend(toy, message):
    with pytest.raises(AssertionError, match=f"(?s)the model of toy: .*{message}"):
        check_model(toy(*BROKEN[message]))


def test_a_model_may_embed_its_guidance_and_use_what_the_cpu_lacks_in_bfloat16(toy):
    embedded = "guided(run, predict, request.guidance_scale) if request.guided else ", ""
    pooled = "self.head(x)", "self.head(nn.functional.avg_pool3d(x[None], 1)[0])"
    assert check_model(toy(*embedded, *pooled), backends=[]) == ["dense"]


def test_a_backend_that_claims_a_model_must_run_it(toy, install):
    source = """
        from vcore.dense import Dense

        class Fragile(Dense):
            def unsupported(self, case):
                return "it takes odd widths" if case.geometry.grid[2] % 2 == 0 else None

            def attend(self, q, k, v, call):
                raise RuntimeError("no kernel")

        vcore_attention_backends = hookimpl(
            lambda: [Component("fragile", "fragile:Fragile"), Component("absent", "absent:Absent")]
        )
    """
    install("fragile", source)
    ran = set(check_model(folder := toy(), settings={"width": 16}))
    assert ran >= ALL and not ran & {"fragile", "absent"}
    with pytest.raises(AssertionError, match=r"under the attention backend fragile .`backends`.*: no kernel"):
        check_model(folder)
    assert check_model(folder, backends=["sta"]) == ["dense", "sta"]
    with pytest.raises(AssertionError, match="under the attention backend absent"):
        check_model(folder, backends=["absent"])
