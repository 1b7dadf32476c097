"""A run that vcore 0.1 (36be0e3) wrote: two steps of a LoRA on the demo, from a set of its own and one of FastVideo's.

Its resolved.yaml has been made relative, and of its export only the two small files are kept.
"""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests.helpers import error
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, write_rows
from vcore.checkpoint import Checkpoint
from vcore_train.config_file import load_config

RUN, LORA = Path(__file__).with_name("run"), "out/export/pytorch_lora_weights.safetensors"
RESUME = "train", "out/resolved.yaml", "resume=latest"


@pytest.fixture(autouse=True)
def _in_a_copy(cli):
    shutil.copytree(RUN, Path(), dirs_exist_ok=True)


def assert_exports_the_released_lora():
    ours, theirs = load_file(LORA), load_file(RUN / LORA)
    assert ours.keys() == theirs.keys() and max(error(ours[name], theirs[name]) for name in theirs) < 1e-3


def test_its_config_opens():
    config = load_config(Path("out/resolved.yaml"))
    assert (config.steps, config.lora.rank, config.optimizer.lr, config.ema.decay) == (2, 1, 0.01, 0.99)


def test_it_exports_as_it_was_trained_and_goes_on_in_version_2(cli):
    code, _, err = cli(*RESUME, "optimizer.lr=0.123")
    assert code == 0 and "keeps the optimizer.lr" in err
    assert_exports_the_released_lora()
    for steps in (3, 4):
        assert cli(*RESUME, f"steps={steps}")[0] == 0
    assert [line["step"] for line in runs.metrics(Path("out"))] == [1, 2, 3, 4]
    assert json.loads(Path("out/checkpoints/step-000003/state.json").read_text())["version"] == 2


def test_damage_is_found_and_the_step_is_taken_again_as_it_was(cli):
    runs.zero_a_page(Path("out/checkpoints/step-000002"))
    code, _, err = cli(*RESUME)
    assert code == 0 and "step-000002 is damaged" in err
    assert_exports_the_released_lora()


def test_other_data_or_weights_are_still_refused(cli):
    model = shutil.copytree(Checkpoint.open("demo").folder, Path("model"))
    assert cli(*RESUME, "model=./model", "--dry-run")[0] == 0
    with (model / "transformer/config.json").open("a") as file:
        file.write("\n")
    row = fastvideo_row(vae_latent=floats(16, 2, 4, 4, seed=1), text_embedding=floats(3, 64))
    write_rows(Path("fastvideo/rows.parquet"), [row])
    code, _, err = cli(*RESUME, "model=./model")
    assert code == 1 and "another data, model" in err
