"""Training with actions."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import yaml

import vcore
from tests.helpers import error, picture
from tests.wan.games import SIZE, save_game
from tests.wan.masked import handle
from vcore.media.write import write_video
from vcore_train.data.columns import to_cells
from vcore_train.data.dataset import Dataset
from vcore_wan.causal.attention import ROLLOUT

SIZES = "--height", 32, "--width", 48, "--num-frames", 17
ACTIONS = np.random.default_rng(0).random((70, 6), np.float32)


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_game(tmp_path_factory.mktemp("teacher"), causal=False)


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    folder, frames = (
        tmp_path_factory.mktemp("clips"),
        np.random.default_rng(0).integers(0, 255, (70, 32, 48, 3), np.uint8),
    )
    for name in "abcd":
        write_video(folder / f"{name}.mp4", [frames], {"num_frames": 70, "fps": 50})
    np.save(folder / "a_action.npy", ACTIONS)
    (folder / "b.actions.txt").write_text("w 0.2s\nd 60\n")
    (folder / "c.actions.txt").write_text("w 5\n")
    return folder


def rows_of(folder, model):
    pipe = vcore.Pipeline(model, device="cpu")
    data = Dataset([folder], pipe.model.trainable(), pipe.runtime)
    return {row.id: row.tensors for row in map(data.row, range(len(data)))}


def train(cli, tmp_path, **config):
    config |= {"output": str(tmp_path / config["method"]), "steps": 2, "device": "cpu", "optimizer": {"lr": 0.01}}
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    code, _, said = cli("train", tmp_path / "train.yaml")
    assert code == 0, said
    return tmp_path / config["method"] / "export"


def test_actions_follow_their_frames_through_resampling_and_cuts(cli, teacher, clips, tmp_path):
    code, _, said = cli(
        "prepare", clips, "-m", teacher, "-o", tmp_path / "set", *SIZES, "--clips", 2, "--device", "cpu"
    )
    rows = rows_of(tmp_path / "set", teacher)
    assert code == 0 and sorted(rows) == ["a.mp4", "a.mp4#2", "b.mp4", "b.mp4#2"]
    assert "no actions" in said and "have 5 rows" in said and "actions.txt: " not in said
    assert np.array_equal(rows["a.mp4#2"]["keyboard_cond"], ACTIONS[34:68:2, :4])
    assert np.allclose(rows["a.mp4"]["mouse_cond"][:16], ACTIONS[:32, 4:].reshape(16, 2, 2).sum(1))
    assert rows["b.mp4"]["keyboard_cond"].argmax(1).tolist() == [0] * 5 + [3] * 12


def test_a_teacher_becomes_a_game_that_can_be_played(cli, teacher, clips, tmp_path):
    (table := tmp_path / "list.csv").write_text(
        f"video,caption,action_path\n{clips / 'd.mp4'},,{clips / 'a_action.npy'}\n"
    )
    flags = "--trajectories", "--steps", 2, "--device", "cpu"
    code, _, said = cli("prepare", table, "-m", teacher, "-o", data := tmp_path / "set", *SIZES, *flags)
    assert code == 0, said
    common = {"model": str(teacher), "data": str(data)}
    start = train(cli, tmp_path, method="ode-init", **common)
    roles = {"student": {"model": str(start)}}
    student = train(cli, tmp_path, method="self-forcing", method_options={"student_interval": 1}, roles=roles, **common)
    pipes = [vcore.load(folder, device="cpu") for folder in (teacher, start, student)]
    assert next(pipes[2].stream(image=picture(), endless=True)).shape == (1, 32, 48, 3)
    first, second, third = (pipe.part("dit").blocks[0].keyboard.embed[0].weight for pipe in pipes)
    assert not torch.equal(first, second) and not torch.equal(second, third)


def random_row(frames=17):
    shapes = {"vae_latent": (16, 5, 4, 6), "first_frame_latent": (16, 5, 4, 6), "clip_feature": (5, 24)}
    return {
        name: torch.randn(x) for name, x in {**shapes, "keyboard_cond": (frames, 4), "mouse_cond": (frames, 2)}.items()
    }


def test_fastvideos_rows_are_trained_on_as_they_are(cli, teacher, tmp_path):
    for frames in (17, 16):
        cells = {key: x for name, tensor in random_row(frames).items() for key, x in to_cells(name, tensor).items()}
        pq.write_table(pa.Table.from_pylist([{"id": "a", **cells}]), tmp_path / f"{frames}.parquet")
    export = train(cli, tmp_path, method="finetune", model=str(teacher), data=str(tmp_path / "17.parquet"), lora=True)
    settings = {
        "image": picture(),
        "actions": ACTIONS[:5],
        "seed": 0,
        "sampler": "euler",
        "num_inference_steps": 1,
        **SIZE,
    }
    merged, base = (vcore.load(folder, device="cpu") for folder in (export, teacher))
    before = base.denoise(**settings)
    base.set_lora(export / "pytorch_lora_weights.safetensors")
    assert (
        error(base.denoise(**settings), merged.denoise(**settings)) < 1e-5 < error(before, merged.denoise(**settings))
    )
    with pytest.raises(vcore.VcoreError, match="a row for each of the 17 frames"):
        rows_of(tmp_path / "16.parquet", teacher)


@torch.no_grad()
def test_a_rollout_reads_each_blocks_own_actions_and_picture(teacher):
    pipe = vcore.load(teacher, device="cpu", attention="causal", attention_options={"frames_per_block": 2, "window": 3})
    row, backend, state = random_row(), pipe.attention[1], {ROLLOUT: True}

    def velocity(run, state):
        latents, attention = (
            row["vae_latent"][None, :, run.start : run.stop],
            handle(backend, len(run), run.start, state),
        )
        return pipe.model.trainable().velocity(pipe.part("dit"), latents, torch.ones(1), [row], lambda _: attention)

    parts = [velocity(run, state) for run in backend.options.blocks(5)]
    assert error(torch.cat(parts, 2), velocity(range(5), {})) < 1e-5
