import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import vcore
from tests.helpers import as_flags, error
from tests.matdiff import meshes, tiny
from tests.train.runs import metrics, weights
from tests.train.sets import open_set, skipped
from vcore.cli import main
from vcore.trainable import LATENT, THUMBNAILS
from vcore_matdiff.method import divergence
from vcore_matdiff.training import ALBEDO, material_of
from vcore_train.config_file import load_config

RECIPES = Path(__file__).parents[2] / "recipes/matdiff"
FLAGS = as_flags(tiny.SIZE | {"device": "cpu"})
SHORT = ["batch_size=2", "optimizer.lr=1e-3", "optimizer.warmup_steps=0", "checkpoints.every=0"]


def prepare(assets, model, output):
    main(["prepare", str(assets), "-m", str(model), "-o", str(output), *FLAGS])
    return output


def train(recipe, model, data, output, *more, device="cpu"):
    paths = f"model={model}", f"data={data}", f"output={output}"
    main(["train", str(RECIPES / recipe), *paths, *SHORT, *more, f"--device={device}"])
    return output / "export"


@pytest.fixture(scope="module")
def assets(tmp_path_factory):
    return meshes.save_assets(tmp_path_factory.mktemp("sources") / "assets")


@pytest.fixture(scope="module")
def data(assets, matdiff, tmp_path_factory):
    return prepare(assets, matdiff, tmp_path_factory.mktemp("set"))


@pytest.mark.parametrize("name", ["toy.yaml", "toy-vae.yaml"])
def test_the_toys_recipes_fit_the_model(name, matdiff, data, cli):
    code, out, said = cli("train", RECIPES / name, f"model={matdiff}", f"data={data}", "--dry-run")
    assert code == 0 and json.loads(out)["config"]["steps"] == load_config(RECIPES / name).steps, said


def test_an_untrained_matvae_gives_the_rgb_vaes_latents(sd3, matdiff, data):
    from diffusers import AutoencoderKL

    row = open_set(matdiff, data).row(0)
    posterior = (
        AutoencoderKL.from_pretrained(sd3 / "vae").encode(material_of(row.tensors[THUMBNAILS])[:, :3]).latent_dist
    )
    assert row.caption == "red iron" and error(row.tensors[LATENT].transpose(0, 1), posterior.mean) < 1e-5
    assert error(row.tensors[ALBEDO], posterior.parameters) < 1e-5


def test_prepare_skips_bad_assets_and_notices_a_changed_texture(sd3, cli):
    model, folder = tiny.save_model(sd3, Path("dual"), dual_branch=True), Path("assets")
    folder.mkdir()
    meshes.save_square(folder / "good")
    meshes.save_square(folder / "bare", {"meshes.0.primitives.0.material": None})
    meshes.save_square(folder / "prying", {"images.0.uri": "../good/base%20colour.png"})
    (folder / "broken.glb").write_bytes(b"glTF")
    command = "prepare", folder, "-m", model, "-o", "set", "--trigger", "zwx", *FLAGS
    assert cli(*command)[0] == 0
    reasons = json.dumps(skipped(Path("set")))
    assert all(x in reasons for x in ("not valid glTF", "no material", "own folder")) and len(skipped(Path("set"))) == 3
    row = open_set(model, Path("set")).row(0)
    assert row.caption == "zwx" and row.tensors[LATENT].shape == (8, 3, 8, 8)

    Image.new("RGB", (4, 4)).save(folder / "good/base colour.png")
    assert "files or captions were not the same" in cli(*command)[2]
    assert "leave out --fps" in cli(*command, "--fps", 8)[2]
    assert "at most 24 views" in cli("prepare", folder, "-m", model, "-o", "x", "--caption=a", "--num-frames=25")[2]
    assert "lacks" in cli("train", RECIPES / "vae.yaml", f"model={model}", "data=set", "--dry-run")[2]


