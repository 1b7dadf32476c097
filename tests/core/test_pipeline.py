import numpy as np
import pytest
import torch

import vcore
from tests.helpers import SMALL, edit_json, picture
from vcore._engine import loading
from vcore.errors import CheckFailed, Problem
from vcore.stage import FRAMES, LATENTS, NOISE, Field, Stage, Wrapper, insert, replace
from vcore.validator import Validator


@pytest.fixture(scope="module")
def pipe(tiny):
    return vcore.load(tiny())


@pytest.fixture
def no_weights(monkeypatch):
    monkeypatch.setattr(loading, "load_parts", lambda *_: pytest.fail("weights were loaded"))


def test_a_seed_repeats_and_streaming_gives_the_same_frames(pipe):
    settings = {**SMALL, "num_frames": 9}
    video, chunks = pipe.generate("a ball", **settings), list(pipe.stream("a ball", **settings))
    assert [len(chunk) for chunk in chunks] == [1, 4, 4]
    assert np.array_equal(np.concatenate(chunks), video.frames)
    assert not np.array_equal(pipe.generate("a ball", **settings | {"seed": 1}).frames, video.frames)
    assert list(video.timings) == ["text", "noise", "denoise", "decode"]


def test_a_random_seed_is_recorded(pipe):
    video = pipe.generate("a ball", **SMALL | {"seed": None})
    assert np.array_equal(pipe.generate("a ball", **SMALL | {"seed": video.settings["seed"]}).frames, video.frames)


def test_interleaved_streams_do_not_disturb_each_other_or_autograd(pipe):
    streams = [pipe.stream(prompt, **SMALL) for prompt in ("a ball", "a cube")]
    chunks = []
    for pair in zip(*streams, strict=True):
        assert torch.is_grad_enabled()
        chunks.append(pair[1])
    assert np.array_equal(np.concatenate(chunks), pipe.generate("a cube", **SMALL).frames)


def test_the_callback_sees_progress_and_can_cancel(pipe):
    seen = []
    before = pipe.generate("a ball", **SMALL, callback=seen.append)
    assert [(p.stage, p.done, p.total) for p in seen] == [
        ("denoise", 1, 2), ("denoise", 2, 2), ("decode", 1, 5), ("decode", 5, 5),
    ]  # fmt: skip
    with pytest.raises(vcore.Cancelled, match="denoise, at step 1"):
        pipe.generate("a ball", **SMALL, callback=lambda progress: False)
    assert np.array_equal(pipe.generate("a ball", **SMALL).frames, before.frames)


@pytest.mark.parametrize(
    ("variant", "settings", "message"),
    [
        ("t2v", {"height": 100}, r"height: expected a multiple of 16 \(the nearest: 96 or 112\), found 100"),
        ("t2v", {"width": 3}, r"the nearest: 16\)"),
        ("t2v", {"num_frames": 80}, "77 or 81"),
        ("ti2v", {"height": 48}, "32 or 64"),
        ("t2v", {"height": 160000}, "at most 4096"),
        ("t2v", {"height": 4096, "width": 4096, "num_frames": 81}, "max_pixels"),
        ("t2v", {"height": 0}, "height: Input should be greater than 0"),
        ("t2v", {"guidance_scale": float("nan")}, "guidance_scale"),
        ("t2v", {"seed": -1}, "seed"),
        ("t2v", {"image": picture()}, "from text alone"),
        ("i2v", {}, "image-to-video"),
        ("t2v", {"guidance_scal": 2}, "Did you mean 'guidance_scale'"),
        ("t2v", {"steps": 2}, "Did you mean '(num_inference_|time)steps'"),
        ("t2v", {"guidance_scale_2": 2}, "one expert"),
        ("t2v", {"timesteps": [900, 100]}, "only few-step samplers"),
        ("t2v", {"negative_prompt": "\udcff"}, "not valid text"),
        ("t2v", {"latents": torch.zeros(1, 4, 2, 4, 4)}, r"the shape \[1, 4, 2, 4, 6\]"),
        ("t2v", {"latents": torch.full((1, 4, 2, 4, 6), torch.inf)}, "finite"),
    ],
)
def test_bad_requests_are_refused_before_weights_load(tiny, no_weights, variant, settings, message):
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.Pipeline(tiny(variant)).generate("a ball", **SMALL | settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"atention": "dense"}, "Did you mean 'attention'"),
        ({"attention": "dens"}, "Did you mean 'dense'"),
        ({"attention_options": {"sparsity": 0.5}}, "unknown option 'sparsity'"),
        ({"model_options": {"vae_type": "float32"}}, "Did you mean 'vae_dtype'"),
        ({"dtype": "int8"}, "unknown dtype"),
        ({"device": "cuda:99"}, "not available"),
        ({"device": "gpu"}, "unknown device"),
        ({"kernels": "tritn"}, "Did you mean 'triton'"),
        ({"preset": "wan2.1-i2v-14b-480p"}, "no preset named"),
        ({"validators": {"limit": False}}, "Did you mean 'limits'"),
    ],
)
def test_bad_options_are_refused(tiny, no_weights, options, message):
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.load(tiny(), **options)


