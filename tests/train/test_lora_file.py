"""A LoRA that vcore trained needs no flag beside its file."""

import json
import shutil

import pytest

import vcore
from tests.helpers import edit_json, error
from tests.train import runs
from vcore_train.export import LORA

RUNS = {
    "plain": ("t2v", {}),
    "dmd2": (
        "t2v",
        {"method": "dmd2", "attention": "vsa", "method_options": {"student_interval": 1, "timesteps": [1000, 600]}},
    ),
    "second expert": ("t2v-experts", {"expert": 2}),
}


@pytest.fixture(scope="module")
def exports(tiny, tmp_path_factory):
    usual = {"lora": {"rank": 2}, "optimizer": {"lr": 0.05}}
    return {
        name: runs.train(tiny(x), tmp_path_factory.mktemp("run"), **usual, **own) for name, (x, own) in RUNS.items()
    }


def denoise(pipe):
    steps = {} if pipe.defaults().timesteps else {"num_inference_steps": 3}
    return pipe.denoise("a ball", height=32, width=48, num_frames=5, seed=0, **steps)


def pipeline(model, **options):
    return vcore.Pipeline(model, device="cpu", **options)


@pytest.mark.parametrize("name", RUNS)
def test_the_file_alone_equals_the_export(tiny, exports, cli, name):
    base, export = tiny(RUNS[name][0]), exports[name]
    expected = denoise(pipeline(export))
    assert (
        error(denoise(pipeline(base, lora=export / LORA)), expected)
        < 1e-5
        < error(denoise(pipeline(base)), expected) / 100
    )
    plans = [
        json.loads(cli("run", "a ball", "--seed", 0, "--dry-run", "-m", *own)[1])
        for own in ([base, "--lora", export / LORA], [export])
    ]
    assert {name for plan in plans for name in plan if plans[0].get(name) != plans[1].get(name)} <= {
        "model",
        "lora",
        "memory",
    }


@pytest.mark.parametrize("stored", [None, {"sampler": "dmd", "timesteps": [900, 300], "guidance_scale": 1}])
def test_a_plain_one_runs_on_a_few_step_sibling_with_the_siblings_settings(tiny, exports, tmp_path, stored):
    sibling = shutil.copytree(tiny(), tmp_path / "sibling")
    if stored:
        (sibling / "vcore.json").write_text(json.dumps({"version": 1, **stored}))
    else:
        edit_json(sibling / "model_index.json", _class_name="WanDMDPipeline")
    alone, styled = pipeline(sibling), pipeline(sibling, lora=exports["plain"] / LORA)
    names = {"sampler", "timesteps", "num_inference_steps", "guidance_scale", "flow_shift"}
    assert styled.defaults().model_dump(include=names) == alone.defaults().model_dump(include=names)
    assert styled.defaults().sampler == "dmd" and error(denoise(styled), denoise(alone)) > 1e-3


def test_set_lora_switches_the_sampler_and_the_backend_too(tiny, exports):
    pipe = pipeline(tiny())
    base = denoise(pipe)
    for name, sampler, attention in (("dmd2", "dmd", "vsa"), ("plain", "scheduler", "dense"), ("dmd2", "dmd", "vsa")):
        pipe.set_lora(exports[name] / LORA)
        assert (pipe.defaults().sampler, pipe.attention[0]) == (sampler, attention)
        assert error(denoise(pipe), denoise(pipeline(exports[name]))) < 1e-5
    with pytest.raises(vcore.VcoreError, match="expert"):
        pipe.set_lora(exports["second expert"] / LORA)
    assert pipe.attention[0] == "vsa"
    pipe.set_lora(None)
    assert denoise(pipe).equal(base)
