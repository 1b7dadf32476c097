"""From a folder of clips to a LoRA: the command without a config, the data's order, and what a run leaves."""

import json
from collections import Counter

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import error
from tests.quant.files import comfy_layer
from tests.train import runs
from tests.train.sets import open_set, write_folder
from tests.train.test_small_cards import LORA, job_of, take
from vcore.errors import VcoreError
from vcore_train import export, quick
from vcore_train.config_file import load_config
from vcore_train.job import Job
from vcore_train.order import Order

LAYER = "blocks.0.attn1.to_out.0"
SIZE = "height=32", "width=48", "num_frames=5", "validation.settings.num_inference_steps=1", "--device", "cpu"


def denoise(model, **options):
    pipe = vcore.Pipeline(model, device="cpu", **options)
    return pipe.denoise("a ball", height=32, width=48, num_frames=5, seed=0, num_inference_steps=2)


def test_a_folder_of_clips_becomes_loras_samples_and_a_report(tiny, tmp_path, cli):
    clips, out = write_folder(tmp_path / "clips", 3), tmp_path / "out"
    (clips / "2.txt").unlink()
    command = "train", "--data", clips, "-m", tiny(), "-o", out, "--lora", "--trigger", "<b>zq", *SIZE
    command += "checkpoints.every=2", "held_out.rows=1", "validation.captions=1", "lora.rank=2", "optimizer.lr=0.05"
    assert json.loads(cli(*command, "--dry-run")[1])["inputs_to_prepare"] == {str(clips): 3} and not out.exists()
    assert cli(*command, "epochs=1")[:2] == (0, f"{out / 'export'}\n")
    assert "holds an earlier run. Pass resume=latest" in cli(*command)[2]
    assert cli(*command, "epochs=2", "resume=latest")[0] == 0

    data = open_set(tiny(), out / "data")
    assert [data.row(n).caption for n in range(3)] == ["<b>zq, a red ball", "<b>zq, a red ball bouncing", "<b>zq"]
    assert [line["step"] for line in runs.metrics(out) if "student/held_out_loss" in line] == [0, 2, 4]
    page, files = (out / "report.html").read_text(), sorted((out / "loras").iterdir())
    assert "&lt;b&gt;zq" in page and "<b>zq" not in page and "student/held_out_loss" in page
    for step, file in zip((0, 2, 4), files, strict=True):
        assert (out / (video := f"validation/step-{step:06d}/000.mp4")).is_file()
        assert f'src="{video}"' in page and f'href="loras/{file.name}"' in page
    assert not list((out / "export").glob("*/")) and runs.same(
        *map(load_file, (files[2], out / "export" / export.LORA))
    )
    assert safe_open(files[1], "pt").metadata()["modelspec.trigger_phrase"] == "<b>zq"
    base, start, end = (denoise(tiny(), lora=x) for x in (None, files[0], out / "export"))
    assert torch.equal(start, base) and error(end, base) > 1e-3


@pytest.mark.parametrize(("inner", "more"), [(".", []), ("out", ["resume=latest"]), ("runs/a", ["--dry-run"])])
def test_an_output_among_the_clips_is_refused(tmp_path, cli, inner, more):
    (clips := tmp_path / "clips").mkdir()
    (clip := clips / "a.mp4").touch()
    code, _, err = cli("train", "--data", clips, "-m", "demo", "-o", clips / inner, "--lora", *more)
    assert code == 1 and "outside the clips' folder" in err and list(clips.iterdir()) == [clip]


def test_a_model_that_needs_a_picture_samples_from_the_clips(tiny, tmp_path, cli):
    clips, out = write_folder(tmp_path / "clips", 1), tmp_path / "out"
    (out / "data").mkdir(parents=True)
    (own := out / "data/samples.json").write_text("the user's")
    command = "train", "--data", clips, "-m", tiny("i2v-experts"), "-o", out, "--lora", "steps=1", *SIZE
    assert cli(*command)[0] == 0 and (out / "validation/step-000000/000.mp4").is_file()
    assert own.read_text() == "the user's"
    assert {x.name for x in (out / "loras").glob("*1*")} == {"step-000001.safetensors", "step-000001_2.safetensors"}


