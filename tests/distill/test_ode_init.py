import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

import vcore
from tests.helpers import error
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, open_set, write_rows
from tests.wan.masked import Masked, handle
from vcore_train.encoders import encode_prompts
from vcore_train.prepare import trajectories
from vcore_train.seeds import generator_for

FLAGS = ["--trajectories", "--height", 32, "--width", 48, "--num-frames", 17, "--steps", 4, "--device", "cpu"]
OPTIONS = {"method": "ode-init", "attention_options": {"frames_per_block": 2}}


@pytest.fixture
def prepare(tiny, tmp_path, cli):
    (tmp_path / "prompts.txt").write_text("a ball\na ball\n" + "a red cube bouncing\n" * 4)
    return lambda *flags, model=None: cli(
        "prepare", tmp_path / "prompts.txt", "-m", model or tiny(), "-o", tmp_path / "set", *flags
    )


@torch.no_grad()
def test_each_state_lies_on_the_teachers_path_from_its_own_seed_at_its_timestep(tiny, tmp_path, prepare, monkeypatch):
    monkeypatch.setattr(trajectories, "_MOST_IN_A_BATCH", 3)
    flags = [
        *FLAGS,
        "--timesteps",
        "1000,600,250",
        "--flow-shift",
        5,
        "--guidance-scale",
        3,
        "--negative-prompt",
        "red",
    ]
    assert prepare(*flags, "--seed", 10)[0] == 0
    data, dit, pipe = (
        open_set(tiny(), tmp_path / "set"),
        runs.diffusers_dit(tiny()),
        vcore.Pipeline(tiny(), device="cpu"),
    )
    negative = runs.padded(encode_prompts(pipe.model.trainable(), pipe.runtime, ["red"]))
    sigmas = [5 * t / (1 + 4 * t) for t in (1, 0.75, 0.6, 0.5, 0.25, 0)]
    for index in (0, 1, 3, 5):
        row = data.row(index).tensors
        path = [torch.randn(1, 4, 5, 4, 6, generator=torch.Generator().manual_seed(10 + index))]
        for sigma, following in zip(sigmas, sigmas[1:], strict=False):  # noqa: RUF007
            c, u = (
                dit(path[-1], torch.tensor([1000.0 * sigma]), text).sample for text in (runs.padded([row]), negative)
            )
            path.append(path[-1] + (following - sigma) * (u + 3 * (c - u)))
        assert row["trajectory_timesteps"].tolist() == pytest.approx([1000, 882.353, 625, 0])
        assert error(row["trajectory_latents"], torch.cat([path[step] for step in (0, 2, 4, 5)])) < 1e-4

    last = tmp_path / "set/shard-00001.parquet"
    assert pq.read_table(last)["seed"].to_pylist() == [14, 15]
    last.unlink()
    assert "seed was 10" in prepare(*flags)[2]
    assert "resuming after 4 of 6" in prepare(*flags, "--seed", 10)[2]
    assert open_set(tiny(), tmp_path / "set").fingerprint == data.fingerprint


def test_flags_that_would_have_no_effect_are_refused(tiny, prepare):
    assert "--seed goes with --trajectories" in prepare("--seed", 1)[2]
    assert "leave out --fps" in prepare(*FLAGS, "--fps", 8)[2]
    assert "must fall" in prepare(*FLAGS, "--timesteps", "500,750")[2]
    assert "not distilled" in prepare(*FLAGS, "--model-option", "sampler=dmd")[2]


