import json
from pathlib import Path

import pytest

import vcore
from tests.helpers import SMALL, SMALL_FLAGS
from vcore._engine.registry import registry
from vcore.media.comment import read_settings
from vcore_wan.causal.attention import Causal
from vcore_wan.model import Wan
from vcore_wan.spec import WanOptions

PLUGIN = """
    from vcore.dense import Dense, dense_attention
    from vcore.options import Options
    from vcore.transform import Transform

    class RoughOptions(Options):
        bits: int = 16
        most_heads: int = 100

    class Rough(Dense):
        options_type, replaces = RoughOptions, None

        @classmethod
        def fast(cls, runtime):
            return {"bits": 4}

        def unsupported(self, case):
            return "there are too many heads" if case.geometry.heads > self.options.most_heads else None

        def kernel(self, case):
            return "rounding"

        def attend(self, q, k, v, call):
            return dense_attention(q, k, (v * 2**self.options.bits).round() / 2**self.options.bits)

    class StandIn(Rough):
        replaces = "dense"

    class Slow(Transform):
        @classmethod
        def fast(cls, runtime):
            return None

    class Halve(Transform):
        options_type = RoughOptions

        @classmethod
        def fast(cls, runtime):
            return {"bits": 8}

        def apply(self, block, name):
            for parameter in block.parameters():
                parameter.copy_(parameter.bfloat16())

    @hookimpl
    def vcore_attention_backends():
        return [Component("rough", f"{__name__}:Rough"), Component("stand-in", f"{__name__}:StandIn")]

    @hookimpl
    def vcore_transforms():
        return [Component("slow", f"{__name__}:Slow"), Component("halve", f"{__name__}:Halve")]
"""
ATTENTION = {"attention": "stand-in", "attention.bits": 4}
QUANTISER = {"quantize": "halve", "quantize.bits": 8}


@pytest.fixture
def offers(install):
    install("offers", PLUGIN)


def test_it_makes_the_video_of_the_options_that_it_names(offers, tiny):
    fast, exact = (vcore.load(tiny(), device="cpu", fast=fast) for fast in (True, False))
    assert (fast.fast, exact.fast) == (ATTENTION | QUANTISER, {})
    spelt = {"attention_options": {"bits": 4}, "quantize_options": {"bits": 8}}
    spelt = vcore.load(tiny(), device="cpu", attention="stand-in", quantize="halve", **spelt)
    ours, theirs, other = (pipe.generate("a", **SMALL) for pipe in (fast, spelt, exact))
    assert ours.settings == theirs.settings and ours.latents.equal(theirs.latents)
    assert not ours.latents.equal(other.latents)
    assert fast.digests()(fast.request("a", **SMALL)) == spelt.digests()(spelt.request("a", **SMALL))


@pytest.mark.parametrize(
    ("given", "turned_on"),
    [
        ({"attention": "dense"}, QUANTISER),
        ({"attention_options": {"kernel": "torch"}}, QUANTISER),
        ({"attention": "rough"}, {"attention.bits": 4, **QUANTISER}),
        ({"attention": "rough", "attention_options": {"bits": 6}}, QUANTISER),
        ({"quantize": "slow"}, ATTENTION),
        ({"quantize": "none"}, ATTENTION),
        ({"transforms": ["slow"]}, ATTENTION),
        ({"quantize": "halve"}, {**ATTENTION, "quantize.bits": 8}),
        ({"quantize": "halve", "quantize_options": {"bits": 6}}, ATTENTION),
    ],
)
def test_what_the_user_gave_wins(offers, tiny, given, turned_on):
    pipe = vcore.Pipeline(tiny(), device="cpu", fast=True, **given)
    settings = pipe.describe(pipe.defaults())
    assert pipe.fast == turned_on
    for name in given.keys() & {"attention_options", "quantize_options"}:
        assert given[name].items() <= settings[name].items()
    assert settings.get("quantize") != "none"