def test_a_smaller_card_gets_smaller_clips_and_a_small_host_a_low_bit_base(tmp_path, monkeypatch):
    flags = {"data": str(write_folder(tmp_path / "clips", 1)), "model": "demo", "output": str(tmp_path / "out")}

    def picked(*overrides):
        config = quick.fitted(quick.load(None, overrides, {**flags, "lora": True, "device": "cpu"})[0], 1)
        return config.num_frames, config.height * config.width, config.quantize_base

    whole, capped = picked(), picked("max_memory=32MiB")
    assert whole == (33, 128 * 192, None) and capped[1] < whole[1] and capped[2] is None
    monkeypatch.setattr("vcore.memory.host_room", lambda: 0)
    assert picked("max_memory=32MiB")[2] == "int8"


def test_exports_of_validations_are_kept_until_the_run_is_replaced(tiny, tmp_path):
    validation = {"prompts": "a ball", "every": 1, "keep_exports": True, "settings": {"num_inference_steps": 1}}
    options = LORA | {"checkpoints": {"every": 0}}
    runs.train(tiny(), tmp_path, **options, validation=validation)
    kept = runs.weights(folder := tmp_path / "out/exports/step-000001")
    with pytest.raises(VcoreError, match="which it reads"):
        job_of(folder, tmp_path, overwrite=True)
    assert runs.same(runs.weights(runs.train(tiny(), tmp_path, **options, steps=1, overwrite=True)), kept)
    assert not folder.parent.exists()


def test_a_users_report_stays(tiny, tmp_path, caplog):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/report.html").write_text("mine")
    runs.train(tiny(), tmp_path, **LORA, steps=1, export="lora")
    assert (tmp_path / "out/report.html").read_text() == "mine" and "has no report" in caplog.text


def test_held_out_rows_are_never_trained_on_and_meet_the_same_noise(tiny, tmp_path):
    options = {"held_out": {"rows": 2, "draws": 2, "every": 1}, "caption_dropout": 0.5, "checkpoints": {"every": 0}}
    job = job_of(tiny(), tmp_path, **options)
    assert {*job.held_out} == {*range(6)}.difference(*map(job.order.rows, range(1, 9))) and len(job.held_out) == 2
    runs.train(tiny(), tmp_path, **options, lora={"rank": 2}, export="lora", optimizer={"lr": 1e-30})
    figures = runs.metrics(tmp_path / "out")
    assert len({x["student/held_out_loss"] for x in figures}) == 1 and figures[2]["seconds_left"] == 0
    other = runs.random_set(tmp_path / "other", 2)
    assert job_of(tiny(), tmp_path, held_out={"data": other}, overwrite=True).held_out == [6, 7]


def test_repeats_and_weights_give_each_set_its_share(tiny, tmp_path):
    order = Order("aaaabb", 1, 0, [(range(4), 0.5), (range(4, 6), 3)])
    epochs = [Counter(order.rows(8 * epoch + step)[0] for step in range(1, 9)) for epoch in range(8)]
    assert order.steps_an_epoch == 8 and all(x[4] == x[5] == 3 and len(x) == 4 for x in epochs)
    assert set().union(*epochs) == set(range(6))
    sets = [runs.random_set(tmp_path / "set", 9), runs.random_set(tmp_path / "few", 3)]
    config = runs.write_config(tiny(), tmp_path, repeats=[2])
    job = Job(load_config(config, [f"data={sets[0]}", f"data={sets[1]}", "weights=[1, 3]", "epochs=2.5"]))
    assert job.config.steps == 30 and sum(job.order.rows(step)[0] >= 9 for step in range(1, 13)) == 9


