"""Both of Wan2.2's experts in one run. The tiny model's boundary is at 800."""

import pytest
import torch

import vcore
from tests.helpers import as_flags, error
from tests.train import runs
from tests.train.sets import open_set
from vcore.cli import main
from vcore.training import Batch
from vcore_train.encoders import load_encoders

FOLDERS = ("transformer", "transformer_2")
STEPS = {"timesteps": [1000, 900, 700, 300], "warp": False}
CAUSAL = {"attention_options": {"frames_per_block": 1}}
METHODS = {
    "finetune": {},
    "dmd2": {"method_options": STEPS | {"student_interval": 1}, "lora": {"rank": 2}},
    "self-forcing": {"method_options": STEPS | {"student_interval": 1}, **CAUSAL},
}
ODE_INIT = {"method": "ode-init", "method_options": {"shift": 3}, **CAUSAL}
TRAJECTORY = {"height": 32, "width": 48, "num_frames": 9, "flow_shift": 3, "guidance_scale": 2}


def write_trajectories(model, folder):
    (prompts := folder.with_suffix(".txt")).write_text("a ball\na red cube\n")
    flags = as_flags(TRAJECTORY | {"steps": 4, "device": "cpu"})
    main(["prepare", str(prompts), "-m", str(model), "-o", str(folder), "--trajectories", *flags])
    return folder


def spied(trainer, steps):
    """The timesteps that each network is called at."""
    seen = {name: [] for name in trainer.networks}

    def spy(name):
        def network(x, timesteps, condition):
            seen[name] += (timesteps["video"] if isinstance(timesteps, dict) else timesteps).flatten().tolist()
            return x

        return network

    for [batch] in trainer.batches.of(range(1, steps + 1)):
        list(trainer.job.method.losses({name: spy(name) for name in seen}, batch))
    return seen


@pytest.mark.parametrize("method", ["finetune", "dmd2"])
def test_every_network_is_called_at_its_own_timesteps(tiny, tmp_path, method):
    trainer = runs.trainer_of(tiny("t2v-experts"), tmp_path, method=method, batch_size=8, **METHODS[method])
    for name, timesteps in spied(trainer, 12).items():
        assert max(timesteps) < 800 if name.endswith("_2") else min(timesteps) >= 800, name


@pytest.mark.parametrize("method", METHODS)
def test_both_are_trained_and_resume_exactly(tiny, tmp_path, method):
    base, options = tiny("t2v-experts"), METHODS[method] | {"method": method, "ema": {"decay": 0.5}}
    whole = runs.train(base, tmp_path, steps=4, output=tmp_path / "whole", checkpoints={"every": 2}, **options)
    resumed = runs.train(base, tmp_path, steps=4, resume=tmp_path / "whole/checkpoints/step-000002", **options)
    for folder in FOLDERS:
        assert runs.same(runs.weights(whole, folder), runs.weights(resumed, folder))
        assert not runs.same(runs.weights(whole, folder), runs.weights(base, folder))
    if "lora" in options:
        loras = sorted(whole.glob("pytorch_lora_weights*.safetensors"))
        merged = vcore.Pipeline(whole, device="cpu").denoise("a ball", seed=0)
        assert error(vcore.Pipeline(base, device="cpu", lora=loras).denoise("a ball", seed=0), merged) < 1e-4


@pytest.mark.parametrize("method", ["dmd2", "self-forcing"])
def test_the_export_samples_as_the_rollout_does(tiny, tmp_path, monkeypatch, method):
    trainer = runs.trainer_of(tiny("t2v-experts"), tmp_path, method=method, **METHODS[method])
    trainer.export(export := tmp_path / "export", 0)
    pipe, batch, trainable = vcore.Pipeline(export, device="cpu"), runs.first_batch(trainer), trainer.job.trainable
    encoders = load_encoders(trainable, pipe.runtime, trainable.text_parts)
    batch.condition[0].update(trainable.encode_text("a ball", encoders))
    # One value serves as all noise, since the two draw in different orders.
    monkeypatch.setattr(Batch, "noise", lambda _: torch.full((1, *batch.shape), 0.7))
    monkeypatch.setattr(torch.Tensor, "normal_", lambda x, **_: x.fill_(0.7))
    monkeypatch.setattr(torch, "randn", lambda shape, **_: torch.full(shape, 0.7))
    expected = pipe.denoise("a ball", height=8 * batch.shape[2], width=8 * batch.shape[3])
    monkeypatch.setattr(torch, "randint", lambda _, shape, **__: torch.full(shape, 3))
    name, sample = trainer.job.method.sample(trainer.networks, batch)
    assert name == "student_2" and error(sample["video"], expected) < 1e-5


def test_two_experts_teach_one_dit(tiny, tmp_path):
    teacher = tiny("t2v-experts")
    options = {"method": "dmd2", "method_options": {"student_interval": 1}, "batch_size": 4}
    seen = spied(runs.trainer_of(tiny(), tmp_path, roles={"teacher": {"model": str(teacher)}}, **options), 8)
    assert seen.keys() == {"student", "teacher", "teacher_2", "critic"}
    assert max(seen["teacher_2"]) < 800 <= min(seen["teacher"]) and min(seen["critic"]) < 800 < max(seen["critic"])


def test_ode_init_follows_both_teachers(tiny, tmp_path):
    write_trajectories(base := tiny("t2v-experts"), tmp_path / "set")
    expected = vcore.Pipeline(base, device="cpu").denoise(
        "a ball", seed=0, sampler="euler", num_inference_steps=4, **TRAJECTORY
    )
    assert error(open_set(base, tmp_path / "set").row(0).tensors["trajectory_latents"][-1:], expected) < 1e-4
    options = ODE_INIT | {"batch_size": 4}
    seen = spied(runs.trainer_of(base, tmp_path, **options), 3)
    assert {name: set(own) for name, own in seen.items()} == {"student": {1000, 900, 0}, "student_2": {750, 500, 0}}
    whole = runs.train(base, tmp_path, output=tmp_path / "whole", checkpoints={"every": 1}, **options)
    resumed = runs.train(base, tmp_path, resume=tmp_path / "whole/checkpoints/step-000001", **options)
    assert all(runs.same(runs.weights(whole, folder), runs.weights(resumed, folder)) for folder in FOLDERS)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"method": "dmd2", "method_options": {"timesteps": [1000]}}, "is for the expert from 800 down to 0"),
        ({"method": "self-forcing", "method_options": STEPS | {"exit_step": "last"}}, "must be clip"),
    ],
    ids=["an expert without a step", "exit_step"],
)
def test_what_cannot_work_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(vcore.VcoreError, match=message):
        runs.trainer_of(tiny("t2v-experts"), tmp_path, **changes)