def test_all_problems_are_reported_together(pipe):
    with pytest.raises(CheckFailed) as failure:
        pipe.request("a ball", height=33, width=8192, num_frames=2, image=picture())
    assert [problem.field for problem in failure.value.problems] == ["height", "num_frames", "image", "width"]


def test_limits_can_be_raised_or_switched_off(tiny):
    for validators in (False, {"limits": False}, {"limits": {"max_side": 8192}}):
        assert vcore.Pipeline(tiny(), validators=validators).request("", **SMALL | {"width": 8192}).width == 8192


@pytest.mark.parametrize(
    ("part", "where"),
    [("text_encoder", "text: text"), ("dit", "denoise, step 1 of 2: latents"), ("decoder", "decode, step 1 of 5")],
)
def test_nan_names_its_stage_and_leaves_no_file(tiny, tmp_path, part, where):
    pipe = vcore.load(tiny())
    list(pipe.part(part).parameters())[-1].fill_(torch.nan)
    with pytest.raises(CheckFailed, match=f"{where}.*NaN or infinity"):
        pipe.stream("a ball", **SMALL).save(tmp_path / "video.mp4")
    assert not list(tmp_path.iterdir())


def test_warnings_say_what_was_cut_or_has_no_effect(pipe, caplog):
    pipe.generate("z " * 400, **SMALL, negative_prompt="blurred", guidance_scale=1)
    assert "the prompt has 801 tokens and was cut to the encoder's 512" in caplog.text
    assert "negative prompt has no effect" in caplog.text


def test_defaults_come_from_the_request_then_vcore_json_then_a_named_preset_then_the_files(checkpoint):
    edit_json(checkpoint / "scheduler/scheduler_config.json", flow_shift=4.0)
    request = vcore.Pipeline(checkpoint).request("")
    assert (request.flow_shift, request.height, request.num_inference_steps) == (4, 480, 50)
    request = vcore.Pipeline(checkpoint, preset="wan2.1-t2v-14b").request("")
    assert (request.flow_shift, request.height, request.num_inference_steps) == (5, 720, 50)
    (checkpoint / "vcore.json").write_text('{"version": 1, "flow_shift": 6, "height": 64, "width": 64}', "utf-16")
    request = vcore.Pipeline(checkpoint).request("", width=96)
    assert (request.flow_shift, request.height, request.width, request.num_frames) == (6, 64, 96, 81)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"version": 2}', "newer vcore"),
        ("{}", '"version": 1'),
        ('{"version": 1, "hieght": 64}', "Did you mean 'height'"),
        ('{"version": 1, "height": "tall"}', r"vcore.json\): height"),
        ('{"version": 1, "attention": "absent"}', "no attention backend named 'absent'"),
        ('{"version": 1,', "line 1: not valid JSON"),
    ],
)
def test_a_bad_vcore_json_is_refused(checkpoint, text, message):
    (checkpoint / "vcore.json").write_text(text)
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.Pipeline(checkpoint)


