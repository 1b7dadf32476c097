"""A video, saved latents and an STA strategy that the released commit wrote with the demo model."""

import json
from pathlib import Path

import av
import numpy as np

from tests.helpers import levels_apart
from vcore.media.read import read_frames

FILES = Path(__file__).with_name("video")
PROMPT = "a red ball bouncing in the snow"
FLAGS = ["--height", 64, "--width", 96, "--num-frames", 5, "--steps", 4, "--seed", 3, "--device", "cpu"]


def frames(path):
    return np.stack(list(read_frames(Path(path))))


def assert_is_the_released_video(path):
    """H.264 turns a difference of one level into a few."""
    assert np.abs(frames(path).astype(int) - frames(FILES / "video.mp4")).mean() < 1.5


def test_the_same_command_makes_the_same_video(cli):
    assert cli("run", PROMPT, *FLAGS, "-o", "new.mp4")[0] == 0
    assert_is_the_released_video("new.mp4")


def test_latents_decode_and_their_paths_stay_out_of_the_video(cli):
    status, _, err = cli("decode", FILES / "video.latents.safetensors", "--device", "cpu", "-o", "new.mp4")
    assert status == 0, err
    assert_is_the_released_video("new.mp4")
    with av.open("new.mp4") as video:
        settings = json.loads(video.metadata["comment"])
    assert (settings["prompt"], settings["seed"]) == (PROMPT, 3)
    assert "style.safetensors" in json.dumps(settings) and "someone" not in json.dumps(settings)


def test_a_strategy_runs(cli):
    strategy = ["--attention", "sta", "--set", f"attention.strategy={FILES / 'strategy.json'}"]
    status, _, err = cli("run", PROMPT, *FLAGS, *strategy, "-o", "new.mp4")
    assert status == 0, err
    assert levels_apart(frames("new.mp4"), frames(FILES / "video.mp4")) > 0
    assert str(FILES).encode() not in Path("new.mp4").read_bytes()


def test_a_search_gives_its_strategy_again(cli):
    flags = ["--tile", "1,2,2", "--window", "1,1,1", "--window", "1,1,3", "--search", FILES / "search.npz"]
    status, _, err = cli("sta", "calibrate", PROMPT, *FLAGS, *flags)
    assert (status, "searched already" in err) == (0, True), err
    assert json.loads(Path("strategy.json").read_text()) == json.loads((FILES / "strategy.json").read_text())
    other = cli("sta", "calibrate", PROMPT, *FLAGS, *flags, "--set", "steps=5", "-o", "other.json")
    assert "is not a search of 5 steps" in other[2]
