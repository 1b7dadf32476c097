import io
import json
from pathlib import Path

import av
import numpy as np
import pytest

import vcore
from tests.core import extras
from tests.helpers import SMALL, SMALL_FLAGS
from vcore.media.comment import read_settings
from vcore.media.read import read_frames, timed_frames
from vcore.media.sound import read_sound
from vcore.media.write import Encoding, write_video

COLOURS = np.array([[200, 30, 40], [20, 180, 60], [30, 50, 220], [128, 128, 128], [250, 250, 10], [5, 5, 5]], np.uint8)
CLIP = np.broadcast_to(COLOURS[:, None, None], (6, 32, 48, 3))
SETTINGS = {"fps": 12, "num_frames": 6, "prompt": "狐 <b>\n"}


@pytest.fixture
def run(cli, tiny):
    return lambda *flags: cli("run", "-m", tiny(), *SMALL_FLAGS, *flags)


@pytest.mark.parametrize("name", ["a.webm", "a.mov", "a.webp"])
def test_colours_times_and_settings_come_back_and_a_cut_file_is_noticed(tmp_path, name):
    path = write_video(tmp_path / name, np.split(CLIP, 2), SETTINGS)
    assert np.abs(np.stack(list(read_frames(path))).astype(int) - CLIP).max() <= 3
    assert [frame.time for frame in timed_frames(path)] == pytest.approx(np.arange(6) / 12, abs=1e-3)
    assert read_settings(path) == {"vcore": 2, **SETTINGS}
    path.write_bytes(path.read_bytes()[:-80])
    assert read_settings(path) is None


@pytest.mark.parametrize("name", ["a.webm", "a.mov"])
def test_sound_starts_on_time(tmp_path, name):
    path = write_video(tmp_path / name, [CLIP], SETTINGS, outputs={"sound": extras.beep(0.5, 0.25, 32000, 2)})
    sound = read_sound(path)
    assert np.argmax(np.abs(sound.samples[0]) > 0.2) / sound.rate == pytest.approx(0.25, abs=0.003)
    assert next(timed_frames(path)).time == 0 and list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "hevc"), ("a.mov", "prores")])
def test_ten_bits_keep_steps_that_eight_would_lose(tmp_path, name, codec):
    greys = (30000 + 100 * np.arange(6)).astype(np.uint16)
    clip, encoding = (
        np.broadcast_to(greys[:, None, None, None], (6, 64, 64, 3)),
        Encoding(crf=None if "mov" in name else 0),
    )
    with av.open(write_video(tmp_path / name, [clip], SETTINGS | {"bit_depth": 10}, encoding=encoding)) as file:
        assert file.streams.video[0].codec.name == codec
        luma = [np.frombuffer(frame.planes[0], "<u2")[0].item() for frame in file.decode(video=0)]
    assert luma == pytest.approx(list(64 + 876 * (greys / 65535)), abs=1.2) and len(set(luma)) >= 5


@pytest.mark.parametrize("name", ["a.mp4", "a.webm"])
def test_a_higher_crf_makes_a_smaller_file(tmp_path, name):
    noise = np.random.default_rng(0).integers(0, 255, CLIP.shape, np.uint8)
    fine, coarse = (write_video(tmp_path / f"{x}{name}", [noise], SETTINGS, encoding=Encoding(crf=x)) for x in (0, 50))
    assert fine.stat().st_size > 2 * coarse.stat().st_size


@pytest.mark.parametrize(
    ("name", "encoding", "settings", "message"),
    [
        ("a.mov", Encoding(crf=3), {}, "crf is for"),
        ("a.gif", Encoding(crf=3), {}, "crf is for"),
        ("a.mp4", Encoding(crf=52), {}, "from 0 to 51"),
        ("a.mp4", Encoding("webm"), {}, "disagrees"),
        ("a", Encoding("avi"), {}, "the format is one of"),
        ("a", Encoding(), {}, "must end in"),
        ("a.webm", Encoding(), {"bit_depth": 10}, "10 bits need"),
        ("a", Encoding("png"), {"bit_depth": 10}, "10 bits need"),
    ],
)
def test_what_a_format_cannot_do_is_refused(tmp_path, name, encoding, settings, message):
    with pytest.raises(vcore.VcoreError, match=message):
        write_video(tmp_path / name, [CLIP], SETTINGS | settings, encoding=encoding)
    assert not list(tmp_path.iterdir())