def test_a_guessed_preset_is_mentioned_only_when_it_matters(tiny, caplog):
    vcore.Pipeline(tiny("i2v")).request("", image=picture(), height=32, width=48)
    assert not caplog.text
    request = vcore.Pipeline(tiny("i2v")).request("", image=picture(300, 200))
    assert "using the preset wan2.1-i2v-14b-480p; wan2.1-i2v-14b-720p would also fit" in caplog.text
    assert (request.height, request.width) == (768, 512)


class ZeroNoise(Stage):
    name, needs, provides = "zero", (NOISE,), (NOISE,)

    def place(self, stages):
        return insert(stages, self, after="noise")

    def run(self, state, run):
        state[NOISE] = state[NOISE] * 0


def test_a_stage_can_be_inserted(tiny, pipe):
    video = vcore.load(tiny(), stages=[ZeroNoise()]).generate("a ball", **SMALL)
    assert np.array_equal(video.frames, pipe.generate("a ball", **SMALL, latents=torch.zeros(1, 4, 2, 4, 6)).frames)


def test_decoding_consumes_latents_as_a_wrapped_sampler_yields_them(tiny, pipe):
    events = []

    class ByFrame(Wrapper):
        wraps = "denoise"

        def run(self, state, run):
            self.inner.run(state, run)
            state[LATENTS] = (events.append("latents") or frame for frame in next(state[LATENTS]).split(1, 2))

    chunked = vcore.load(tiny(), stages=[ByFrame()])
    for _ in chunked.stream("a ball", **SMALL):
        events.append("frames")
    assert events == ["latents", "frames"] * 2
    video, whole = chunked.generate("a ball", **SMALL), pipe.generate("a ball", **SMALL)
    assert torch.equal(video.latents, whole.latents)
    assert np.abs(video.frames.astype(int) - whole.frames).max() <= 1


def test_wiring_is_checked_before_weights_load(tiny, no_weights):
    class Orphan(ZeroNoise):
        needs, provides = (Field("depth"),), ()

        def place(self, stages):
            return replace(stages, "noise", self)

    with pytest.raises(CheckFailed, match=r"(?s)zero: depth: expected an earlier stage.*denoise: noise"):
        vcore.load(tiny(), stages=[Orphan()])


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda state, run: state[FRAMES], "reads 'frames'"),
        (lambda state, run: state.__setitem__(LATENTS, None), "writes 'latents'"),
        (lambda state, run: run.part("dit"), "not in its `uses`"),
    ],
)
def test_a_stage_touches_only_what_it_declares(tiny, action, message):
    stage = ZeroNoise()
    stage.run = action
    with pytest.raises(vcore.VcoreError, match=message):
        vcore.load(tiny(), stages=[stage]).generate("a ball", **SMALL)


def test_a_validator_sees_inputs_and_streamed_chunks(tiny):
    class NoLatents(Validator):
        def check_input(self, stage, field, value, request):
            return [Problem(field.name, "nothing", str(list(value.shape)))] if field == LATENTS else []

    pipe = vcore.load(tiny())
    pipe._engine.components.validators.append(NoLatents())
    with pytest.raises(CheckFailed, match=r"decode: latents: expected nothing, found \[1, 4, 2, 4, 6\]"):
        pipe.generate("a ball", **SMALL)


def test_running_out_of_memory_is_a_plain_error(tiny):
    stage = ZeroNoise()
    stage.run = lambda state, run: torch.empty(2**60, dtype=torch.uint8, device=run.runtime.device)
    with pytest.raises(vcore.VcoreError, match="out of memory in the stage zero"):
        vcore.load(tiny(), stages=[stage]).generate("a ball", **SMALL)
