import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import vcore
from tests.train import runs
from vcore._engine.resolve import make
from vcore.training import make_method
from vcore_train.config_file import load_config, save_config

# FastH3's needs a model with sound, and has a test of its own.
RECIPES = sorted(x for x in (Path(__file__).parents[2] / "recipes").glob("*.yaml") if x.stem != "fasth3")
LEAST = "model: demo\nmethod: finetune\ndata: set\noutput: out\nsteps: 3\n"


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_recipes_are_valid(recipe, tiny, hunyuan, tmp_path, cli):
    config = load_config(recipe)
    make_method(config.method, config.method_options)
    make("attention backend", config.attention or "dense", config.attention_options)
    model, row = (hunyuan, {"text_embedding": runs.floats(3, 32)}) if "hunyuan" in config.model else (tiny(), {})
    timesteps = np.float32([1000, 937.5, 900, 833.3, 750, 625, 500, 0])
    row |= {"trajectory_latents": runs.floats(8, 4, 2, 4, 6), "trajectory_timesteps": timesteps}
    runs.write_rows(tmp_path / "set/rows.parquet", [runs.fastvideo_row(**row)])
    models = [f"model={model}", *(f"roles.{name}.model={model}" for name, role in config.roles.items() if role.model)]
    code, out, err = cli("train", recipe, *models, f"data={tmp_path / 'set'}", "--dry-run")
    assert code == 0, err
    assert json.loads(out)["first_step"] == 1 and not any(Path().iterdir())


def test_inheritance_and_overrides(tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/prompts.txt").write_text("a ball")
    (tmp_path / "base/a.yaml").write_text(
        LEAST + "optimizer: {lr: 1e-4, clip: 2}\nlora: {rank: 4}\nvalidation: {file: prompts.txt}\n"
        "attention: vsa\nattention.sparsity: 0.5\nmethod_options: {shift: 2}"
    )
    (tmp_path / "b.toml").write_text("seed = 7\nsteps = 4\n[ema]\n")
    (child := tmp_path / "child.yaml").write_text("extends: [base/a.yaml, b.toml]\noptimizer.lr: 3e-4\nlora: null\n")
    config = load_config(child, ["steps=5", "optimizer.betas=[0, 0.9]", "method.density=mode", "attention=dense"])
    assert (config.seed, config.steps, config.lora, config.ema.decay) == (7, 5, None, 0.99)
    assert (config.optimizer.lr, config.optimizer.clip, config.optimizer.betas) == (3e-4, 2, (0, 0.9))
    assert config.method_options == {"shift": "2", "density": "mode"} and config.attention_options == {}
    switched = load_config(child, ["lora=true", "ema=False", "model=./"])
    assert (switched.lora.rank, switched.ema, switched.model) == (32, None, str(Path.cwd()))
    assert config.validation.file == tmp_path / "base/prompts.txt" and config.output == Path("out").absolute()


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1), st.floats(1e-9, 1))
def test_the_resolved_config_reads_back(tmp_path_factory, prompt, lr):
    (file := tmp_path_factory.getbasetemp() / "config.yaml").write_text(LEAST + "validation: {prompts: [a ball]}")
    config = load_config(file, [f"method.negative_prompt={prompt}", f"optimizer.lr={lr}", "lora={}"])
    save_config(config, file)
    assert load_config(file) == config and config.method_options["negative_prompt"] == prompt


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stesp=3"], "Did you mean 'steps'"),
        (["optimizer.lrr=1"], "Did you mean 'lr'"),
        (["lr=1"], "Did you mean 'optimizer.lr'"),
        (["steps"], "NAME=VALUE"),
        (["steps="], "steps is required"),
        (["optimizer.betas=[0"], "not a valid list"),
        (["dtype=float16"], "'bfloat16' or 'float32'"),
        (["method=dmd"], "Did you mean 'dmd2'"),
        (["method.logit_mean=1"], "goes with the density logit_normal"),
        (["roles.critic.attention=vsa"], "no role named 'critic'"),
        (["method=dmd2", "roles.teacher.optimizer.lr=1"], "takes no optimizer"),
        (["sparsity_schedule.rate=0.1"], "needs a backend with a sparsity"),
        (["lora.targets=to_z"], "no layer's name ends in 'to_z'"),
        (["height=64"], "leave out height"),
        (["conditioning.guidance=2"], "unknown option 'guidance'"),
        (["validation.prompts=a ball", "validation.settings.height=33"], "a multiple of 16"),
        (["model=demo"], "does not fit demo"),
        (["steps=1", "steps=2"], "gives steps twice, as '1' and '2'"),
        (["batch-size=1", "batch_size=2"], "gives batch_size twice"),
        (["optimizer={lr: 1}", "optimizer.lr=2"], "gives optimizer.lr twice"),
        (["optimizer={lr: 1, lr: 2}"], "lr is given twice"),
        (["method.shift=1", "method_options.shift=2"], "gives method_options.shift twice"),
        (["device=cuda", "--device", "cpu"], "gives device twice"),
        (["lora=false", "lora.rank=4"], "gives both lora=false and lora.rank"),
        (["lora.rank=4", "lora=null"], "gives both lora=None and lora.rank"),
        (["attention=sta", "attention.dense_steps=3"], "leave out attention.dense_steps"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(tiny, tmp_path, cli, overrides, message):
    code, _, err = cli("train", runs.write_config(tiny(), tmp_path), *overrides)
    assert code == 1 and message in err and not (tmp_path / "out").exists()


def test_a_guessed_preset_is_mentioned(hunyuan, tmp_path, cli):
    runs.write_rows(tmp_path / "set/rows.parquet", [runs.fastvideo_row(text_embedding=runs.floats(3, 32))])
    assert "fasthunyuan would also fit" in cli("train", runs.write_config(hunyuan, tmp_path), "--dry-run")[2]


def test_a_repeated_key_counts_each_time_or_is_refused(tmp_path):
    (file := tmp_path / "a.yaml").write_text(LEAST)
    config = load_config(file, ["data=a", "data=[b, c]", "steps=4", "steps=4", "lora.rank=2", "lora=true"])
    assert ([path.name for path in config.data], config.steps, config.lora.rank) == (["a", "b", "c"], 4, 2)
    critic = load_config(file, ["roles.critic.attention=vsa", "roles.critic.attention.sparsity=0.5"]).roles["critic"]
    assert (critic.attention, critic.attention_options) == ("vsa", {"sparsity": "0.5"})
    file.write_text(LEAST + "optimizer: {lr: 1}\noptimizer.lr: 2")
    with pytest.raises(vcore.VcoreError, match=r"a\.yaml gives optimizer\.lr twice"):
        load_config(file)


def test_a_config_may_not_extend_itself(tmp_path):
    (file := tmp_path / "a.yaml").write_text("extends: a.yaml")
    with pytest.raises(vcore.VcoreError, match="extends itself"):
        load_config(file)
