import json
import os
import pickle
import shutil
import signal
import sys
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vcore
from tests.helpers import edit_json, error
from tests.parallel.ranks import on_ranks
from tests.train import runs
from vcore_train import checkpoints
from vcore_train.config import Optimizer
from vcore_train.optimiser import learning_rate
from vcore_train.order import Order
from vcore_train.trainer import Trainer

EVERYTHING = {
    "batch_size": 2,
    "caption_dropout": 0.3,
    "ema": {"decay": 0.7, "start": 2},
    "optimizer": {"lr": 1e-3, "schedule": "cosine", "warmup_steps": 2},
    "attention": "vsa",
    "sparsity_schedule": {"rate": 0.3, "interval": 3},
}
METHODS = {
    "finetune": {},
    "lora": {"lora": {"rank": 2}},
    "dmd2": {"method": "dmd2", "method_options": {"student_interval": 2}},
}


def stored_state(model, folder, path, **changes):
    checkpoints.load(path, state := runs.trainer_of(model, folder, overwrite=True, **changes).state())
    return state


def losses(output):
    return [{name: x for name, x in line.items() if name == "step" or "/" in name} for line in runs.metrics(output)]


@pytest.mark.parametrize("method", METHODS)
def test_ten_steps_equal_five_a_sigterm_and_five_more(tiny, tmp_path, monkeypatch, cli, method):
    options = EVERYTHING | METHODS[method] | {"steps": 10}
    whole = runs.train(tiny(), tmp_path, output=tmp_path / "whole", **options).parent
    config, out = runs.write_config(tiny(), tmp_path, **options), tmp_path / "out"
    runs.after_step(monkeypatch, 5, lambda _: os.kill(os.getpid(), signal.SIGTERM))
    code, _, err = cli("train", config, "resume=latest")
    assert code == 143 and "stopped after step 5" in err and not (out / "export").exists()
    assert cli("train", out / "resolved.yaml", "resume=latest")[:2] == (0, f"{out / 'export'}\n")
    assert runs.same(runs.weights(out / "export"), runs.weights(whole / "export")) and losses(out) == losses(whole)
    states = [stored_state(tiny(), tmp_path, run / "checkpoints/step-000010", **options) for run in (out, whole)]
    assert runs.same(*states) and {name.split("/")[1] for name in states[0]} >= {"weight", "exp_avg_sq", "ema"}


@pytest.mark.parametrize("method", METHODS)
def test_how_a_batch_is_split_changes_nothing_but_rounding(tiny, tmp_path, method):
    options = EVERYTHING | METHODS[method] | {"steps": 4, "batch_size": 4}
    outputs = [
        runs.train(tiny(), tmp_path, output=tmp_path / str(n), micro_batch_size=n, **options).parent for n in (1, 4)
    ]
    for ours, theirs in zip(*map(losses, outputs), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-4)


def test_a_sigterm_cuts_validation_short_but_not_the_export(tiny, tmp_path, monkeypatch):
    real, out = Trainer.export, tmp_path / "out"
    monkeypatch.setattr(Trainer, "export", lambda *x, **y: os.kill(os.getpid(), signal.SIGTERM) or real(*x, **y))
    options = {"checkpoints": {"every": 0}, "validation": {"prompts": ["a ball"], "every": 1}, "resume": "latest"}
    for exported in (False, True):
        with pytest.raises(SystemExit, match="143"):
            runs.train(tiny(), tmp_path, **options)
        assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-000001"]
        assert (out / "export/vcore.json").exists() == exported and not any(out.rglob("*.mp4"))


def test_a_method_written_for_the_first_interface_trains(tiny, tmp_path, install):
    source = """
        import torch
        from vcore.training import Loss, Role, TrainingMethod

        class Imitate(TrainingMethod):
            def roles(self):
                return {"frozen": Role(False), "mine": Role(True, True)}
            def losses(self, networks, batch):
                noise = torch.stack([torch.randn(batch.latents.shape[1:], generator=g) for g in batch.generators])
                ours, theirs = (networks[x](noise, torch.tensor([500, 900]), batch.condition) for x in self.roles())
                yield Loss("mine", (ours - 2 * theirs).square().mean(), {"size": ours.abs().mean()})

        vcore_training_methods = hookimpl(lambda: [Component("imitate", "imitate:Imitate")])
    """
    install("imitate", source)
    export = runs.train(tiny(), tmp_path, method="imitate", batch_size=2)
    assert not runs.same(runs.weights(export), runs.weights(tiny())) and "mine/size" in runs.metrics(export.parent)[0]


