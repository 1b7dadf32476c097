"""What every family shares of video with sound: a length in seconds, and the sound in Python and in files."""

import json

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vcore
from tests.core import extras
from tests.helpers import SMALL
from vcore.media.sound import Sound
from vcore.model import SizeRule
from vcore.video import Video


@pytest.fixture(scope="module")
def pipe():
    return vcore.Pipeline("demo", device="cpu")


@given(st.integers(1, 17), st.integers(1, 17), st.floats(0, 300))
def test_no_valid_length_is_nearer(step, first, count):
    found, valid = SizeRule(16, step, first).nearest_frames(count), range(first, 400, step)
    assert found in valid
    assert abs(found - count) == pytest.approx(min(abs(frames - count) for frames in valid))


def test_seconds_become_frames_at_the_requests_rate(pipe):
    assert [pipe.request("a ball", seconds=2, fps=fps).num_frames for fps in (16, 24)] == [33, 49]
    by_seconds, by_frames = (pipe.request("a ball", fps=16, seed=0, **x) for x in ({"seconds": 1}, {"num_frames": 17}))
    assert pipe.describe(by_seconds) == pipe.describe(by_frames)


def test_frames_outrank_a_checkpoints_seconds(checkpoint):
    (checkpoint / "vcore.json").write_text(json.dumps({"version": 1, "seconds": 1, "fps": 8}))
    pipe = vcore.Pipeline(checkpoint, device="cpu")
    assert (pipe.request("a ball").num_frames, pipe.request("a ball", num_frames=5).num_frames) == (9, 5)


@pytest.mark.parametrize("settings", [{"seconds": 0}, {"seconds": 1e308}, {"seconds": 1, "num_frames": 17}])
def test_wrong_seconds_are_refused(pipe, settings):
    with pytest.raises(vcore.VcoreError, match="seconds"):
        pipe.request("a ball", **settings)


def test_seconds_in_a_finished_request_are_not_ignored(pipe):
    with pytest.raises(vcore.VcoreError, match="seconds"):
        pipe.request(pipe.request("a ball").model_copy(update={"seconds": 1}))


def test_the_command_takes_seconds(cli):
    code, out, _ = cli("run", "a ball", "--seconds", 1.5, "--fps", 8, "--dry-run")
    assert (code, json.loads(out)["num_frames"]) == (0, 13)


def test_the_flag_takes_the_place_of_a_configs_frames(cli, tmp_path):
    (config := tmp_path / "run.json").write_text(json.dumps({"num_frames": 5, "fps": 8}))
    assert json.loads(cli("run", "a ball", "--config", config, "--seconds", 1, "--dry-run")[1])["num_frames"] == 9
    assert "not both" in cli("run", "a ball", "--num-frames", 5, "--seconds", 1, "--dry-run")[2]


def test_a_video_has_its_audio_or_none(pipe):
    silent = pipe.generate("a ball", **SMALL)
    assert silent.audio is None and silent.sample_rate is None
    video = vcore.Pipeline("demo", device="cpu", stages=[extras.Beep()]).generate("a ball", **SMALL)
    assert video.audio.dtype == np.float32 and video.audio.any()
    assert video.audio.shape[1] / video.sample_rate == pytest.approx(
        len(video.frames) / video.settings["fps"], abs=0.01
    )


def flash_and_click(rate, fps=24, at=37):
    frames, samples = np.zeros((2 * fps + 1, 16, 16, 3), np.uint8), np.zeros((2, 2 * rate), np.float32)
    frames[at], samples[:, at * rate // fps :][:, :8] = 255, 1
    return Video(frames, None, {"fps": fps}, {}, outputs={"sound": Sound(samples, rate)})


@pytest.mark.parametrize("rate", [24000, 32000, 48000])
def test_a_flash_and_a_click_stay_together_by_the_files_own_clock(tmp_path, rate):
    path = flash_and_click(rate).save(tmp_path / "a.mp4")
    with av.open(path) as file:
        flash = max(file.decode(video=0), key=lambda frame: frame.to_ndarray(format="rgb24").mean()).time
    with av.open(path) as file:
        loudest = max(file.decode(audio=0), key=lambda frame: frame.to_ndarray().max())
        click = loudest.time + loudest.to_ndarray()[0].argmax() / loudest.sample_rate
    assert flash == pytest.approx(37 / 24)
    assert abs(click - flash) < 0.1 / 24


def test_a_format_without_sound_says_so(tmp_path, caplog):
    video = flash_and_click(24000)
    video.save(tmp_path / "a.mp4")
    assert "no sound" not in caplog.text
    video.save(tmp_path / "b.gif")
    assert "a GIF holds no sound, so that goes to b.wav" in caplog.text
