"""Source clips: how they are fitted, extended and joined."""

import io
import json
import logging

import av
import numpy as np
import pytest
from PIL import Image

import vcore
from tests.helpers import levels_apart, picture
from tests.tasks.media import click, frames, images, saved, time_of_click
from vcore import VcoreError
from vcore.media.inputs import Clip
from vcore.media.read import read_frames
from vcore.media.sound import read_sound
from vcore_train.prepare.clips import read_clips
from vcore_train.prepare.sizes import Sizes

QUICK = {"num_inference_steps": 1, "guidance_scale": 1, "seed": 0}


@pytest.fixture(scope="module")
def t2v(tiny):
    return vcore.Pipeline(tiny(), device="cpu")


@pytest.fixture(scope="module")
def i2v(tiny):
    return vcore.Pipeline(tiny("i2v-experts"), device="cpu")


def read(path):
    return np.stack(list(read_frames(path)))


def test_a_clip_that_fits_is_taken_as_it_is(t2v, tmp_path, caplog):
    path = saved(tmp_path / "a.mp4", frames(13))
    request = t2v.request("a", video=path)
    assert (request.num_frames, request.height, request.width, request.strength) == (13, 32, 48, 0.8)
    assert np.array_equal(request.video.frames, read(path))
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING and "video" in record.message]


def test_a_clip_is_read_as_prepare_reads_it_and_each_change_is_told(t2v, tmp_path, caplog):
    path = saved(tmp_path / "a.mp4", frames(30, 50, 100), fps=30)
    request = t2v.request("a", video=path, height=32, width=48)
    [prepared] = read_clips(path, Sizes(((32, 48),), (13,), 16))
    assert np.array_equal(request.video.frames, prepared)
    for notice in (
        "cropped and resized from 50 x 100 to 32 x 48",
        "30 frames a second, so some are dropped",
        "first 13",
    ):
        assert notice in caplog.text


@pytest.mark.parametrize(
    ("shape", "given", "expected"),
    [((50, 100), {}, (448, 896)), ((32, 48), {"height": 64}, (64, 96)), ((1024, 1024), {}, (624, 624))],
)
def test_the_size_follows_the_clip(t2v, tmp_path, shape, given, expected):
    Image.fromarray(frames(1, *shape)[0]).save(tmp_path / "a.png")
    request = t2v.request("a", video=tmp_path / "a.png", **given)
    assert request.video.frames.shape == (1, *expected, 3) == (request.num_frames, request.height, request.width, 3)


def test_a_long_file_is_cut_to_the_usual_length_and_a_changed_one_is_read_again(t2v, tmp_path):
    assert t2v.request("a", video=saved(tmp_path / "a.mp4", frames(90))).num_frames == 81
    (tmp_path / "a.mp4").unlink()
    assert t2v.request("a", video=saved(tmp_path / "a.mp4", frames(6))).num_frames == 5
    assert t2v.request("a", video=frames(90)).num_frames == 89


def test_every_form_of_a_clip_is_the_same_request(t2v):
    clip, digest = frames(), t2v.digests()
    video = vcore.Video(clip, None, {"fps": 16}, {})
    assert len({digest(t2v.request("a", video=x, seed=0)) for x in (clip, images(clip), Clip(clip, 16), video)}) == 1


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("t2v", {"video": frames(3)}, "video has 3 frames at 16 fps, and this model needs 5 or more"),
        ("t2v", {"video": frames(9), "num_frames": 13}, "fewer than the 13"),
        ("t2v", {"video": frames(), "height": 33}, "a multiple of 16"),
        ("t2v", {"video": frames(), "strength": 0.1, "num_inference_steps": 4}, "0.25 or more"),
        ("t2v", {"video": frames().astype(float)}, "uint8"),
        ("t2v", {"video": [picture(), picture(8, 8)]}, "differ in size"),
        ("t2v", {"video": 3}, "video is a path"),
        ("t2v", {"video": "absent.mp4"}, "cannot read absent.mp4"),
        ("t2v", {"strength": 0.5}, "no video to start from"),
        ("t2v", {"extend": frames()}, "only a model that takes an image"),
        ("t2v", {"then": "b"}, "only a model that takes an image"),
        ("i2v", {"extend": frames(), "image": picture()}, "none beside extend"),
        ("i2v", {"extend": frames(), "video": frames()}, "none beside extend"),
        ("i2v", {"extend": frames(), "num_frames": 1}, "more than 1"),
        ("i2v", {"extend": frames(), "then": [" "]}, "a prompt for each shot"),
        ("i2v", {"image": picture(), "then": ["b"] * 99}, r"at most \d+ frames in all"),
    ],
)
def test_a_mismatch_is_refused_with_its_cause(request, model, settings, message):
    with pytest.raises(VcoreError, match=message):
        request.getfixturevalue(model).request("a", **settings)


