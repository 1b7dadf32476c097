import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vcore
from tests.core import extras
from tests.helpers import SMALL, picture
from vcore.media.inputs import Clip
from vcore.media.sound import Sound
from vcore.media.write import write_video

FRAMES = np.arange(4, dtype=np.uint8)[:, None, None, None] * np.full((16, 32, 3), 60, np.uint8)
FILES = {"poster": "a.png", "control": "clip.mp4", "speech": "clip.wav", "poses": "poses.npy"}


@pytest.fixture(scope="module")
def pipe(tiny):
    return vcore.Pipeline(tiny(), device="cpu", stages=[extras.Inputs()])


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, sound = tmp_path_factory.mktemp("inputs"), {"sound": extras.beep(0.5, 0, channels=2)}
    picture().save(folder / "a.png")
    picture(20, 20).save(folder / "b.png")
    for name in ("clip.mp4", "clip.gif"):
        write_video(folder / name, [FRAMES], {"fps": 10, "num_frames": 4}, outputs=sound)
    write_video(folder / "silent.mp4", [FRAMES], {"fps": 10, "num_frames": 4})
    np.save(folder / "poses.npy", np.eye(3, dtype=np.float32))
    np.save(folder / "objects.npy", np.array([{}]), allow_pickle=True)
    np.savez(folder / "several.npz", a=np.eye(2), b=np.eye(2))
    save_file({"poses": torch.eye(3)}, folder / "poses.safetensors")
    save_file({"a": torch.eye(3), "b": torch.eye(3)}, folder / "two.safetensors")
    (folder / "text.txt").write_text("not media")
    (folder / "empty").touch()
    return folder


def described(path):
    return {"name": path.name, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}


def test_each_kind_is_read_from_its_file(pipe, files):
    request = pipe.request("", **SMALL, **{name: files / file for name, file in FILES.items()})
    assert np.array_equal(request.poster, picture()) and request.poses.equal(torch.eye(3))
    assert request.control.fps == 10 and np.abs(request.control.frames.astype(int) - FRAMES).max() < 4
    assert request.speech.rate == 16000
    np.testing.assert_allclose(request.speech.samples, extras.beep(0.5, 0, channels=2).samples, atol=1e-4)
    settings = pipe.describe(request)
    assert {name: settings[name] for name in FILES} == {name: described(files / file) for name, file in FILES.items()}
    assert "images" not in settings and str(files) not in json.dumps(settings)

    other = pipe.request("", control=files / "clip.gif", speech=files / "clip.mp4", poses=files / "poses.safetensors")
    assert (other.control.fps, len(other.control.frames), len(other.speech.samples)) == (10, 4, 2)
    assert other.poses.equal(torch.eye(3))


def test_a_tuple_takes_one_or_several(pipe, files):
    request = pipe.request("", images=[files / "a.png", files / "b.png"], masks=[files / "poses.npy", np.ones(2)])
    assert [image.size for image in request.images] == [(60, 40), (20, 20)]
    assert [mask.shape for mask in request.masks] == [(3, 3), (2,)]
    assert pipe.describe(request)["images"] == [described(files / "a.png"), described(files / "b.png")]
    assert [image.size for image in pipe.request("", images=files / "b.png").images] == [(20, 20)]
    assert pipe.request("", poses=[[1, 2], [3, 4]]).poses.shape == (2, 2)


def test_the_digest_goes_by_contents(pipe, files, tmp_path):
    (tmp_path / "renamed.png").write_bytes((files / "a.png").read_bytes())
    digests, sound = pipe.digests(), extras.beep(0.1, 0)

    def digest(**inputs):
        return digests(pipe.request("", **SMALL, **inputs))

    assert digest(poster=files / "a.png") == digest(poster=tmp_path / "renamed.png")
    assert digest(poster=picture()) == digest(poster=np.asarray(picture()))
    different = [
        {},
        *({"poster": x} for x in (files / "a.png", files / "b.png", picture(8, 8))),
        *({"images": x} for x in ([picture(), picture(8, 8)], [picture(8, 8), picture()])),
        *({"control": x} for x in (Clip(FRAMES, 10), Clip(FRAMES, 5), Clip(FRAMES[::-1], 10))),
        *({"speech": x} for x in (sound, Sound(sound.samples, 8000))),
        *({"poses": x} for x in (np.ones((2, 3)), np.ones((3, 2)), np.arange(3)[::-1], torch.ones(3).bfloat16())),
    ]
    assert len({digest(**inputs) for inputs in different}) == len(different)


