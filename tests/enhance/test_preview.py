import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from tests.helpers import SMALL_FLAGS, picture
from vcore.cli import preview
from vcore.media.comment import read_settings
from vcore.media.read import read_frames
from vcore.video import Stream
from vcore_enhance.taehv.decoder import TinyDecoder


def frames(path):
    return np.stack(list(read_frames(Path(path))))


@pytest.fixture
def run(cli, tiny):
    return lambda *flags: cli("run", "a ball", "-m", tiny(), *SMALL_FLAGS, "--seed", 0, "--fps", 7, *flags)


def test_each_step_rewrites_it_and_the_video_is_untouched(run, tae, monkeypatch):
    seen, save, file = [], Stream.save, tae()
    monkeypatch.setattr(preview, "_PATIENCE", 0)
    flags = ["--sampler", "euler"]
    assert run(*flags, "-o", "plain.mp4")[0] == run(*flags, "-o", "tiny.mp4", "--decoder", file)[0] == 0
    monkeypatch.setattr(Stream, "save", lambda *given, **own: seen.append(frames(save(*given, **own))))
    assert run(*flags, "-o", "a.mp4", "--preview", "now.mp4", "--preview-decoder", file)[0] == 0
    first, last, _ = seen
    # Euler's last estimate is its result.
    assert np.abs(last.astype(int) - frames("tiny.mp4")).mean() < 1 and not np.array_equal(first, last)
    assert Path("a.mp4").read_bytes() == Path("plain.mp4").read_bytes()
    assert read_settings(Path("now.mp4"))["fps"] == 7
    assert {path.name for path in Path().iterdir()} == {"plain.mp4", "tiny.mp4", "a.mp4", "now.mp4"}


def test_a_picture_shows_the_first_middle_and_last_frames_through_the_models_decoder(run, monkeypatch):
    monkeypatch.setattr(preview, "_PATIENCE", 0)
    assert run("--sampler", "euler", "-o", "a", "--format", "png", "--preview", "now.png")[0] == 0
    shown = np.hstack([frames(f"a/0000{number}.png")[0] for number in (1, 3, 5)])
    assert np.abs(frames("now.png")[0].astype(int) - shown).max() <= 1


def test_a_causal_model_shows_its_current_block_through_the_runs_decoder(cli, tiny, tae):
    size = ["--height", 32, "--width", 32, "--num-frames", 21, "--set", "model.sampler=causal"]
    code, _, err = cli("run", "a", "-m", tiny(), *size, "--decoder", tae(), "--preview", "now.gif")
    assert code == 0 and "no preview" not in err and len(frames("now.gif")) == 9


def test_a_failed_preview_does_not_cost_the_video(run, tae, monkeypatch):
    def fails(*_, **__):
        raise preview.VcoreError("the disk is full")

    monkeypatch.setattr(preview.Pipeline, "decode", fails)
    code, _, err = run("-o", "a.mp4", "--preview", "now.mp4", "--decoder", tae())
    assert code == 0 and "no preview: the disk is full" in err and len(frames("a.mp4")) == 5


def test_mistakes_are_refused_before_any_work(run, tae):
    Path("mine.mp4").write_text("mine")
    decoder = ["--preview-decoder", tae()]
    for flags, message in (
        (decoder, "goes with --preview"),
        ([*decoder, "--preview", "mine.mp4"], "--overwrite"),
        ([*decoder, "--preview", "a.mp4"], "both the video and its preview"),
        ([*decoder, "--preview", "now.avi"], "must end in"),
        (["--preview-decoder", tae(channels=16), "--preview", "now.mp4"], "4 channels"),
    ):
        code, _, err = run("-o", "a.mp4", *flags)
        assert code == 1 and message in err
    assert "preview" not in json.loads(run(*decoder, "--preview", "now.mp4", "--dry-run")[1])
    assert [path.read_text() for path in Path().iterdir()] == ["mine"]


def test_it_needs_no_backend_that_the_run_does_without(cli, checkpoint, tae):
    (checkpoint / "vcore.json").write_text(json.dumps({"version": 1, "attention": "not-installed"}))
    flags = ["--attention", "dense", "--preview", "now.mp4", "--preview-decoder", tae()]
    code, _, err = cli("run", "a", "-m", checkpoint, *SMALL_FLAGS, *flags)
    assert code == 0 and "no preview" not in err and len(frames("now.mp4")) == 5


def test_a_preview_that_runs_out_of_memory_leaves_no_latents(run, tae, monkeypatch):
    def fails(*_):
        raise MemoryError

    monkeypatch.setattr(preview, "_PATIENCE", 0)
    monkeypatch.setattr(TinyDecoder, "decode", fails)
    code, _, err = run("-o", "a.mp4", "--preview", "now.mp4", "--preview-decoder", tae())
    assert code == 0 and err.count("no preview") == 1 and "saved" not in err
    assert [path.name for path in Path().iterdir()] == ["a.mp4"]


@pytest.mark.parametrize("name", ["now.png", "now.webm"])
def test_an_earlier_preview_is_replaced_unasked(run, name):
    assert run("-o", "a.mp4", "--preview", name)[0] == 0
    assert run("-o", "b.mp4", "--preview", name, "--dry-run")[0] == 0
    assert "--overwrite" in run("-o", "b.mp4", "--preview", "a.mp4")[2]


def test_it_replaces_no_input_and_lies_in_no_folder_of_frames(run):
    picture().save("a.png")
    assert "a.png is an input" in run("--video", "a.png", "--preview", "./a.png", "--overwrite")[2]
    assert "must lie outside" in run("-o", "a", "--format", "png", "--preview", "a/now.png")[2]


def test_it_decodes_with_the_runs_own_vae(run, tiny, monkeypatch):
    monkeypatch.setattr(preview, "_PATIENCE", 0)
    weights = {name: x for file in tiny().glob("vae/*.safetensors") for name, x in load_file(file).items()}
    save_file({name: -x if "decoder.conv_out" in name else x for name, x in weights.items()}, "negative.safetensors")
    assert run("--sampler", "euler", "--vae", "negative.safetensors", "-o", "a.mov", "--preview", "now.mov")[0] == 0
    assert np.abs(frames("now.mov").astype(int) - frames("a.mov")).mean() < 1
