"""What a long video keeps when it fails, and requests that would lose work or do nothing."""

import gc
import logging
import weakref
from pathlib import Path

import numpy as np
import pytest

import vcore
from tests.helpers import levels_apart, picture
from tests.tasks.media import click, frames, saved, time_of_click
from tests.tasks.test_clips import QUICK, i2v, read  # noqa: F401
from vcore._engine.execute import Execution
from vcore.cli.progress import showing_progress
from vcore.media.comment import read_settings
from vcore.media.inputs import Clip
from vcore.media.sound import Sound, read_sound
from vcore.stage import SOUND, Progress, Stage

SHORT = {"height": 32, "width": 48, "num_frames": 5, **QUICK}


@pytest.fixture
def pipe(i2v):  # noqa: F811
    return i2v


def fail_at(monkeypatch, prompt, error):
    step = Execution.step

    def failing(run, *given):
        if run.request.prompt == prompt:
            raise error
        step(run, *given)

    monkeypatch.setattr(Execution, "step", failing)


def test_an_interrupted_command_keeps_its_shots_and_can_go_on(cli, tiny, pipe, monkeypatch):
    source = saved(Path("a.mp4"), frames(8), sound=click(0.5, at=0.2))
    fail_at(monkeypatch, "c", KeyboardInterrupt())
    flags = ["-m", tiny("i2v-experts"), "--num-frames", 5, "--steps", 1, "--guidance-scale", 1, "--device", "cpu"]
    code, _, err = cli("run", "a", "--extend", source, "--then", "b", "--then", "c", "--seed", 0, *flags, "-o", "b.mp4")
    kept = Path("b.unfinished.mov")
    assert code == 130 and f"shot 2 of 3 is kept in {kept.absolute()}" in err and "--seed 2" in err
    assert {*Path().iterdir()} == {source, kept}
    expected = pipe.generate(["a", "b"], extend=source, **SHORT)
    assert levels_apart(read(kept), read(expected.save("expected.mov"))) == 0
    assert time_of_click(read_sound(kept)) == pytest.approx(0.2, abs=2e-3)
    assert [read_settings(kept)[name] for name in ("then", "num_frames")] == [["b"], 16]
    assert pipe.request("c", extend=kept).extend.frames.shape == expected.frames.shape


def test_python_keeps_them_in_the_cache_and_over_no_file(pipe, monkeypatch, tmp_path, caplog):
    monkeypatch.setenv("VCORE_CACHE_DIR", str(tmp_path / "cache"))
    fail_at(monkeypatch, "b", vcore.VcoreError("broken"))
    (mine := tmp_path / "a.unfinished.mov").write_text("mine")
    for prompts, make in (
        (["b", "a"], lambda stream: stream.save(tmp_path / "first.mp4")),
        (["a", "b"], list),
        (["a", "b"], lambda stream: stream.save(tmp_path / "a.gif")),
    ):
        with pytest.raises(vcore.VcoreError, match="broken"):
            make(pipe.stream(prompts, image=picture(), **SHORT))
    [beside] = {*tmp_path.iterdir()} - {mine}
    assert mine.read_text() == "mine" and len(read(beside)) == 5
    with pytest.raises(vcore.VcoreError, match="broken"):
        pipe.generate(["a", "b"], image=picture(), bit_depth=10, **SHORT)
    [cached] = (tmp_path / "cache/shots").iterdir()
    assert caplog.record_tuples[-1][1] == logging.WARNING and str(cached) in caplog.messages[-1]
    assert read_settings(cached)["bit_depth"] == 10


def test_a_source_keeps_its_sound_if_the_model_makes_its_own_last(tiny, pipe, monkeypatch):
    class Hum(Stage):
        name, provides = "hum", (SOUND,)

        def run(self, state, run):
            state[SOUND] = Sound(np.full((1, 5000), 0.25, np.float32), 16000)

    stages = type(pipe.model).stages
    monkeypatch.setattr(type(pipe.model), "stages", lambda model: [*stages(model), Hum()])
    sound = click(0.5, at=0.2)
    video = vcore.Pipeline(tiny("i2v-experts"), device="cpu").generate("a", extend=Clip(frames(8), 16, sound), **SHORT)
    assert np.array_equal(video.audio[0], [*sound.samples[0], *[0.25] * 4000])


def test_skip_layer_needs_a_step_that_strength_leaves(pipe):
    settings = {"video": frames(), "num_inference_steps": 10, "guidance": "skip-layer"}
    with pytest.raises(vcore.VcoreError, match="among those that strength leaves"):
        pipe.request("a", **settings)
    assert pipe.request("a", **settings, guidance_options={"stop": 0.3}).first_step == 2


def test_a_described_clip_is_freed_at_once(pipe):
    gc.disable()
    try:
        pipe.describe(request := pipe.request("a", video=frames()))
        clip = weakref.ref(request.video)
        del request
        assert clip() is None
    finally:
        gc.enable()


def test_each_shot_has_its_own_time_left(monkeypatch, capsys):
    monkeypatch.setattr("vcore.cli.progress.SECONDS_BETWEEN_LINES", -1)
    with showing_progress("prompt") as callback:
        for done in (1, 2, 3, 1, 2):
            callback(Progress("denoise", done, 3))
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("denoise 2/3") and last.endswith("left")