def test_the_schema_describes_inputs_as_files(pipe):
    fields = json.loads(json.dumps(pipe.request_type.model_json_schema()))["properties"]
    kinds = {name: field["media"] for name, field in fields.items() if "media" in field}
    assert kinds == {
        **dict.fromkeys(["image", "last_image", "poster", "images"], "image"),
        **dict.fromkeys(["latents", "poses", "masks"], "array"),
        **{"video": "video", "extend": "video", "control": "video", "speech": "audio"},
    }
    assert (fields["speech"]["format"], fields["images"]["type"]) == ("binary", "array")
    assert fields["images"]["items"]["format"] == "binary"


@pytest.mark.parametrize("name", [*FILES, "images"])
@pytest.mark.parametrize("file", ["missing.npy", "text.txt", "empty", "."])
def test_a_bad_file_is_named(pipe, files, name, file):
    with pytest.raises(vcore.VcoreError, match=(files / file).name):
        pipe.request("", **{name: files / file})


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("speech", "silent.mp4", "holds no sound"),
        ("control", "clip.wav", "clip.wav"),
        ("poses", "objects.npy", "objects.npy"),
        ("poses", "several.npz", "several.npz"),
        ("poses", "two.safetensors", "one tensor, not 2"),
    ],
)
def test_a_file_of_another_kind_is_refused(pipe, files, name, file, message):
    with pytest.raises(vcore.VcoreError, match=message):
        pipe.request("", **{name: files / file})


@pytest.mark.parametrize(
    "make",
    [
        lambda: Clip(FRAMES / 255, 10),
        lambda: Clip(FRAMES[0], 10),
        lambda: Clip(FRAMES, 0),
        lambda: Sound(np.zeros((1, 9), np.int16), 8000),
        lambda: Sound(np.full((1, 9), np.nan), 8000),
        lambda: Sound(np.zeros((1, 0)), 8000),
        lambda: Sound(np.zeros((9, 2)), 8000),
        lambda: Sound(np.zeros((1, 9)), 0.5),
    ],
)
def test_a_bad_clip_or_sound_is_refused(make):
    with pytest.raises(vcore.VcoreError, match=r"a (Clip|Sound)"):
        make()


@pytest.fixture
def plan(cli, install, tiny):
    install("extras", extras.PLUGIN)

    def plan(*arguments):
        status, out, err = cli("run", "-m", tiny(), "--stage", "inputs", "--dry-run", *arguments)
        assert status == 0, err
        return json.loads(out)

    return plan


def test_inputs_are_flags(plan, cli, files):
    flags = ["--poster", files / "a.png", f"--speech={files / 'clip.wav'}", "--images", files / "b.png"]
    found = plan("a ball", *flags, "--subtitle", "-1")
    assert (found["poster"], found["speech"]) == (described(files / "a.png"), described(files / "clip.wav"))
    assert (found["images"], found["subtitle"]) == ([described(files / "b.png")], "-1")
    status, _, err = cli("run", "a ball", "--poster", files / "a.png")
    assert status == 1 and "unknown option 'poster'" in err


def test_paths_are_relative_to_the_config_or_prompts_file(plan, files):
    picture(8, 8).save("a.png")
    given = {"prompt": "a.png", **FILES, "images": ["a.png", "b.png"], "subtitle": "b.png"}
    (files / "config.json").write_text(json.dumps(given))
    (files / "rows.jsonl").write_text(json.dumps(given))
    for found in (plan("--config", files / "config.json"), *plan("--prompts", files / "rows.jsonl")):
        assert {name: found[name] for name in FILES} == {name: described(files / x) for name, x in FILES.items()}
        assert found["images"] == [described(files / "a.png"), described(files / "b.png")]
        assert (found["prompt"], found["subtitle"]) == ("a.png", "b.png")
    assert plan("--config", files / "config.json", "--poster", "a.png")["poster"] == described(Path("a.png"))