def test_the_kl_term_is_that_of_two_gaussians():
    d_mean, d_log_std, mean, log_std = torch.randn(4, 50, generator=torch.Generator().manual_seed(0))
    normal = torch.distributions.Normal
    exact = torch.distributions.kl_divergence(
        normal(mean + d_mean, (log_std + d_log_std).exp()), normal(mean, log_std.exp())
    )
    assert error(divergence(d_mean, d_log_std, log_std.exp()), exact) < 1e-5


def test_matvae_learns_and_its_export_needs_a_new_set(matdiff, assets, data, tmp_path, cli):
    export = train("vae.yaml", matdiff, data, tmp_path / "vae", "steps=12", "method_options.views=3")
    first, *_, last = metrics(tmp_path / "vae")
    assert first["matvae/kl"] == 0 < last["matvae/kl"]
    assert last["matvae/reconstruction"] < 0.95 * first["matvae/reconstruction"]
    assert all(x.equal(weights(matdiff)[name]) for name, x in weights(export).items())
    assert (
        "material_encoder" in cli("train", RECIPES / "denoiser.yaml", f"model={export}", f"data={data}", "--dry-run")[2]
    )
    before, after = (
        open_set(*pair).row(0).tensors
        for pair in ((matdiff, data), (export, prepare(assets, export, tmp_path / "set")))
    )
    assert before[ALBEDO].equal(after[ALBEDO]) and not before[LATENT].equal(after[LATENT])


def test_the_denoiser_trains_whole_and_validates(matdiff, data, torus, tmp_path):
    settings = f"validation.settings={{mesh: {torus}, num_inference_steps: 2, texture_size: 16}}"
    validation = "validation.prompts=oak", "validation.at_start=true", settings
    export = train("denoiser.yaml", matdiff, data, output := tmp_path / "run", "steps=2", *validation)
    before, after = weights(matdiff), weights(export)
    assert all(
        not after[name].equal(x) for name, x in before.items() if "correspondence" in name or "condition" in name
    )
    figures = [line for line in metrics(output) if "validation/correspondence_psnr/albedo" in line]
    assert [line["step"] for line in figures] == [0, 2]
    assert (
        figures[0]["validation/correspondence_psnr/roughness_metallic"]
        < figures[0]["validation/correspondence_psnr/ground_truth"]
    )
    assert len({line["validation/correspondence_psnr/ground_truth"] for line in figures}) == 1
    assert Image.open(output / "validation/step-000002/000.png").size == (3 * 16, 5 * 16)
    assert (output / "validation/step-000000/000.glb").exists() and list(output.glob("previews/step-000000/*.png"))


def test_a_lora_brings_the_patch_convolution_and_the_correspondence_weights(matdiff, data, torus, tmp_path):
    export = train(
        "denoiser.yaml", matdiff, data, tmp_path / "run", "steps=2", "lora.rank=2", "ema=false", "check_latents=0"
    )
    changed = {name for name, x in weights(export).items() if not x.equal(weights(matdiff)[name])}
    assert {
        "pos_embed.proj.weight",
        "condition_embed.weight",
        "transformer_blocks.1.attn.correspondence.to_qkv.weight",
    } < changed
    assert "proj_out.weight" not in changed
    merged, adapted, plain = (
        vcore.load(model, device="cpu", lora=lora).denoise(
            "oak", mesh=torus, seed=0, num_inference_steps=2, **tiny.SIZE
        )
        for model, lora in ((export, None), (matdiff, export / "pytorch_lora_weights.safetensors"), (matdiff, None))
    )
    assert error(adapted, merged) < 1e-5 < error(plain, merged) / 100


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("recipe", ["vae.yaml", "denoiser.yaml"])
def test_a_step_in_bfloat16_is_near_the_exact_one(recipe, device, matdiff, data, tmp_path):
    for dtype in ("float32", "bfloat16"):
        train(recipe, matdiff, data, tmp_path / dtype, "steps=1", f"dtype={dtype}", "check_latents=0", device=device)
    exact, rounded = (
        [x for name, x in metrics(tmp_path / dtype)[0].items() if name.endswith(("/loss", "/grad_norm"))]
        for dtype in ("float32", "bfloat16")
    )
    assert len(exact) == 2 and np.allclose(rounded, exact, rtol=0.1)
