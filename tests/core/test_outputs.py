from pathlib import Path

import av
import numpy as np
import pytest

import vcore
from tests.core import extras
from tests.helpers import SMALL, SMALL_FLAGS
from vcore.media.comment import read_settings
from vcore.media.read import timed_frames
from vcore.media.sound import read_sound
from vcore.media.write import write_video
from vcore.stage import FRAMES, SOUND, Stage


@pytest.fixture(scope="module")
def pipe(tiny):
    return vcore.Pipeline(tiny(), device="cpu", stages=[extras.Beep()])


@pytest.fixture(scope="module")
def video(pipe):
    return pipe.generate("a ball", **SMALL)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.mark.parametrize(("rate", "channels", "fps"), [(16000, 1, 16), (44100, 2, 24), (25000, 2, 8)])
def test_a_beep_starts_with_its_flash(tmp_path, rate, channels, fps):
    frames = np.zeros((2 * fps, 16, 16, 3), np.uint8)
    frames[fps:] = 255
    outputs = {"sound": extras.beep(2, 1, rate, channels)}
    path = write_video(tmp_path / "a.mp4", np.split(frames, 4), {"fps": fps, "num_frames": 2 * fps}, outputs=outputs)
    flash = next(frame.time for frame in timed_frames(path) if np.mean(frame.image()) > 128)
    sound = read_sound(path)
    assert flash == pytest.approx(1) and len(sound.samples) == channels
    assert np.argmax(np.abs(sound.samples[0]) > 0.2) / sound.rate == pytest.approx(1, abs=0.003)
    with av.open(path) as container:
        assert [float(x.duration * x.time_base) for x in container.streams] == pytest.approx([2, 2], abs=0.01)
    assert read_settings(path)["fps"] == fps and names(tmp_path) == ["a.mp4"]


def test_what_a_file_cannot_hold_goes_beside_it(pipe, video, tmp_path):
    video.save(tmp_path / "a.mp4")
    pipe.stream("a ball", **SMALL).save(tmp_path / "b.v2.gif")
    assert names(tmp_path) == ["a.depth.npy", "a.mp4", "b.v2.depth.npy", "b.v2.gif", "b.v2.wav"]
    assert np.load(tmp_path / "a.depth.npy").tolist() == [2**40, 2**40 + 1, 2**40 + 2]
    np.testing.assert_allclose(read_sound(tmp_path / "b.v2.wav").samples, video.sound.samples, atol=1e-4)
    assert np.abs(read_sound(tmp_path / "a.mp4").samples).max() > 0.4


@pytest.mark.parametrize("taken", ["a.gif", "a.wav", "a.depth.npy"])
def test_no_file_is_replaced_unasked(video, tmp_path, taken):
    (tmp_path / taken).write_text("mine")
    with pytest.raises(vcore.VcoreError, match=f"{taken} already exists"):
        video.save(tmp_path / "a.gif")
    assert names(tmp_path) == [taken] and (tmp_path / taken).read_text() == "mine"
    video.save(tmp_path / "a.gif", overwrite=True)
    assert names(tmp_path) == ["a.depth.npy", "a.gif", "a.wav"] and (tmp_path / taken).read_bytes() != b"mine"


@pytest.mark.parametrize("name", ["a.mp4", "a.gif"])
def test_a_failure_after_the_first_frames_leaves_nothing(tiny, tmp_path, name):
    class Failing(Stage):
        name, needs, provides = "failing", (FRAMES,), (FRAMES,)

        def run(self, state, run):
            def chunks(frames):
                yield next(frames)
                raise vcore.VcoreError("it broke")

            state[FRAMES] = chunks(state[FRAMES])

    pipe = vcore.Pipeline(tiny(), device="cpu", stages=[extras.Beep(), Failing()])
    with pytest.raises(vcore.VcoreError, match="it broke"):
        pipe.stream("a ball", **SMALL).save(tmp_path / name)
    assert names(tmp_path) == []


def test_a_sound_of_another_type_is_refused(tiny):
    class Wrong(Stage):
        name, provides = "wrong", (SOUND,)

        def run(self, state, run):
            state[SOUND] = np.zeros(9)

    with pytest.raises(vcore.VcoreError, match="must be a Sound"):
        vcore.Pipeline(tiny(), device="cpu", stages=[Wrong()]).generate("a ball", **SMALL)


def test_the_command_saves_every_output_and_checks_their_names_first(cli, install, tiny):
    install("extras", extras.PLUGIN)
    command = ["run", "a ball", "-m", tiny(), *SMALL_FLAGS, "--stage", "beep", "-o"]
    assert cli(*command, "a.gif")[0] == 0 and names(Path()) == ["a.depth.npy", "a.gif", "a.wav"]
    status, _, err = cli(*command, "a.mp4", "--dry-run")
    assert status == 1 and "a.depth.npy already exists" in err
