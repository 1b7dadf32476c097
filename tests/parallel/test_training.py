import pytest
import torch
from safetensors.torch import load_file

from tests.distill.sound import tone, write_clip
from tests.helpers import error
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, noise, open_set, write_rows
from tests.train.test_games import random_row
from vcore.cli import main
from vcore.media.read import read_frames
from vcore_train.export import LORA

# A large eps keeps Adam from blowing up the rounding of gradients that are all but zero.
COMMON = {"steps": 2, "batch_size": 4, "caption_dropout": 0.3, "ema": {}, "optimizer": {"lr": 0.01, "eps": 1e-3}}
DMD2 = {"method": "dmd2", "method_options": {"student_interval": 2}, "attention": "vsa"}
SELF_FORCING = {
    "method": "self-forcing",
    "method_options": {"student_interval": 2, "timesteps": [1000, 500], "exit_step": "block"},
    "attention_options": {"frames_per_block": 1},
}
METHODS = ("finetune", "dmd2", "self-forcing", "lora")
KEEPING = {"activation_checkpointing": "none"}  # Quicker. The other splits recompute.
# By the number of ranks: each split, and its cases if not all.
SPLITS = {
    2: {
        "data": ({"micro_batch_size": 1} | KEEPING, METHODS),
        "heads": ({"tp_size": 2}, None),
    },
    4: {
        "hybrid": ({"sp_size": 2, "shard_size": 2}, METHODS),
        "a rank without heads": ({"sp_size": 4}, ["finetune"]),
        "heads and tokens": ({"tp_size": 2, "sp_size": 2} | KEEPING, ["lora", "stepvideo", "minimax", "ltx2", "game"]),
        "heads and copies": ({"tp_size": 2, "shard_size": 1} | KEEPING, ["finetune"]),
    },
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


EXPORTED = COMMON | DMD2 | {"batch_size": 6, "validation": {"prompts": ["a ball", "a cube"], "every": 1}}
LORA_AND_GATES = COMMON | {"lora": {"rank": 2}, "attention": "vsa"}
BRIEF = COMMON | {"batch_size": 1, "caption_dropout": 0}
ROWS = {
    "hunyuan": {"vae_latent": (4, 1, 2, 14), "text_embedding": (3, 32)},
    "demo": {"vae_latent": (16, 1, 2, 4), "text_embedding": (3, 64)},
    "stepvideo": {"vae_latent": (4, 1, 2, 3), "text_embedding": (3, 48), "clip_embedding": (77, 16)},
    "minimax": {"vae_latent": (4, 7, 2, 2), "text_embedding": (3, 16), "audio_latent": (2, 6, 37)},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    runs.random_set((folder := tmp_path_factory.mktemp("runs")) / "set")
    return folder


@pytest.fixture(scope="module")
def cases(tiny, hunyuan, stepvideo, minimax, ltx2, game, folder):
    """Every method on Wan, and then the other families."""
    for family, shapes in ROWS.items():
        arrays = [{name: floats(*shape, seed=n) for name, shape in shapes.items()} for n in range(4)]
        for n, row in enumerate(arrays):
            row["text_embedding"] = floats(3 + n, shapes["text_embedding"][1])
        write_rows(
            folder / family / "set/rows.parquet", [fastvideo_row(n, **x, fps=24.0) for n, x in enumerate(arrays)]
        )
    write_clip(folder / "clips/a.mp4", noise(9, 32, 64), tone(9 / 24))
    (folder / "clips/a.txt").write_text("a ball")
    flags = "--height", 32, "--width", 64, "--num-frames", 9, "--device", "cpu"
    main(list(map(str, ["prepare", folder / "clips", "-m", ltx2, "-o", folder / "ltx2/set", *flags])))
    played = {name: x.numpy() for name, x in random_row().items()}
    write_rows(folder / "game/set/rows.parquet", [fastvideo_row(**played, text_embedding=None)])
    return {
        "finetune": (tiny(), folder, COMMON),
        "dmd2": (tiny(), folder, COMMON | DMD2),
        "self-forcing": (tiny(), folder, COMMON | SELF_FORCING),
        "lora": (hunyuan, folder / "hunyuan", LORA_AND_GATES),
        **{
            name: (model, folder / name, BRIEF)
            for name, model in {"hunyuan": hunyuan, "stepvideo": stepvideo, "minimax": minimax, "ltx2": ltx2}.items()
        },
        "low bits": (
            "demo",
            folder / "demo",
            BRIEF | {"lora": {"rank": 2}, "quantize_base": "fp8", "streamed_blocks": 2},
        ),
        "game": (game, folder / "game", BRIEF),
    }


@pytest.fixture(scope="module")
def alone(tiny, folder):
    return runs.train(tiny(), folder, output=folder / "alone", **EXPORTED)


@pytest.fixture(scope="module")
def found(tiny, cases, folder):
    """What the last of 2 and of 4 ranks finds. The later launch resumes what the earlier one saved."""

    def training(count):
        pairs = [(name, split) for split, (_, names) in SPLITS[count].items() for name in names or cases]
        return work.train, {(name, x): (*cases[name][:2], cases[name][2] | SPLITS[count][x][0]) for name, x in pairs}

    def exporting(options, name, **split):
        return work.train_and_export, tiny(), folder, options | split | {"output": folder / name}

    def resuming(name, **split):
        return work.resume, tiny(), folder, folder / name / "checkpoints/step-000002", later(folder) | split

    two = {"training": training(2), "two": exporting(EXPORTED, "two"), "heads": exporting(EXPORTED, "heads", tp_size=2)}
    two |= {"lora": exporting(LORA_AND_GATES, "lora"), "lora heads": exporting(LORA_AND_GATES, "lh", tp_size=2)}
    four = {"training": training(4), "two": resuming("two", tp_size=2), "heads": resuming("heads")}
    four |= {"both": exporting(EXPORTED, "both", tp_size=2, validation=None)}
    return {count: on_ranks(count, work.each, jobs, seconds=600)[-1] for count, jobs in ((2, two), (4, four))}


def later(folder):
    return EXPORTED | {"steps": 3, "output": folder / "later"}


def test_losses_gradients_and_weights_equal_one_ranks(cases, found):
    expected = work.train(cases)
    for (name, split), (figures, state, own) in (found[2]["training"] | found[4]["training"]).items():
        if name == "low bits":  # A slice has scales of its own.
            assert figures == [pytest.approx(step, rel=0.1) for step in expected[name][0]]
            assert_states_match(
                *({n: x for n, x in s.items() if "/exp_avg/" in n} for s in (state, expected[name][1])), 0.2
            )
            continue
        assert figures == [pytest.approx(step, rel=1e-4) for step in expected[name][0]], (name, split)
        assert_states_match(state, expected[name][1])
        assert name == "lora" or own < 0.85 * expected[name][2], (name, split)


def test_ranks_export_and_validate_as_one_does(found, alone):
    theirs = runs.weights(alone)
    for export in (found[2]["two"], found[2]["heads"], found[4]["both"]):
        ours = runs.weights(export)
        assert ours.keys() == theirs.keys() and max((ours[name] - theirs[name]).abs().max() for name in ours) < 1e-5
    for export in (found[2]["two"], found[2]["heads"]):
        for name in ("step-000001/001.mp4", "step-000002/000.mp4"):
            videos = (next(read_frames(run.parent / "validation" / name)).astype(float) for run in (export, alone))
            assert abs(next(videos) - next(videos)).mean() < 3


def test_a_checkpoint_resumes_under_another_split(tiny, folder, found, alone):
    def on_one(name):
        return work.resume(tiny(), folder, folder / name / "checkpoints/step-000002", later(folder))

    assert len(list(folder.glob("two/checkpoints/step-000002/*.distcp"))) == 2
    unsplit, states = on_one("alone")[0], {name: on_one(name) for name in ("two", "heads", "both")}
    for state, _ in states.values():
        assert_states_match(state, unsplit)
    for resumed, saved in (("two", "two"), ("heads", "heads")):
        (state, figures), (expected, same_figures) = found[4][resumed], states[saved]
        assert runs.same(state, expected) and figures == pytest.approx(same_figures, rel=1e-4)


def test_two_ranks_write_the_lora_and_gates_that_one_does(tiny, folder, found):
    theirs = load_file(runs.train(tiny(), folder, output=folder / "lora alone", **LORA_AND_GATES) / LORA)
    for ours in (load_file(found[2][name] / LORA) for name in ("lora", "lora heads")):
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
    assert "heads for at most 3 ranks" in cli("train", config, "--tp-size", 4, "--dry-run")[2]
    assert "tp_size (2) must divide" in cli("train", config, "--num-gpus", 3, "--tp-size", 2, "--dry-run")[2]