def test_the_loss_is_that_of_one_masked_pass_over_fastvideos_trajectories_at_their_true_timesteps(tiny, tmp_path):
    sigmas = np.float32([5 * t / (1 + 4 * t) for t in np.linspace(1, 0, 49)])
    after_each_step = floats(1, 48, 4, 5, 4, 6)
    row = fastvideo_row(vae_latent=None, trajectory_latents=after_each_step, trajectory_timesteps=1000 * sigmas[:-1])
    write_rows(tmp_path / "set/rows.parquet", [row])
    trainer = runs.trainer_of(tiny(), tmp_path, method_options={"shift": 5}, batch_size=4, **OPTIONS)
    [loss] = trainer.job.method.losses(trainer.networks, batch := runs.first_batch(trainer))

    dit, states, losses, seen = (
        vcore.load(tiny(), device="cpu").part("dit"),
        torch.tensor(after_each_step[0]),
        [],
        set(),
    )
    for place in range(4):
        drawn = (5 * torch.rand(3, dtype=torch.float64, generator=generator_for(0, "sample", 1, place))).long()
        steps = [[1, 12, 24, 36, 48][drawn[frame // 2]] for frame in range(5)]
        x = torch.stack([states[step - 1, :, frame] for frame, step in enumerate(steps)], 1)[None]
        sigma, context = torch.tensor(sigmas[steps]), dit.context(runs.padded(batch.condition[:1]))
        clean = x - sigma[:, None, None] * dit(x, 1000 * sigma[None], context, handle(Masked(2), 5))
        losses.append((clean - states[-1])[:, :, sigma > 0].square().mean())
        seen |= set(steps)
    assert {1, 48} < seen and loss.value.item() == pytest.approx(torch.stack(losses).mean().item(), rel=1e-5)


def test_every_set_is_checked_before_training(tiny, tmp_path, cli):
    for name, timesteps in (("odd", [1000, 10, 5, 2, 0]), ("usual", [1000, 937.5, 833.3, 625, 0])):
        columns = {"trajectory_latents": floats(5, 4, 2, 4, 6), "trajectory_timesteps": np.float32(timesteps)}
        write_rows(tmp_path / name / "rows.parquet", [fastvideo_row(**columns)])
    config = runs.write_config(tiny(), tmp_path, data=tmp_path / "usual", method_options={"shift": 5}, **OPTIONS)
    assert cli("train", config, "--dry-run")[0] == 0
    assert "odd: the student's" in cli("train", config, f"data=[{tmp_path}/odd, {tmp_path}/usual]", "--dry-run")[2]


def test_a_student_goes_from_trajectories_through_self_forcing_to_a_stream(tiny, tmp_path, prepare, caplog):
    assert prepare(*FLAGS)[0] == 0
    for changes, message in [
        ({"method_options": {"shift": 9}}, "set: the student's timesteps are 1000, 964.29"),
        ({"num_frames": 9}, "leave out num_frames"),
        ({"method": "finetune", "attention_options": {}}, "needs clips"),
        ({"data": tmp_path / "clips"}, "vcore prepare --trajectories"),
    ]:
        with pytest.raises(vcore.VcoreError, match=message):
            runs.trainer_of(tiny(), tmp_path, **OPTIONS | changes)
    start = runs.train(tiny(), tmp_path, steps=12, batch_size=6, **OPTIONS, optimizer={"lr": 0.01})
    losses = [line["student/loss"] for line in runs.metrics(start.parent)]
    assert sum(losses[-3:]) < sum(losses[:3])
    options = {"method": "self-forcing", "method_options": {"student_interval": 1}, "output": tmp_path / "forced"}
    export = runs.train(tiny(), tmp_path, roles={"student": {"model": str(start)}}, steps=1, **options)
    assert "other timesteps" not in caplog.text
    options |= {"method_options": {"shift": 9}, "output": tmp_path / "moved"}
    runs.trainer_of(tiny(), tmp_path, roles={"student": {"model": str(start)}}, **options)
    assert "other timesteps" in caplog.text
    stream = vcore.load(export, device="cpu").stream("a ball", num_frames=29)
    assert stream.settings["attention_options"].items() >= {"frames_per_block": 2, "window": 5}.items()
    assert np.concatenate(list(stream)).shape == (29, 32, 48, 3)
