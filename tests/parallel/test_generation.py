import json
import random

import pytest
import torch

import vcore
from tests.helpers import error, levels_apart, picture
from tests.parallel import work
from tests.parallel.ranks import on_ranks
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, write_rows
from vcore.parallel.groups import Group

PRIME = {"height": 16, "width": 16 * 13, "num_frames": 1}
STEPS = {"num_inference_steps": 2, "seed": 0}
TEXTS = {
    "wan": {},
    "hunyuan": {"text_embedding": floats(3, 32)},
    "stepvideo": {"text_embedding": floats(3, 48), "clip_embedding": floats(77, 16)},
}


@pytest.fixture(scope="module")
def cases(tiny, hunyuan, stepvideo, tmp_path_factory):
    """Every tiny model has three heads."""
    cases, folder = {}, tmp_path_factory.mktemp("gated")
    for family, model in {"wan": tiny(), "hunyuan": hunyuan, "stepvideo": stepvideo}.items():
        write_rows(
            folder / family / "set/rows.parquet", [fastvideo_row(vae_latent=floats(4, 1, 4, 4), **TEXTS[family])]
        )
        gated = runs.train(model, folder / family, attention="vsa", steps=1, optimizer={"lr": 0.05})
        pipe, rng = vcore.Pipeline(model, device="cpu"), random.Random(0)
        layers = pipe.model.geometry(pipe.defaults()).layers
        windows = [[tuple((1, 1, rng.choice([1, 3, 5])) for _ in range(3)) for _ in range(layers)] for _ in range(2)]
        (strategy := folder / f"{family}.json").write_text(
            json.dumps(
                {
                    f"{s}_{n}_{h}": w
                    for s, step in enumerate(windows)
                    for n, layer in enumerate(step)
                    for h, w in enumerate(layer)
                }
            )
        )
        guidance = (
            {"true_cfg_scale": 3, "negative_prompt": "a cube in the dark"}
            if family == "hunyuan"
            else {"guidance_scale": 3}
        )
        plain = {"guidance_scale": 1}
        video = {"height": 48, "width": 32, "num_frames": {"wan": 9, "hunyuan": 29, "stepvideo": 34}[family]}
        sta = {"attention": "sta", "attention_options": {"strategy": strategy, "tile": (1, 1, 2)}}
        signal = {"coefficients": [1, 0], "threshold": 100}
        cases |= {
            f"{family} dense": ({"model": model}, PRIME | plain | STEPS),
            f"{family} sta": ({"model": model, **sta}, PRIME | plain | STEPS),
            f"{family} vsa": ({"model": gated, "attention_options": {"sparsity": 0.5}}, PRIME | plain | STEPS),
            f"{family} guided and decoded": ({"model": model}, video | guidance | STEPS),
            f"{family} sharded": (
                {"model": model, "placement": "sharded", "teacache": signal},
                PRIME | guidance | STEPS | {"num_inference_steps": 3},
            ),
        }
    image = {"height": 64, "width": 96, "num_frames": 5, "image": picture(), "guidance_scale": 1, **STEPS}
    return cases | {
        "ti2v decoded": ({"model": tiny("ti2v")}, image),
        "experts sharded": ({"model": tiny("i2v-experts"), "placement": "sharded"}, image),
        "causal guided and decoded": (
            {"model": tiny(), "model_options": {"sampler": "causal"}, "attention_options": {"window": 3}},
            {"height": 48, "width": 16, "num_frames": 17, "timesteps": [1000, 500], "guidance_scale": 2, "seed": 0},
        ),
        "stranger": ({"model": tiny()}, PRIME | {"guidance_scale": 1} | STEPS),
    }


@pytest.fixture(scope="module")
def expected(cases):
    return work.generate(
        {name: (options | {"placement": "auto"}, settings) for name, (options, settings) in cases.items()}
    )