def test_a_kill_during_saving_falls_back_to_the_last_whole_checkpoint(tiny, tmp_path, caplog):
    options, saved = {"steps": 4, "checkpoints": {"every": 1, "keep": 1}}, tmp_path / "out/checkpoints"
    expected = runs.weights(runs.train(tiny(), tmp_path, output=tmp_path / "whole", **options))
    assert on_ranks(1, runs.train_until_killed_saving, tiny(), tmp_path, options, check=False) == [-signal.SIGKILL]
    assert sorted(path.name[-6:] for path in saved.iterdir()) == ["000002", "artial"]
    actual = runs.weights(runs.train(tiny(), tmp_path, resume="latest", **options))
    assert max(error(actual[name], expected[name]) for name in expected) < 1e-4
    assert [path.name for path in saved.iterdir()] == ["step-000004"]
    assert [line["step"] for line in runs.metrics(tmp_path / "out")] == [1, 2, 3, 4]


def test_damaged_and_foreign_checkpoints(tiny, tmp_path, caplog):
    options, saved = {"steps": 2, "checkpoints": {"every": 1}, "resume": "latest"}, tmp_path / "out/checkpoints"
    expected = runs.weights(runs.train(tiny(), tmp_path, **options))
    os.truncate(next(saved.glob("*2/*.distcp")), 1000)
    assert runs.same(runs.weights(runs.train(tiny(), tmp_path, **options)), expected) and "cut short" in caplog.text
    for changes, message in (
        ({"seed": 1, "batch_size": 2}, "another seed, batch_size"),
        ({"data": runs.random_set(tmp_path / "other", 5)}, "another data"),
        ({"steps": 1}, "past the last step"),
        ({"resume": tmp_path, "output": tmp_path / "new"}, "not a checkpoint"),
    ):
        with pytest.raises(vcore.VcoreError, match=message):
            runs.train(tiny(), tmp_path, **options | changes)
    edit_json(saved / "step-000002/state.json", version=3)
    with pytest.raises(vcore.VcoreError, match="version 3"):
        runs.train(tiny(), tmp_path, **options)

    class Code:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (saved / "step-000001/.metadata").write_bytes(pickle.dumps(Code()))
    with pytest.raises(vcore.VcoreError, match="mkdir, which a checkpoint has no use for"):
        runs.train(tiny(), tmp_path, resume=saved / "step-000001", output=tmp_path / "new")
    assert not (tmp_path / "ran").exists()


def test_version_1_checkpoints_keep_their_tensor_names(tiny, tmp_path):
    """Renaming a DiT's parameters needs a new version and a migration."""
    names = runs.trainer_of(tiny(), tmp_path).state()
    block = {name.split(".")[2] for name in names if name.startswith("student/exp_avg/blocks.1.")}
    assert (
        " ".join(sorted(block)) == "cross_norm cross_out cross_q cross_q_norm ffn k_norm modulation out q_norm qkv text"
    )
    assert {"student/weight/patch.weight", "student/step/time_modulation.bias", "student/exp_avg_sq/head.bias"} < {
        *names
    }


def test_a_non_finite_loss_stops_the_run_before_a_checkpoint(tiny, tmp_path, monkeypatch):
    runs.after_step(monkeypatch, 1, lambda trainer: trainer.batches._cache[0]["text_embedding"].fill_(torch.nan))
    runs.write_rows(tmp_path / "set/rows.parquet", [runs.fastvideo_row()])
    with pytest.raises(vcore.VcoreError, match="in step 2 the student's loss is nan"):
        runs.train(tiny(), tmp_path, steps=3, checkpoints={"every": 1})
    assert [path.name for path in (tmp_path / "out/checkpoints").iterdir()] == ["step-000001"]


def test_an_update_is_adamw_with_clipping_and_the_ema_follows_it(tiny, tmp_path):
    optimizer = {"lr": 0.01, "betas": [0.5, 0.9], "weight_decay": 0.1, "clip": 0.05}
    trainer = runs.trainer_of(tiny(), tmp_path, optimizer=optimizer, ema={"decay": 0.75, "start": 1}, steps=3)
    twin = runs.trainer_of(tiny(), tmp_path)
    parameters = twin.networks["student"].trained
    adam = torch.optim.AdamW(parameters.values(), 0.01, (0.5, 0.9), weight_decay=0.1)
    for step in (1, 2, 3):
        figures = trainer.step([runs.first_batch(trainer, step)])
        next(twin.job.method.losses(twin.networks, runs.first_batch(twin, step))).value.backward()
        assert figures["student/grad_norm"] == pytest.approx(
            torch.nn.utils.clip_grad_norm_(parameters.values(), 0.05).item(), 1e-4
        )
        adam.step(), adam.zero_grad()
        weight = parameters["head.weight"].detach().clone()
        average = weight if step == 1 else 0.75 * average + 0.25 * weight  # noqa: F821
    assert error(trainer.networks["student"].trained["head.weight"], weight) < 1e-5
    assert error(trainer.optimisers["student"].result["head.weight"], average) < 1e-5


