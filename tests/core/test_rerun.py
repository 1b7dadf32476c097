"""`vcore run --config VIDEO`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vcore
from tests.core import extras
from tests.helpers import SMALL, SMALL_FLAGS, edit_json, picture
from tests.lora.files import base_weights
from tests.released.test_videos import FILES, assert_is_the_released_video
from vcore.media.comment import read_settings
from vcore.media.write import write_video

SIZE = SMALL_FLAGS[:6]


def save_lora(path, value=0.01):
    layer = "blocks.0.attn1.to_v"
    save_file({f"{layer}.lora_A.weight": torch.ones(1, 48), f"{layer}.lora_B.weight": torch.full((48, 1), value)}, path)


@pytest.fixture
def run(cli, install, tiny):
    """In a folder that holds two models, as `t2v` and `i2v-experts`."""
    install("extras", extras.PLUGIN)
    for variant in ("t2v", "i2v-experts"):
        Path(variant).symlink_to(shutil.copytree(tiny(variant), Path("..", variant)))

    def run(*arguments, fails=False):
        status, out, err = cli("run", *arguments, "--device", "cpu")
        assert status == fails, err
        return err if fails else json.loads(out) if "--dry-run" in arguments else None

    return run


def assert_repeats(run, video, *flags):
    again = Path("again" + Path(video).suffix)
    run("--config", video, *flags, "-o", again, "--overwrite")
    assert again.read_bytes() == Path(video).read_bytes()


@pytest.mark.parametrize(
    ("video", "flags"),
    [
        ("a.mp4", "--sampler dpm++ --sigmas 1,0.5 --guidance apg --set guidance.eta=0.5 --guidance-scale [3,2]"),
        ("a.gif", "--steps 2 --stage louder --stage louder --stage double --cache first-block --fps 7.5"),
        ("a.png", "--steps 4 --num-frames 1 --teacache --negative-prompt ../x --guidance skip-layer"),
        ("a.mp4", "--sampler causal --set attention.frames_per_block=1"),
        ("a.mp4", "--sampler dmd --guidance nag --negative-prompt /dark --set stages.louder.name=x"),
    ],
)
def test_the_demos_video_comes_out_the_same(run, video, flags):
    run("/a ball and/or a cube", *SIZE[: 4 if video == "a.png" else 6], *flags.split(), "-o", video)
    assert_repeats(run, video)


def test_other_families_videos_come_out_the_same(run, hunyuan, stepvideo):
    for folder, own in ((hunyuan, ["--true-cfg-scale", "[2,1]"]), (stepvideo, ["--positive-magic", "and/or"])):
        run("a ball", "-m", folder, *SIZE[:4], "--num-frames", 1, "--steps", 2, *own, "-o", "a.png", "--overwrite")
        assert_repeats(run, "a.png", "-m", folder)


@pytest.mark.parametrize(
    ("pipeline", "sampler"), [("WanPipeline", "dmd"), ("WanCausalDMDPipeline", "dmd"), ("WanDMDPipeline", "scheduler")]
)
def test_a_sampler_that_was_chosen_for_one_request_runs_on_the_same_stages(run, pipeline, sampler):
    edit_json(Path("t2v/model_index.json"), _class_name=pipeline)
    settings = SMALL | {"num_inference_steps": 3, "num_frames": 17}
    vcore.Pipeline("t2v", device="cpu").generate("a ball", sampler=sampler, **settings).save("a.mp4")
    assert_repeats(run, "a.mp4")


def test_files_are_found_beside_it_by_their_contents_or_asked_for(run):
    Path("far").mkdir()
    save_lora("far/high.safetensors")
    save_lora("far/low.safetensors", 0.02)
    picture().save("far/first.png")
    save_file(base_weights(Path("i2v-experts")), "far/dit.safetensors")
    extras.save_colours("far/colours.safetensors")
    named = ["--lora", "far/high.safetensors:0.5@1", "--lora", "far/low.safetensors@2", "--image", "far/first.png"]
    named += ["--transformer-2", "far/dit.safetensors", "--set", "stages.enlarge.weights=far/colours.safetensors"]
    run("a ball", "-m", "i2v-experts", *SMALL_FLAGS[:8], *named, "--switch-step", 1, "--factor", 3, "-o", "far/a.mp4")
    assert_repeats(run, "far/a.mp4")

    shutil.copy("far/a.mp4", "a.mp4")
    shutil.copy("far/low.safetensors", "low.safetensors")
    picture(8, 8).save("first.png")
    Path("i2v-experts").rename("moved")
    asked = [line.strip() for line in run("--config", "a.mp4", fails=True).splitlines()[1:]]
    assert sorted((line.split()[0].strip(":"), line.rpartition(": ")[2]) for line in asked) == [
        ("colours.safetensors", "--set stages.enlarge.weights=PATH"),
        ("dit.safetensors", "--transformer-2 PATH"),
        ("first.png", "--image PATH"),
        ("high.safetensors", "--lora PATH:0.5@1, naming all 2"),
        ("i2v-experts", "--model PATH"),
    ]
    assert [line.split()[0] for line in asked if "not the other file" in line] == ["first.png"]
    assert_repeats(run, "a.mp4", *named, "--model", "moved")


def test_a_strategy_is_found_in_the_models_folder(run):
    windows = {f"{step}_{layer}_{head}": [1, 1, 1] for step in range(2) for layer in range(2) for head in range(3)}
    Path("t2v/strategy.json").write_text(json.dumps(windows))
    stored = {"attention": "sta", "attention_options": {"strategy": "strategy.json", "tile": [1, 1, 1]}}
    Path("t2v/vcore.json").write_text(json.dumps({"version": 1, **stored}))
    run("a ball", "-m", "t2v", *SMALL_FLAGS[:8], "-o", "a.mp4")
    assert read_settings(Path("a.mp4"))["attention_options"]["strategy"]["name"] == "strategy.json"
    assert_repeats(run, "a.mp4")


def test_an_input_from_python_is_asked_for(run):
    vcore.Pipeline("t2v", device="cpu", stages=["inputs"]).generate("a", poster=picture(), **SMALL).save("a.mp4")
    assert "came from Python" in (asked := run("--config", "a.mp4", fails=True)) and "--poster PATH" in asked


def video_with(settings, name="a.png"):
    return write_video(Path(name), [np.zeros((1, 2, 2, 3), np.uint8)], {"fps": 16, "num_frames": 1, **settings}, True)


@pytest.mark.parametrize(
    ("made", "flags", "expected"),
    [
        ("--seed 1", "other --seed 2 --height 64", {"prompt": "other", "seed": 2, "height": 64, "width": 48}),
        ("--steps 4", "--sigmas 1,0.5", {"sigmas": [1, 0.5], "num_inference_steps": 2}),
        ("--sampler dmd", "--sampler euler", {"sampler": "euler", "timesteps": None, "num_inference_steps": 3}),
        ("--sampler dmd --timesteps 900,400", "--sampler dmd", {"timesteps": [900, 400]}),
        ("--sampler dmd", "--timesteps 900,400", {"timesteps": [900, 400]}),
        ("--guidance apg", "--guidance cfg", {"guidance": "cfg", "guidance_options": None}),
        ("--cache first-block", "--teacache", {"cache": "teacache"}),
        ("--teacache", "--cache first-block", {"cache_options": {"threshold": 0.05}}),
        ("-m i2v-experts --image a.png", "--switch-step 1", {"switch_step": 1, "boundary_ratio": None}),
    ],
)
def test_flags_outrank_the_video(run, made, flags, expected):
    picture(32, 48).save("a.png")
    plan = run("a ball", *SIZE, *made.split(), "--dry-run")
    video = video_with({name: value for name, value in plan.items() if name not in ("memory", "runs")}, "a.gif")
    plan = run("--config", video, *flags.split(), "--dry-run")
    assert {name: plan.get(name) for name in expected} == expected


def test_a_video_of_version_1_is_made_again(run):
    run("--config", FILES / "video.mp4", "-o", "new.mp4")
    assert_is_the_released_video("new.mp4")


def test_other_files_are_refused(run):
    picture().save("plain.png")
    Path("cut.mp4").write_bytes((FILES / "video.mp4").read_bytes()[:-200])
    for name in ("plain.png", "cut.mp4", "missing.gif"):
        assert "holds no settings" in run("--config", name, fails=True)
    assert "version 3" in run("--config", video_with({"vcore": 3}), fails=True)


def test_a_video_cannot_choose_the_output(run, tmp_path):
    usual = {"model": "demo", "prompt": "a ball", "seed": 1}
    video = video_with(usual | {"output": str(tmp_path / "x.png"), "overwrite": True, "prompts": "rows.txt"})
    assert run("--config", video, "--dry-run")["output"] == "a-ball-1.png"
    for spelling in ("output_path", "Output", "output.", "_output", "lora_path"):
        assert "did not write" in run("--config", video_with(usual | {spelling: "x.png"}), "--dry-run", fails=True)


@pytest.mark.parametrize("version", [1, 2])
def test_a_video_cannot_name_files_elsewhere(run, tmp_path, monkeypatch, version):
    monkeypatch.setenv("HOME", str(tmp_path))
    picture().save(tmp_path / "private.png")
    save_lora(tmp_path / "private.safetensors")
    paths = [str(tmp_path / "private.png"), "../private.png", "..\\private.png", "~/private.png", "t2v/../private.png"]
    cases = [{"poster": value} for path in paths for value in (path, {"name": path})]
    cases += [
        {"images": paths[:1]},
        {"lora": [{"file": "../private.safetensors"}]},
        {"transformer": "../private.safetensors"},
    ]
    cases += [{"stages": {"enlarge": {"weights": "../private.safetensors"}}}]
    cases += [{"model": name} for name in ("../work/moved", "..", "~", str(tmp_path))]
    usual = {"vcore": version, "model": "demo", "prompt": "a ball", "stages": {"inputs": {}}}
    for case in cases:
        assert "Put them beside it" in run("--config", video_with(usual | case), "--dry-run", fails=True), case
    assert "did not write" in run("--config", video_with(usual | {"lora": ["../private.safetensors:1"]}), fails=True)