def test_latents_on_2_3_and_4_ranks_equal_one_ranks(cases, expected):
    """With four, a rank has no head, or two branches each have two ranks."""
    for count in (2, 3, 4):
        chosen = {
            name: case
            for name, case in cases.items()
            if count < 4 or name in ("hunyuan vsa", "stranger", "wan guided and decoded")
        }
        for found in on_ranks(count, work.generate, chosen):
            for name, (latents, frames, plan, parameters) in found.items():
                assert error(latents, expected[name][0]) < 1e-5, (name, count)
                assert frames is None or levels_apart(frames, expected[name][1]) <= 1, (name, count)
                branches = 2 if "guided" in name and count != 3 else 1
                assert (plan["cfg_size"], plan["sp_size"]) == (branches, count // branches)
                assert (parameters < expected[name][3]) == ("sharded" in name) == ("shards" in plan)


def test_ranks_agree_on_seeds_and_cancelling_and_only_the_first_writes(tiny, tmp_path):
    first, second = on_ranks(2, work.misuse, tiny(), tmp_path)
    assert first[:2] == second[:2] and "differ in seed" in first[0][0] and "cancelled" in first[0][1]
    assert [path.name for path in tmp_path.iterdir()] == ["0.mp4"] and not torch.equal(first[2], second[2])


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_wans_bands_of_rows_join_into_the_whole_frames(tiny, variant):
    decoder, caches = vcore.load(tiny(variant), device="cpu").part("decoder"), [{} for _ in range(3)]
    latents = torch.randn(1, decoder.config.z_dim, 2, 41, 2)

    class Bands(Group):
        def map(self, work, items):
            return (work.func(work.args[0], cache, band) for cache, band in zip(caches, items, strict=True))

    with torch.no_grad():
        assert error(*(torch.cat(list(decoder.decode(latents, {}, *share))) for share in ([Bands(0, 3)], []))) < 1e-6
    assert caches[0][decoder.norm_out].shape[1] < 0.45 * 41 * 8


@pytest.mark.parametrize(
    ("flags", "split"),
    [
        (["a ball", "--num-gpus", 8], [1, 2, 4]),
        (["a ball", "--num-gpus", 8, "--guidance-scale", 1], [1, 1, 8]),
        (["a ball", "--sp-size", 3, "--tp-size", 1], [1, 1, 3]),
        (["--prompts", "three.txt", "--num-gpus", 4], [2, 2, 1]),
        (["--prompts", "three.txt", "--num-gpus", 6, "--sp-size", 2], [3, 1, 2]),
        (["--prompts", "three.txt", "--num-gpus", 3, "--max-memory", "24MiB"], [1, 1, 1]),
    ],
)
def test_a_dry_run_says_how_ranks_would_be_used(cli, tmp_path, flags, split):
    (tmp_path / "work/three.txt").write_text("a ball\na cube\na diamond\n")
    size = ["--height", 32, "--width", 32, "--num-frames", 1] if "--max-memory" in flags else []
    code, out, err = cli("run", *flags, *size, "--device", "cpu", "--dry-run")
    assert code == 0, err
    memory = (plan[0] if isinstance(plan := json.loads(out), list) else plan)["memory"]
    assert [memory[name] for name in ("dp_size", "cfg_size", "sp_size")] == split
    assert memory["tp_size"] == (3 if size else 1)


def test_splits_that_cannot_run_are_refused(cli):
    assert "or twice that for CFG" in cli("run", "a ball", "--num-gpus", 8, "--sp-size", 3, "--dry-run")[2]
    assert "torch sees" in cli("run", "a ball", "--num-gpus", 200)[2]
    assert "CUDA_VISIBLE_DEVICES" in cli("run", "a ball", "--num-gpus", 2, "--device", "cuda:1")[2]
    with pytest.raises(vcore.VcoreError, match="torchrun --nproc-per-node 2"):
        vcore.load(num_gpus=2, device="cpu").generate("a ball")