def test_a_run_that_ended_after_its_epochs_keeps_its_settings(tiny, tmp_path, cli):
    config = runs.write_config(tiny(), tmp_path, **LORA, export="lora")
    assert cli("train", config, "epochs=0.3")[0] == 0
    code, out, _ = cli("train", config, "epochs=0.3", "resume=latest", "optimizer.lr=1", "--dry-run")
    assert code == 0 and json.loads(out)["config"]["optimizer"]["lr"] == 0.02


@pytest.mark.parametrize(("per", "factor"), [("sample", 3), ("frame", 6)])
def test_the_rate_scales_with_the_whole_batch(tiny, tmp_path, per, factor):
    trainer = runs.trainer_of(tiny(), tmp_path, batch_size=3, micro_batch_size=1, optimizer={"lr": 1e-4, "lr_per": per})
    assert take(trainer, 1, 1)[0]["student/lr"] == pytest.approx(factor * 1e-4)


@pytest.mark.parametrize("dialect", ["diffusers", "kohya"])
def test_a_run_starts_where_a_lora_ended(tiny, tmp_path, cli, dialect):
    own = {"attention": "vsa"} if dialect == "diffusers" else {}
    first = runs.trainer_of(tiny(), tmp_path, **own, lora={"rank": 3, "targets": "attn1.*"}, optimizer={"lr": 0.05})
    take(first, 1, 2)
    first.save_loras(2)
    file = first.job.output.lora(2).rename(tmp_path / "first.safetensors")
    if dialect == "kohya":
        assert cli("lora", "convert", file, "-m", tiny(), "--to", dialect, "-o", tmp_path / "k.safetensors")[0] == 0
        file = tmp_path / "k.safetensors"
    second = runs.trainer_of(tiny(), tmp_path, **own, lora={"rank": 2, "alpha": 8, "start": str(file)})
    assert {len(x) for name, x in second.networks["student"].trained.items() if "lora_A" in name} == {2, 3}
    loss = pytest.approx(take(first, 3, 3)[0]["student/loss"], rel=1e-5)
    assert take(second, 3, 3)[0]["student/loss"] == loss


@pytest.mark.parametrize("packed", [False, True])
def test_a_run_starts_from_a_single_file(tiny, tmp_path, packed):
    weights, file = {name: 0.9 * x for name, x in runs.weights(tiny()).items()}, tmp_path / "dit.safetensors"
    if packed:
        tensors = comfy_layer(weights[f"{LAYER}.weight"], "fp8")[0]
        weights |= {f"{LAYER}.{ending}": x for ending, x in tensors.items()}
    save_file(weights, file)
    trainer = runs.trainer_of(tiny(), tmp_path, **LORA, transformer=file, export="lora" if packed else "full")
    assert any(x.dtype == torch.float8_e4m3fn for x in trainer.networks["student"].dit.parameters()) == packed
    take(trainer, 1, 2)
    trainer.export(folder := tmp_path / "export", 2)
    on_the_file = denoise(tiny(), transformer=file, lora=folder / export.LORA)
    assert error(on_the_file, denoise(tiny(), transformer=file)) > 1e-3
    assert packed or error(denoise(folder), on_the_file) < 1e-5


def test_refusals(tiny, tmp_path, cli):
    save_file({"transformer.blocks.0.attn1.to_q.diff": torch.ones(48, 48)}, dense := tmp_path / "dense.safetensors")
    for changes, message in (
        ({"epochs": 2}, "steps or epochs, not both"),
        ({"repeats": [1, 2]}, "each of the 1 sets"),
        ({"held_out": {"rows": 6}}, "nothing to train on"),
        ({"held_out": {}, "method": "dmd2"}, "leave out held_out"),
        ({"trigger": "zq"}, "lack the trigger"),
        ({"lora": {"start": str(dense)}}, "takes plain LoRAs"),
    ):
        with pytest.raises(VcoreError, match=message):
            job_of(tiny(), tmp_path, **changes)
    assert "name a config" in cli("train")[2] and "model is required" in cli("train", "--data", tmp_path, "-o", "x")[2]