def test_schedules():
    def rates(**options):
        return [learning_rate(Optimizer(lr=1, **options), step, 6) for step in range(1, 7)]

    assert rates(warmup_steps=4) == [0.25, 0.5, 0.75, 1, 1, 1]
    assert rates(schedule="linear", warmup_steps=2, final_lr_ratio=0.2) == pytest.approx([0.5, 1, 1, 0.8, 0.6, 0.4])
    assert rates(schedule="cosine")[::2] == pytest.approx([1, 0.75, 0.25])


def test_captions_drop_anew_at_each_step_for_the_empty_prompt(tiny, tmp_path):
    runs.write_rows(tmp_path / "set/rows.parquet", [runs.fastvideo_row()])
    trainer = runs.trainer_of(tiny(), tmp_path, caption_dropout=0.25, steps=200)
    texts = [batch.condition[0]["text_embedding"] for [batch] in trainer.batches.of(range(1, 201))]
    dropped = [text for text in texts if len(text) != 3]
    empty = vcore.Pipeline(tiny(), device="cpu").part("text_encoder")(torch.tensor([[1]]))[0]
    assert 30 < len(dropped) < 70 and torch.equal(dropped[0], empty)


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.integers(1, 5), st.integers(0, 9))
def test_an_epoch_takes_every_row_in_batches_of_one_shape(keys, size, seed):
    order = Order(keys, size, seed)
    batches = [order.rows(step) for step in range(order.steps_an_epoch + 1, 2 * order.steps_an_epoch + 1)]
    counts = Counter(row for batch in batches for row in batch)
    assert all(len(batch) == size and len({keys[row] for row in batch}) == 1 for batch in batches)
    assert len(counts) == len(keys) and counts.total() - len(keys) < size * len(set(keys))
    assert Order(keys, size, seed).rows(2 * order.steps_an_epoch) == batches[-1]


def test_an_earlier_run_and_other_files_are_never_replaced_unasked(tiny, tmp_path):
    export = runs.train(tiny(), tmp_path, steps=1)
    (notes := tmp_path / "out/notes.txt").write_text("mine")
    with pytest.raises(vcore.VcoreError, match="holds an earlier run"):
        runs.train(tiny(), tmp_path)
    with pytest.raises(vcore.VcoreError, match="export, which it reads"):
        runs.train(export, tmp_path, overwrite=True)
    with (
        runs.trainer_of(tiny(), tmp_path, overwrite=True).job.output.locked(),
        pytest.raises(vcore.VcoreError, match="another run"),
    ):
        runs.train(tiny(), tmp_path, overwrite=True)
    shutil.copytree(tmp_path / "out/checkpoints/step-000001", tmp_path / "out/checkpoints/best")
    runs.train(tiny(), tmp_path, overwrite=True)
    assert notes.exists() and {path.name for path in (tmp_path / "out/checkpoints").iterdir()} == {
        "best",
        "step-000002",
    }
    with pytest.raises(vcore.VcoreError, match="the model's own folder"):
        runs.train(export, tmp_path, output=export)
    (tmp_path / "foreign/checkpoints").mkdir(parents=True)
    with pytest.raises(vcore.VcoreError, match="not from `vcore train`"):
        runs.train(tiny(), tmp_path, output=tmp_path / "foreign", overwrite=True)


def test_trackers_get_the_figures_of_the_jsonl_file(tiny, tmp_path, monkeypatch):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from vcore_train import logs

    monkeypatch.setattr(logs, "find_spec", lambda name: name != "wandb")
    with pytest.raises(vcore.VcoreError, match="pip install wandb"):
        runs.train(tiny(), tmp_path, wandb_project="mine")
    sent = []
    run = SimpleNamespace(
        log=lambda figures, step: sent.append({"step": step, **figures}), finish=lambda: sent.append(0)
    )
    monkeypatch.setitem(
        sys.modules, "wandb", SimpleNamespace(init=lambda **settings: json.dumps(settings["config"]) and run)
    )
    monkeypatch.setattr(logs, "find_spec", lambda name: True)
    runs.train(tiny(), tmp_path, wandb_project="mine", tensorboard=True)
    lines = runs.metrics(tmp_path / "out")
    assert sent == [*lines, 0] and {"student/grad_norm", "step_seconds", "peak_memory_gib"} < lines[0].keys()
    scalars = EventAccumulator(str(tmp_path / "out/tensorboard")).Reload().Scalars("student/loss")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(x["step"], x["student/loss"]) for x in lines]
