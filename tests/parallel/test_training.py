import pytest
import torch
from safetensors.torch import load_file

from tests.helpers import error
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, open_set, write_rows
from vcore.media.read import read_frames
from vcore_train.export import LORA

# A large eps keeps Adam from blowing up the rounding of gradients that are all but zero.
COMMON = {"steps": 3, "batch_size": 4, "caption_dropout": 0.3, "ema": {}, "optimizer": {"lr": 0.01, "eps": 1e-3}}
DMD2 = {"method": "dmd2", "method_options": {"student_interval": 2}, "attention": "vsa"}
SELF_FORCING = {
    "method": "self-forcing",
    "method_options": {"student_interval": 2, "timesteps": [1000, 500], "exit_step": "block"},
    "attention_options": {"frames_per_block": 1},
    "steps": 2,
}
SPLITS = {
    2: {"data": {"micro_batch_size": 1}, "sequence": {"sp_size": 2}},
    4: {"hybrid": {"sp_size": 2, "shard_size": 2}},
}


def assert_states_match(ours, theirs, tolerance=1e-4):
    """Adam's first moment is the running mean of the gradients."""
    assert ours.keys() == theirs.keys()
    for kind in {name.rpartition("/")[0] for name in ours}:
        first, second = (
            torch.cat([x.flatten() for name, x in state.items() if name.startswith(f"{kind}/")])
            for state in (ours, theirs)
        )
        assert error(first, second) <= tolerance / (100 if kind.endswith(("weight", "ema")) else 1), kind


def test_losses_gradients_and_weights_equal_one_ranks(tiny, hunyuan, tmp_path):
    runs.random_set(tmp_path / "set")
    rows = [
        fastvideo_row(n, vae_latent=floats(4, 1, 2, 14, seed=n), text_embedding=floats(3 + n, 32)) for n in range(4)
    ]
    write_rows(tmp_path / "hunyuan/set/rows.parquet", rows)
    cases = {
        "finetune": (tiny(), tmp_path, COMMON),
        "dmd2": (tiny(), tmp_path, COMMON | DMD2),
        "self-forcing": (tiny(), tmp_path, COMMON | SELF_FORCING),
        "lora": (hunyuan, tmp_path / "hunyuan", COMMON | {"lora": {"rank": 2}, "attention": "vsa", "steps": 2}),
    }
    expected = work.train(cases)
    for count, splits in SPLITS.items():
        split_cases = {
            (name, split): (*case[:2], case[2] | splits[split]) for name, case in cases.items() for split in splits
        }
        if count == 4:
            split_cases["finetune", "a rank without heads"] = (tiny(), tmp_path, COMMON | {"sp_size": 4})
        for (name, split), (figures, state, own) in on_ranks(count, work.train, split_cases)[-1].items():
            assert figures == [pytest.approx(step, rel=1e-4) for step in expected[name][0]], (name, split)
            assert_states_match(state, expected[name][1])
            assert name == "lora" or own < 0.8 * expected[name][2]


def test_two_ranks_export_validate_and_save_for_one_or_three(tiny, tmp_path):
    runs.random_set(tmp_path / "set")
    options = COMMON | DMD2 | {"steps": 2, "batch_size": 6, "validation": {"prompts": ["a ball", "a cube"], "every": 1}}
    [export, _] = on_ranks(2, work.train_and_export, tiny(), tmp_path, options)
    alone = runs.train(tiny(), tmp_path, output=tmp_path / "alone", **options)
    ours, theirs = runs.weights(export), runs.weights(alone)
    assert ours.keys() == theirs.keys() and max((ours[name] - theirs[name]).abs().max() for name in ours) < 1e-5
    for name in ("step-000001/001.mp4", "step-000002/000.mp4"):
        first, second = (next(read_frames(run.parent / "validation" / name)).astype(float) for run in (export, alone))
        assert abs(first - second).mean() < 3

    later = options | {"steps": 3, "output": tmp_path / "later"}
    saved, unsplit = (run.parent / "checkpoints/step-000002" for run in (export, alone))
    assert len(list(saved.glob("*.distcp"))) == 2
    (one, figures), (three, same_figures) = (
        work.resume(tiny(), tmp_path, saved, later),
        on_ranks(3, work.resume, tiny(), tmp_path, saved, later)[2],
    )
    assert runs.same(one, three) and figures == pytest.approx(same_figures, rel=1e-4)
    assert_states_match(one, work.resume(tiny(), tmp_path, unsplit, later)[0])


def test_two_ranks_write_the_lora_and_gates_that_one_does(tiny, tmp_path):
    runs.random_set(tmp_path / "set")
    options = COMMON | {"steps": 2, "lora": {"rank": 2}, "attention": "vsa"}
    [export, _] = on_ranks(2, work.train_and_export, tiny(), tmp_path, options)
    alone = runs.train(tiny(), tmp_path, output=tmp_path / "alone", **options)
    ours, theirs = (load_file(folder / LORA) for folder in (export, alone))
    assert ours.keys() == theirs.keys() and "transformer.blocks.0.to_gate_compress.weight" in ours
    assert max((ours[name] - theirs[name]).abs().max() for name in ours) < 1e-5


def test_ranks_prepare_the_set_that_one_does(tiny, tmp_path, cli):
    (tmp_path / "prompts.txt").write_text("".join(f"ball {number}\n" for number in range(260)))
    command = "prepare", tmp_path / "prompts.txt", "-m", tiny(), "--device", "cpu", "-o"
    assert on_ranks(2, work.command, *command, tmp_path / "two", check=False) == [0, 0]
    assert cli(*command, tmp_path / "one")[0] == 0
    assert open_set(tiny(), tmp_path / "two").fingerprint == open_set(tiny(), tmp_path / "one").fingerprint


def test_a_batch_that_the_ranks_cannot_share_is_refused(tiny, tmp_path, cli):
    config = runs.write_config(tiny(), tmp_path, batch_size=3)
    assert '"samples": 3,\n    "tokens": 2' in cli("train", config, "--num-gpus", 6, "--dry-run")[1]
    assert "a multiple of 2" in cli("train", config, "--num-gpus", 4, "--sp-size", 2, "--dry-run")[2]
    assert "must divide" in cli("train", config, "--num-gpus", 4, "shard_size=3", "--dry-run")[2]
    assert "no tensor parallelism" in cli("train", config, "--tp-size", 2)[2]
