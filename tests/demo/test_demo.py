import random
from pathlib import Path

import numpy as np
import pytest
import torch

import vcore
from tests.wan.test_parity import assert_matches
from vcore.media.read import read_frames
from vcore_demo import FOLDER
from vcore_demo.judge import judge
from vcore_demo.scenes import Scene, render


def test_the_demo_matches_diffusers():
    settings = {"height": 128, "width": 192, "num_frames": 9, "num_inference_steps": 20, "guidance_scale": 2.0}
    assert_matches(vcore.load(dtype="float32"), FOLDER, prompt="a blue cube at night", negative_prompt="", **settings)


@pytest.mark.parametrize(
    ("prompt", "flags", "seen"),
    [
        ("a red ball bouncing in the snow", [], ("red", "bouncing", "snow")),
        ("a cyan cube moving left at night", ["--steps", 6], ("cyan", "left", "night")),
    ],
)
def test_the_judge_accepts_what_the_command_writes(cli, prompt, flags, seen):
    code, _, err = cli("run", prompt, "--seed", 0, "-o", "demo.mp4", *flags)
    assert code == 0
    assert all(text in err for text in ("demo model", "purple", "-m Wan-AI/")) and "warning" not in err
    assert tuple(judge(np.stack(list(read_frames(Path("demo.mp4"))))).values()) == seen


def test_the_judge_reads_a_rendered_scene_and_rejects_noise_and_stills():
    clip = render(Scene("green", "diamond", "away", "desert"), random.Random(0), samples=1)
    assert judge(clip) == {"colour": "green", "motion": "away", "place": "desert"}
    for place in ("snow", "moon"):
        assert judge(render(Scene("red", "ball", "left", place), random.Random(0), samples=1)[::8])["place"] == place
    assert judge(clip[:1].expand_as(clip))["motion"] is None
    assert set(judge(torch.randint_like(clip, 256)).values()) == {None}


def test_training_data_comes_with_captions_that_say_what_it_shows(cli):
    assert cli("demo", "clips", "clips", "--count", 1, "--place", "moon", "--device", "cpu")[0] == 0
    seen, caption = judge(np.stack(list(read_frames(Path("clips/00000.mp4"))))), Path("clips/00000.txt").read_text()
    assert seen["place"] == "moon" and caption.startswith(f"a {seen['colour']} ") and caption.endswith("on the moon\n")
    assert "already holds files" in cli("demo", "clips", "clips")[2]
    assert len(set(cli("demo", "prompts", "--count", 50)[1].splitlines())) == 50