def test_attention_that_is_held_to_pytorch_stays_exact(offers, tiny, monkeypatch):
    monkeypatch.setattr(Causal, "fast", classmethod(lambda cls, runtime: {"precision": "int8"}))
    options = {"device": "cpu", "fast": True, "attention": "causal"}
    assert vcore.Pipeline(tiny(), **options).fast["attention.precision"] == "int8"
    assert vcore.Pipeline(tiny(), **options, kernels="torch").fast == QUANTISER


def test_a_checkpoints_backend_stays_and_gets_its_fast_options(offers, checkpoint):
    stored = {"version": 1, "attention": "rough", "attention_options": {"bits": 16, "most_heads": 50}}
    (checkpoint / "vcore.json").write_text(json.dumps(stored))
    name, backend = vcore.Pipeline(checkpoint, device="cpu", fast=True).attention
    assert (name, backend.options.bits, backend.options.most_heads) == ("rough", 4, 50)


def test_a_stand_in_that_cannot_run_the_model_is_left_out(offers, tiny, monkeypatch, caplog):
    monkeypatch.setattr(registry().load("attention backend", "stand-in"), "unsupported", lambda *_: "heads are odd")
    assert vcore.Pipeline(tiny(), device="cpu", fast=True).attention[0] == "dense"
    assert "for stand-in, heads are odd" in caplog.text


def test_a_backend_that_refuses_the_default_size_is_still_fast_at_its_own(offers, tiny, monkeypatch):
    def unsupported(self, case):
        return None if case.geometry.grid == (2, 2, 3) else "its windows are for another canvas"

    monkeypatch.setattr(registry().load("attention backend", "rough"), "unsupported", unsupported)
    pipe = vcore.Pipeline(tiny(), device="cpu", fast=True, attention="rough")
    assert pipe.describe(pipe.request("a", **SMALL))["attention_options"]["bits"] == 4


def test_a_model_gets_its_fast_options_under_the_users(tiny, monkeypatch):
    class Options(WanOptions):
        decoder_bits: int = 16

    monkeypatch.setattr(Wan, "options_type", Options)
    monkeypatch.setattr(Wan, "fast", classmethod(lambda cls, runtime: {"decoder_bits": 8}))
    for given, bits, turned_on in (({}, 8, {"model.decoder_bits": 8}), ({"decoder_bits": 16}, 16, {})):
        pipe = vcore.Pipeline(tiny(), device="cpu", fast=True, model_options=given)
        assert (pipe.model.options.decoder_bits, pipe.fast) == (bits, turned_on)


def test_a_broken_offer_harms_no_other(offers, install, tiny, caplog):
    install("broken", "@hookimpl\ndef vcore_transforms(): return [Component('gone', 'nowhere:Gone')]")
    assert vcore.Pipeline(tiny(), device="cpu", fast=True).fast == ATTENTION | QUANTISER
    assert "fast leaves out the transform gone" in caplog.text


def test_the_command_says_what_it_turned_on_and_a_rerun_needs_no_switch(offers, cli, tiny):
    Path("run.yaml").write_text("fast: true")
    flags = ["a", "-m", tiny(), *SMALL_FLAGS, "--seed", 0]
    code, _, err = cli("run", *flags, "--fast", "-o", "a.mp4")
    assert code == 0 and "fast: attention=stand-in, attention.bits=4, quantize=halve, quantize.bits=8" in err
    assert cli("run", "--config", "a.mp4", "-m", tiny(), "--device", "cpu", "-o", "b.mp4")[0] == 0
    assert Path("a.mp4").read_bytes() == Path("b.mp4").read_bytes()
    plan, saved = json.loads(cli("run", *flags, "--config", "run.yaml", "--dry-run")[1]), read_settings(Path("a.mp4"))
    assert all(plan[name] == saved[name] for name in ("attention", "attention_options", "quantize", "quantize_options"))


def test_it_says_so_when_there_is_nothing_to_turn_on(cli, tiny):
    code, _, err = cli("run", "a", "-m", tiny(), *SMALL_FLAGS, "--fast", "--dry-run")
    assert code == 0 and err.count("warning: fast turns nothing on") == 1 and "for cpu in float32" in err
