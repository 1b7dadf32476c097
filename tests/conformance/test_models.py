"""`check_model` also checks each of a model's stages, and ours are all models' own."""

import av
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
    def toy(*edits, kind="model"):
        scaffold(kind, *edits)
        assert cli("sample-checkpoint", "toy")[0] == 0
        return "toy"

    return toy


VELOCITY = "ByStream({VIDEO: velocity})"
SIGNALS = "class Toy(Model):", 'class Toy(Model):\n    cache_signals = ("time",)'
BROKEN = {
    "preset base break `size_rule`.*height: expected a multiple of 8": ('"height": 64', '"height": 60'),
    "name map 'names' of the part 'dit'.*norm_k.weight.* did not come back": (
        'Rule("head", "proj_out"),',
        'Rule("blocks.{n}.norm_q", "blocks.{n}.norm"), Rule("blocks.{n}.norm_k", "blocks.{n}.norm"),',
    ),
    "fit their files.*missing tensors": ("part.names.to_stored(part.module", "(part.module"),
    "build 'dit' anew": ("ToyDiT(self.config)", 'vars(self).setdefault("dit", ToyDiT(self.config))'),
    "one seed gave two videos.*`run.generator`": (VELOCITY, f"{VELOCITY} + torch.rand(())"),
    "two seeds gave one video": ("Noise()", "Noise(draw=lambda shape, run: __import__('torch').ones(shape))"),
    "NaN": (VELOCITY, f"{VELOCITY} * torch.nan"),
    "Mend `size_rule`": ("scale_factor=STRIDE", "scale_factor=4"),
    "'denoise' never took 'decoder'": ("(ToyDenoiser)", '(ToyDenoiser, uses=("dit", "decoder"))'),
    "Number each SelfAttention": ("SelfAttention(layer,", "SelfAttention(0,"),
    "`geometry` promises .12, 1, 64.": ("self.config.layers, self.config.heads,", "self.config.layers, 1,"),
    "RoPE tables included": ("attention.enter(self.rope(", "(lambda x, dim: x)(self.rope("),
    "through `attention.leave`": ("attention.leave(self.head(x))", "self.head(x)"),
    "gave two videos.*keep nothing": (
        "self.text(branch.negative)",
        'vars(self.run.model).setdefault("text", self.text(branch.negative))',
    ),
    "in bfloat16.*dtype": (".mT.to(condition.dtype)", ".mT"),
    "must count time, height and width": (
        "Geometry(grid,",
        "Geometry((grid[0], grid[2], grid[1]),",
        "*self.geometry(request).grid",
        "request.num_frames, request.height // STRIDE, request.width // STRIDE",
    ),
    "`cache_signals` promises time": SIGNALS,
    "to `attention.through`": (*SIGNALS, "attention.through(blocks, x, {})", "blocks[1](blocks[0](x))"),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_model_is_told_what_to_mend(toy, message):
    with pytest.raises(AssertionError, match=f"(?s)the model of toy: .*{message}"):
        check_model(toy(*BROKEN[message]))


AUDIO = "state[SOUND] = Sound(samples"
BROKEN_SOUND = {
    "`flow_shifts` must name the streams": ("{**super().flow_shifts(request), AUDIO", '{VIDEO: 1, "sound"'),
    "`latent_shapes` says": (
        "class SoundDenoiser(Denoiser):",
        "class SoundDenoiser(Denoiser):\n    conditioned = lambda self, x: ByStream(x, audio=x[AUDIO][0])\n",
    ),
    "no stage decodes audio": (" DecodeSound(),", ""),
    "must lie in -1..1": (AUDIO, "state[SOUND] = Sound(32767 * samples"),
    "the sound lasts 0.12 s, and the frames 1.12 s": ("RATE * run.request.num_frames", "RATE"),
    "one seed gave two videos": (AUDIO, "state[SOUND] = Sound(torch.rand(1).item() * samples"),
    "depends on the backend's order": ("attention.enter(self.rope(grid, attention), 0)", "self.rope(grid, attention)"),
}


@pytest.mark.parametrize("message", BROKEN_SOUND)
def test_a_broken_model_with_sound_is_told_what_to_mend(toy, message):
    with pytest.raises(AssertionError, match=f"(?s)the model of toy: .*{message}"):
        check_model(toy(*BROKEN_SOUND[message], kind="sound-model"), settings={"num_frames": 9})


def test_a_model_with_sound_works_with_our_samplers_guidance_and_caches(toy, cli):
    flags = "--sampler", "unipc", "--guidance", "apg", "--cache", "first-block", "--audio-flow-shift", 2
    status, _, said = cli("run", "a red ball", "-m", f"./{toy(kind='sound-model')}", *flags, "-o", "video.mp4")
    assert status == 0, said
    with av.open("video.mp4") as video:
        assert [stream.type for stream in video.streams] == ["video", "audio"]


def test_a_model_may_use_what_the_cpu_lacks_in_bfloat16(toy):
    pooled = "self.head(x)", "self.head(nn.functional.avg_pool3d(x[None], 1)[0])"
    assert check_model(toy(*pooled), backends=[]) == ["dense"]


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