def test_the_encoder_loads_only_for_a_source(t2v):
    plain, anew = (t2v.plan(t2v.request("a", **x)) for x in ({}, {"video": frames()}))
    assert anew.memory["parts"].keys() - plain.memory["parts"].keys() == {"vae_encoder"}


def test_extending_repeats_no_frame_and_leaves_the_clip_alone(i2v):
    clip = frames(20)
    video = i2v.generate("a", extend=clip, num_frames=5, **QUICK)
    alone = i2v.generate("a", image=clip[-1], height=32, width=48, num_frames=5, **QUICK)
    assert np.array_equal(video.frames, np.concatenate([clip, alone.frames[1:]]))
    assert "image" not in video.settings


@pytest.mark.parametrize("depth", [8, 10])
def test_a_list_of_prompts_goes_shot_after_shot(i2v, depth):
    size = {"height": 32, "width": 48, "num_frames": 5, "bit_depth": depth}
    video = i2v.generate(["a", "b", "c"], image=picture(), last_image=picture(32, 48), **size, **QUICK)
    expected = i2v.generate("a", image=picture(), **size, **QUICK).frames
    for seed, prompt, last in ((1, "b", None), (2, "c", picture(32, 48))):
        image = (expected[-1] >> (8 if depth == 10 else 0)).astype(np.uint8)
        shot = i2v.generate(prompt, image=image, last_image=last, **size, **QUICK | {"seed": seed})
        expected = np.concatenate([expected, shot.frames[1:]])
    assert np.array_equal(video.frames, expected) and expected.dtype == (np.uint16 if depth == 10 else np.uint8)
    assert (video.settings["num_frames"], video.settings["then"]) == (13, ["b", "c"])


def test_the_command_extends_a_file_with_its_colours_and_sound_and_does_it_again(tiny, cli, tmp_path):
    source = saved(tmp_path / "work/a.mp4", frames(16), sound=click(1.5, at=0.7))
    flags = ["--num-frames", 5, "--steps", 1, "--device", "cpu", "-m", tiny("i2v-experts")]
    assert cli("run", "a", "--extend", "a.mp4", "--then", "b", *flags, "-o", "b.mp4")[0] == 0
    before, joined = read(source), read(made := source.with_name("b.mp4"))
    assert len(joined) == 16 + 4 + 4
    assert np.abs(joined[:16].mean((0, 1, 2)) - before.mean((0, 1, 2))).max() < 0.5
    sound = read_sound(made)
    assert time_of_click(sound) == pytest.approx(0.7, abs=2e-3)
    assert sound.samples.shape[1] / sound.rate == pytest.approx(24 / 16, abs=0.07)
    assert cli("run", "--config", "b.mp4", "-m", tiny("i2v-experts"), "--device", "cpu", "-o", "c.mp4")[0] == 0
    assert levels_apart(read(source.with_name("c.mp4")), joined) == 0


@pytest.mark.parametrize(("video_start", "sound_start"), [(0, 0.25), (0.25, 0)])
def test_sound_that_starts_apart_from_the_frames_stays_in_step(t2v, tmp_path, video_start, sound_start):
    with av.open(path := tmp_path / "a.mkv", "w") as file:
        video, audio = (
            file.add_stream("ffv1", 16, height=32, width=48),
            file.add_stream("pcm_f32le", 16000, layout="mono"),
        )
        samples = av.AudioFrame.from_ndarray(click(1, at=0.4).samples, "flt", "mono")
        samples.sample_rate, samples.pts = 16000, int(16000 * sound_start)
        for number, pixels in enumerate(frames(13), int(16 * video_start)):
            frame = av.VideoFrame.from_ndarray(pixels, "rgb24")
            frame.pts = number
            file.mux(video.encode(frame))
        file.mux([*video.encode(), *audio.encode(samples), *audio.encode()])
    made = t2v.generate("a", video=path, strength=1, **QUICK)
    assert made.audio.shape == (1, 13000)
    assert time_of_click(made.sound) == pytest.approx(0.4 + sound_start - video_start, abs=2e-3)


def test_a_prompt_file_has_the_same_columns(tiny, cli, tmp_path):
    saved(tmp_path / "a.mp4", frames())
    rows = [{"prompt": "a", "video": "a.mp4", "strength": 0.5}, {"prompt": "a", "extend": "a.mp4", "then": ["b"]}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    status, out, _ = cli("run", "--prompts", tmp_path / "rows.jsonl", "-m", tiny("i2v-experts"), "--dry-run")
    assert status == 0
    assert [(plan["num_frames"], plan.get("strength")) for plan in json.loads(out)] == [(9, 0.5), (9 + 80 + 80, None)]


def test_an_image_may_be_a_files_bytes(i2v):
    picture().save(file := io.BytesIO(), "PNG")
    for given in (file.getvalue(), io.BytesIO(file.getvalue())):
        assert np.array_equal(i2v.request("a", image=given).image, picture())
    with pytest.raises(VcoreError, match="the file given as bytes is not an image"):
        i2v.request("a", image=b"text")