def test_a_folder_of_frames_is_exact_and_replaces_only_frames(tmp_path):
    def write(count, overwrite=False):
        return write_video(
            tmp_path / "v1.2", [CLIP[:count]], SETTINGS | {"num_frames": count}, overwrite, {}, Encoding("png")
        )

    folder = write(6)
    assert np.array_equal([next(read_frames(path)) for path in sorted(folder.iterdir())], CLIP)
    with pytest.raises(vcore.VcoreError, match="already exists"):
        write(2)
    assert len(list(write(2, True).iterdir())) == read_settings(folder)["num_frames"] == 2
    (folder / "cover.png").write_text("mine")
    with pytest.raises(vcore.VcoreError, match="holds other files"):
        write(2, True)
    (folder / "00002.png").unlink()
    assert read_settings(folder) is None


def test_an_open_file_gets_what_a_path_does(tiny, tmp_path):
    pipe = vcore.Pipeline(tiny(), device="cpu")
    video = pipe.generate("a ball", **SMALL)
    assert video.save(io.BytesIO()).getvalue() == video.save(tmp_path / "a.mp4").read_bytes()
    assert pipe.stream("a ball", **SMALL).save(io.BytesIO(), format="gif").getvalue().startswith(b"GIF8")
    with (tmp_path / "b.webm").open("wb") as file:
        video.save(file)
    assert read_settings(tmp_path / "b.webm")["prompt"] == "a ball"
    with pytest.raises(vcore.VcoreError, match="opened with 'wb'"):
        video.save(io.StringIO())
    video.outputs = {"sound": extras.beep(0.5, 0.25, 32000, 2)}
    with pytest.raises(vcore.VcoreError, match="cannot hold the sound"):
        video.save(io.BytesIO(), format="gif")


def test_rows_name_their_files_and_are_skipped_only_if_those_hold_them(run):
    Path("shots.csv").write_text("prompt,output\na ball,act 1\\ball.webm\na cube,cube v1.5\na cone,")
    command = "--prompts", "shots.csv", "--seed", 1, "--json"
    made = [json.loads(line) for line in run(*command)[1].splitlines()]
    assert [x["output"] for x in made[:2]] == ["outputs/act 1/ball.webm", "outputs/cube v1.5.mp4"]
    assert all(read_settings(Path(x["output"])) == {"vcore": 2, **x["settings"]} and x["timings"] for x in made)
    assert [json.loads(line)["skipped"] for line in run(*command)[1].splitlines()] == [True] * 3
    for change in (["--crf", 30], ["--guidance-scale", 2]):
        assert "ball.webm already exists" in run(*command, *change)[2]
    plans = json.loads(run(*command, "--seed", 2, "--dry-run")[1])
    assert [x["output"] for x in plans[2:4]] == ["outputs/cube v1.5-1.mp4", "outputs/cube v1.5-2.mp4"]
    assert json.loads(run("--config", made[0]["output"], "--dry-run")[1])["prompt"] == "a ball"


@pytest.mark.parametrize("names", [["../a"], ["/tmp/a.mp4"], ["C:\\a.mp4"], ["..\\a"], ["."], ["a.mp4", "A"]])
def test_a_row_cannot_write_elsewhere_or_over_another(run, names):
    Path("shots.json").write_text(json.dumps([{"prompt": "a", "output": name} for name in names]))
    code, _, err = run("--prompts", "shots.json")
    assert code == 1 and ("inside the folder" in err or "an earlier row" in err) and not Path("outputs").exists()


def test_folders_of_frames_are_named_and_skipped_like_files(run):
    Path("shots.txt").write_text("a ball")
    assert run("a ball", "--seed", 1, "--format", "png", "-o", "all/")[0] == 0
    assert len(list(Path("all/a-ball-1").iterdir())) == 5
    assert "skipping 1 of 1" in [run("--prompts", "shots.txt", "--format", "png") for _ in range(2)][1][2]


def test_ten_bits_come_from_the_decoder(run, tiny):
    pipe = vcore.Pipeline(tiny(), device="cpu")
    deep, usual = (pipe.generate("a ball", **SMALL, bit_depth=bits).frames for bits in (10, None))
    assert deep.dtype == np.uint16 and np.abs(deep / 257 - usual).max() <= 0.51 and (deep % 257).any()
    assert "needs 64 pixels a side" in run("a ball", "--bit-depth", 10, "-o", "a.mp4", "--dry-run")[2]
    assert run("a ball", "--bit-depth", 10, "-o", "a.mov")[0] == 0 and read_settings(Path("a.mov"))["bit_depth"] == 10
