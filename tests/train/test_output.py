"""What resuming and overwriting keep."""

import shutil

import pytest

import vcore
from tests.helpers import edit_json
from tests.train import runs
from vcore_train import export as exporting
from vcore_train.config_file import load_config

EACH_STEP = {"checkpoints": {"every": 1}, "resume": "latest"}
MINE = (
    "export/README.md",
    "export/transformer/notes.txt",
    "export/vae/deep/mine.safetensors",
    "checkpoints/step-000001/notes.txt",
    "checkpoints/step-000002/deep/notes.txt",
    "validation/step-000002/best.mp4",
    "tensorboard/notes.txt",
)


def fail(_):
    raise vcore.VcoreError("no luck")


def test_a_users_files_outlive_resuming_rotating_and_overwriting(tiny, tmp_path):
    out = runs.train(tiny(), tmp_path, **EACH_STEP).parent
    for name in MINE:
        (out / name).parent.mkdir(parents=True, exist_ok=True)
        (out / name).write_text(name)
    afresh = {"resume": None, "overwrite": True}
    for changes in ({"steps": 4}, afresh | {"lora": {"rank": 1}}, afresh | {"steps": 1}):
        runs.train(tiny(), tmp_path, **EACH_STEP | changes)
        assert [(out / name).read_text() for name in MINE] == list(MINE)
    assert [path.parent.name for path in out.glob("checkpoints/*/state.json")] == ["step-000001"]
    assert not (out / "export" / exporting.LORA).exists() and not any(out.glob(".vcore*"))
    (out / "export" / exporting.LORA).write_text("mine")
    with pytest.raises(vcore.VcoreError, match="in the way of its export"):
        runs.train(tiny(), tmp_path, overwrite=True)


def test_an_export_without_a_list_of_its_files_is_replaced_around_a_users(tiny, tmp_path):
    export = runs.train(tiny(), tmp_path)
    (export / exporting.CONTENTS).unlink()
    (mine := export / "vae/model.safetensors").write_text("mine")
    with pytest.raises(vcore.VcoreError, match=r"vae/model\.safetensors is not from this run"):
        runs.train(tiny(), tmp_path, steps=3, resume="latest")
    mine, before = mine.rename(export / "vae/notes.txt"), runs.weights(export)
    assert not runs.same(runs.weights(runs.train(tiny(), tmp_path, steps=3, resume="latest")), before)
    assert mine.read_text() == "mine" and mine not in exporting.own_files(export)


def test_overwriting_keeps_the_earlier_run_until_the_new_one_has_a_checkpoint(tiny, tmp_path, monkeypatch):
    out = runs.train(tiny(), tmp_path, preview_every=1).parent
    before, options = runs.contents(out), {"overwrite": True, "seed": 1, "steps": 5, "checkpoints": {"every": 3}}
    runs.after_step(monkeypatch, 3, fail)
    with pytest.raises(vcore.VcoreError, match="no luck"):
        runs.train(tiny(), tmp_path, **options)
    assert runs.contents(out) == before

    runs.after_step(monkeypatch, 4, fail)
    with pytest.raises(vcore.VcoreError, match="no luck"):
        runs.train(tiny(), tmp_path, **options)
    assert {path.name for path in out.iterdir()} == {"checkpoints", "metrics.jsonl", "report.html", "resolved.yaml"}
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-000003"]


def test_a_run_that_a_killed_one_was_to_replace_comes_back(tiny, tmp_path, monkeypatch):
    out, killed = runs.train(tiny(), tmp_path).parent, tmp_path / "killed"
    before = runs.contents(out)
    runs.after_step(monkeypatch, 2, lambda _: shutil.copytree(out, killed))
    runs.train(tiny(), tmp_path, overwrite=True, seed=1)
    runs.train(tiny(), tmp_path, output=killed, resume="latest")
    assert runs.contents(killed) == before


@pytest.mark.parametrize(
    "damage",
    [
        runs.zero_a_page,
        lambda path: edit_json(path / "state.json", step=1),
        lambda path: (path / "state.json").write_bytes(bytes(4096)),
        lambda path: (path / "state.json").unlink(),
    ],
    ids=["tensors", "step", "record", "no record"],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(tiny, tmp_path, caplog, damage):
    expected, last = runs.weights(runs.train(tiny(), tmp_path, **EACH_STEP)), tmp_path / "out/checkpoints/step-000002"
    damage(last)
    with pytest.raises(vcore.VcoreError, match="step-000002 is damaged"):
        runs.train(tiny(), tmp_path, resume=last, output=tmp_path / "new")
    assert runs.same(runs.weights(runs.train(tiny(), tmp_path, **EACH_STEP)), expected)
    assert "Going back to the one before" in caplog.text


def test_settings_that_no_step_ran_under_are_recorded_nowhere(tiny, tmp_path, cli, monkeypatch):
    config = runs.write_config(tiny(), tmp_path, attention="vsa", method_options={"shift": 2}, resume="latest")
    out, new = tmp_path / "out", tmp_path / "new"
    assert cli("train", config)[0] == 0
    before, changes = runs.contents(out), ["optimizer.lr=0.123", "attention.sparsity=0.1"]
    assert "no step is left" not in cli("train", out / "resolved.yaml", "resume=latest")[2]
    code, _, err = cli("train", config, *changes)
    assert code == 0 and "keeps the attention_options.sparsity, optimizer.lr that" in err
    assert cli("train", config, *changes, f"resume={out / 'checkpoints/step-000002'}", f"output={new}")[0] == 0
    assert load_config(new / "resolved.yaml").optimizer.lr == 1e-3
    assert runs.contents(new / "export") == runs.contents(out / "export")

    runs.after_step(monkeypatch, 3, fail)
    assert cli("train", config, *changes, "steps=3")[0] == 1 and runs.contents(out) == before
    assert cli("train", config, *changes, "steps=3")[0] == 0
    assert load_config(out / "resolved.yaml").optimizer.lr == 0.123
