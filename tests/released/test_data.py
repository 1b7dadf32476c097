"""Sets of version 1, which vcore 36be0e3 prepared from `set-sources` with the demo model and the flags below."""

import json
import math
import shutil
from pathlib import Path

import pytest

from tests.helpers import edit_json
from tests.train.runs import metrics, train
from tests.train.sets import open_set

HERE = Path(__file__).parent
SIZE = "-m", "demo", "--device", "cpu", "--height", 32, "--width", 48, "--num-frames", 5
FLAGS = {
    "set": ("sources/clips", "--fps", 10),
    "set-trajectories": ("sources/prompts.txt", "--trajectories", "--steps", 4),
}


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture(params=FLAGS)
def rerun(request, cli):
    """Runs the command that made a set again, over a copy named `copy`."""
    shutil.copytree(HERE / "set-sources", "sources")
    shutil.copytree(HERE / request.param, "copy")
    return lambda *flags: cli("prepare", *FLAGS[request.param], *SIZE, "-o", "copy", *flags)


def test_every_row_opens():
    data = open_set("demo", HERE / "set", HERE / "set-trajectories")
    rows = [data.row(index) for index in range(len(data))]
    assert [(row.id, row.caption.split()[1]) for row in rows] == [
        ("0.gif", "red"),
        ("1.gif", "blue"),
        ("prompts.txt, line 1", "red"),
    ]
    assert rows[0].tensors["vae_latent"].shape == rows[2].tensors["trajectory_latents"].shape[1:] == data.shapes[0]
    assert rows[2].tensors["trajectory_timesteps"].tolist() == [1000, 900, 750, 500, 0]


def test_a_step_trains(tmp_path):
    train("demo", tmp_path, data=HERE / "set", steps=1)
    [step] = metrics(tmp_path / "out")
    assert 0 < step["student/loss"] < math.inf


def test_a_rerun_keeps_a_whole_set(rerun):
    before = contents(Path("copy"))
    code, _, messages = rerun()
    assert (code, contents(Path("copy"))) == (0, before)
    assert "already complete" in messages
    assert "version 1" in messages


def test_a_rerun_completes_an_unfinished_set_in_its_own_version(rerun):
    manifest = Path("copy/vcore-set.json")
    before = json.loads(manifest.read_text())
    edit_json(manifest, shards=None)
    assert rerun()[0] == 0
    assert json.loads(manifest.read_text()) == before
    Path("copy/shard-00000.parquet").unlink()
    assert rerun()[0] == 0
    assert len(open_set("demo", Path("copy"))) == sum(before["shards"])


def test_other_sources_are_refused_and_overwrite_makes_version_2(rerun):
    before = contents(Path("copy"))
    for file in Path("sources").rglob("*.txt"):
        file.write_text("a green ball")
    assert "the files or captions" in rerun()[2]
    assert contents(Path("copy")) == before
    assert rerun("--overwrite")[0] == 0
    assert json.loads(Path("copy/vcore-set.json").read_text())["version"] == 2
    assert open_set("demo", Path("copy")).row(0).caption == "a green ball"
