"""An export says how it was trained, and nothing about where."""

import json
import shutil

import pytest
from safetensors import safe_open

import vcore
from tests.helpers import edit_json, error
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, write_rows
from vcore_attn_sta.strategy import Strategy
from vcore_train.export import LORA


def settings_of(export):
    return json.loads((export / "vcore.json").read_text())


def test_sta_trains_under_the_windows_that_it_exports(tiny, tmp_path):
    def loss(name, **options):
        return runs.metrics(runs.train(tiny(), tmp_path, output=tmp_path / name, **options).parent)[0]["student/loss"]

    options = {"tile": [1, 1, 1], "window": [1, 1, 1]}
    sparse = loss("sta", attention="sta", attention_options=options)
    assert sparse == loss("explicit", attention="sta", attention_options=options | {"dense_steps": 0})
    assert sparse != pytest.approx(loss("dense"), rel=1e-4)
    assert settings_of(tmp_path / "sta/export")["attention_options"] == options | {
        "dense_steps": 0,
        "precision": "exact",
    }


def test_an_sta_strategy_travels_with_the_export_and_holds_at_every_step(tiny, tmp_path):
    write_rows(tmp_path / "set/rows.parquet", [fastvideo_row()])
    windows, file = [[((1, 1, 1),) * 3] * 2], tmp_path / "mine.json"
    options = {"attention": "sta", "attention_options": {"strategy": file}, "lora": {"rank": 1}}
    Strategy(windows * 2, (2, 2, 3), (1, 1, 1)).write(file, False)
    with pytest.raises(vcore.VcoreError, match="has 2 steps"):
        runs.train(tiny(), tmp_path, **options)
    Strategy(windows, (2, 2, 3), (1, 1, 1)).write(file, True)
    export = shutil.move(runs.train(tiny(), tmp_path, **options), tmp_path / "moved")
    assert (export / settings_of(export)["attention_options"]["strategy"]).read_bytes() == file.read_bytes()
    assert not [name for name, data in runs.contents(export).items() if bytes(tmp_path) in data]
    file.unlink()
    uniform = {"strategy": None, "window": (1, 1, 1), "dense_steps": 0}
    ours, expected = (
        vcore.Pipeline(export, device="cpu", attention_options=x).denoise("a ball", num_inference_steps=3, seed=0)
        for x in (None, uniform)
    )
    assert error(ours, expected) < 1e-6


@pytest.mark.parametrize(("steps", "sparsity"), [(1, 0), (3, 0.5), (4, 0.8)])
def test_an_unfinished_schedule_exports_its_last_sparsity_and_says_so(tiny, tmp_path, caplog, steps, sparsity):
    export = runs.train(tiny(), tmp_path, steps=steps, attention="vsa", sparsity_schedule={"rate": 0.5, "interval": 2})
    assert settings_of(export)["attention_options"]["sparsity"] == sparsity
    assert runs.metrics(export.parent)[-1]["sparsity"] == sparsity
    assert ("reaches 0.8 only at step 4" in caplog.text) == (steps < 4)


@pytest.mark.parametrize("family", ["wan", "causal wan", "hunyuan"])
def test_a_fine_tuned_student_samples_as_its_teacher_does(tiny, hunyuan, tmp_path, caplog, family):
    teacher, width = (hunyuan, 32) if family == "hunyuan" else (tiny(), 24)
    write_rows(tmp_path / "set/rows.parquet", [fastvideo_row(text_embedding=floats(3, width))])
    method = "self-forcing" if family == "causal wan" else "dmd2"
    student = runs.train(teacher, tmp_path, method=method, steps=1, output=tmp_path / "student")
    validation = {"prompts": ["a ball"], "settings": {"num_inference_steps": 2}}
    export = runs.train(student, tmp_path, steps=1, validation=validation)
    ours, theirs = (
        vcore.Pipeline(model, device="cpu").defaults(height=32, width=32, num_frames=5, fps=8)
        for model in (export, teacher)
    )
    assert ours == theirs and settings_of(export)["sampler"] == "scheduler"
    assert "undoes its distillation. So the export samples in 50" in caplog.text
    assert (tmp_path / "out/validation/step-000001/000.mp4").exists()


def test_a_student_keeps_its_sampler_where_it_is_named_or_there_is_no_other(checkpoint, tmp_path, caplog):
    edit_json(checkpoint / "model_index.json", _class_name="WanDMDPipeline")
    export = runs.train(checkpoint, tmp_path, steps=1, model_options={"sampler": "dmd"})
    assert settings_of(export)["timesteps"] == [1000, 757, 522] and "since the config names it" in caplog.text
    edit_json(checkpoint / "model_index.json", _class_name="WanCausalDMDPipeline")
    edit_json(checkpoint / "scheduler/scheduler_config.json", _class_name="SelfForcingFlowMatchScheduler")
    export = runs.train(checkpoint, tmp_path, steps=1, overwrite=True)
    assert settings_of(export)["timesteps"] == [1000, 750, 500, 250] and "can run no other" in caplog.text


@pytest.mark.parametrize(("variant", "expert"), [("t2v", None), ("t2v-experts", 2)])
def test_a_lora_file_holds_its_expert_settings_and_gates(tiny, tmp_path, caplog, variant, expert):
    options = {"lora": {"rank": 1}, "attention": "vsa", "ema": {"decay": 0.5}, "expert": expert or 1}
    export = runs.train(tiny(variant), tmp_path, **options)
    merged = runs.weights(export, "transformer_2" if expert else "transformer")
    with safe_open(export / LORA, "pt") as file:
        header = json.loads(file.metadata()["vcore"])
        whole = {name: file.get_tensor(name) for name in file.keys() if ".lora_" not in name}  # noqa: SIM118
    recorded = header.pop("settings")
    assert header == {"version": 1, "expert": expert} and recorded.items() <= settings_of(export).items()
    assert recorded["attention"] == "vsa" and "height" in recorded and "guidance_scale" not in recorded
    gates = {f"transformer.{name}": x for name, x in merged.items() if "to_gate_compress" in name}
    assert len(whole) == 4 and runs.same(whole, gates) and all(x.any() for x in whole.values())
    assert ("trains only expert 2 under vsa" in caplog.text) == bool(expert)
