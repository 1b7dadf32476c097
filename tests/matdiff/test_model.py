import json
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from safetensors.torch import load_file, save_file

import vcore
from tests.helpers import as_flags, error, levels_apart
from tests.matdiff import meshes, tiny
from vcore.errors import VcoreError
from vcore.testing import check_model
from vcore_matdiff.correspondence import CorrespondenceAttention
from vcore_matdiff.geometry.materials import from_frames, render_material
from vcore_matdiff.geometry.mesh import read_mesh
from vcore_matdiff.geometry.views import Views

QUICK = {**tiny.SIZE, "num_inference_steps": 2, "texture_size": 32, "seed": 1}
FLAGS = as_flags(QUICK | {"device": "cpu"})


def diffusers_images(base, count, kind, **settings):
    from diffusers import StableDiffusion3Pipeline

    absent = {} if (base / "text_encoder_3").exists() else {"text_encoder_3": None, "tokenizer_3": None}
    pipe = StableDiffusion3Pipeline.from_pretrained(base, **absent)
    size = {"height": 16, "width": 16, "max_sequence_length": 12, "num_images_per_prompt": count}
    return pipe("red iron", num_inference_steps=2, guidance_scale=4, output_type=kind, **size, **settings).images


def test_untrained_each_view_is_an_image_of_sd3(sd3, matdiff, torus):
    made = vcore.load(matdiff, device="cpu").generate("red iron", mesh=torus, negative_prompt="oak", **QUICK)
    latents, images = (
        diffusers_images(sd3, 3, kind, negative_prompt="oak", generator=torch.Generator().manual_seed(1))
        for kind in ("latent", "np")
    )
    assert error(made.latents[0].transpose(0, 1), latents) < 1e-5
    assert levels_apart(made.frames[:, :, :16], (255 * images).round().astype(np.uint8)) <= 1


def test_so_is_each_branch_of_a_model_without_t5(torus, tmp_path):
    base, noise = tiny.save_sd3(tmp_path / "sd3", t5=False), torch.randn(2, 3, 4, 8, 8)
    pipe = vcore.load(tiny.save_model(base, tmp_path / "dual", dual_branch=True), device="cpu")
    made = pipe.generate("red iron", mesh=torus, latents=noise.transpose(1, 2).reshape(1, 8, 3, 8, 8), **QUICK)
    images = (255 * diffusers_images(base, 6, "np", latents=noise.flatten(0, 1))).round().astype(np.uint8)
    assert levels_apart(made.frames[:, :, :16], images[:3]) <= 1
    assert levels_apart(made.frames[:, :, 16:, 1:], images[3:, ..., 1:]) <= 1


def test_it_passes_the_conformance_kit_if_given_a_mesh(matdiff, tmp_path):
    with pytest.raises(AssertionError, match="mesh: expected a"):
        check_model(matdiff, settings=QUICK)
    mesh = meshes.save_square(tmp_path, {"meshes.0.primitives.0.attributes": {"POSITION": 0}})
    assert check_model(matdiff, settings={**QUICK, "mesh": mesh}, backends=[]) == ["dense"]


def test_correspondence_attention_is_masked_attention():
    torch.manual_seed(0)
    layer, x = CorrespondenceAttention(8, 64), torch.randn(2, 3, 8, requires_grad=True)
    for weight in layer.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    keys = torch.tensor([[3, 4], [5, -1], [-1, -1], [0, 2], [1, -1], [2, 1]])
    q, k, v = (x.view(6, 8) @ layer.to_qkv.weight.T).view(6, 3, 2, 32).permute(1, 2, 0, 3)
    mask = (keys[..., None] == torch.arange(6)).any(1)
    read = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).transpose(0, 1).reshape(2, 3, 64)
    ours, plain = layer(x, keys), read @ layer.to_out.weight.T
    assert error(ours, plain) < 1e-5 and not ours[0, 2].any()
    assert error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours, plain))) < 1e-5


def test_a_glb_holds_the_mesh_and_its_baked_textures(matdiff, tmp_path):
    shape = trimesh.creation.box((1, 2, 3)).apply_translation([10, 0, 0])
    shape.export(tmp_path / "box.glb")
    made = vcore.load(matdiff, device="cpu").generate("oak", mesh=tmp_path / "box.glb", **QUICK)
    loaded = trimesh.load_mesh(path := made.save(tmp_path / "out.glb"), process=False)
    assert np.allclose(loaded.triangles, shape.triangles)
    assert np.array_equal(loaded.visual.material.baseColorTexture, made.product.base_color)
    assert np.array_equal(loaded.visual.material.metallicRoughnessTexture, made.product.metallic_roughness)
    assert np.allclose(read_mesh(path).uv, made.product.uv, atol=1e-6)
    views = Views(read_mesh(path), 3, 16)
    seen, painted = render_material(views)[views.covered], from_frames(made.frames)[views.covered]
    assert all(np.corrcoef(pair)[0, 1] > 0.2 for pair in zip(seen.T, painted.T, strict=True))
    assert (
        meshes.glb_tree(path)["asset"]["extras"]["mesh"]["name"] == "box.glb"
        and str(tmp_path).encode() not in path.read_bytes()
    )
    with pytest.raises(VcoreError, match="already exists"):
        made.save(path)
    with (tmp_path / "open.glb").open("wb") as file, pytest.raises(VcoreError, match="saved to a path"):
        made.save(file)


def test_the_command_writes_a_glb_a_folder_or_the_views(matdiff, torus, cli):
    def run(*more):
        code, _, said = cli("run", "oak", "-m", matdiff, "--mesh", torus, *FLAGS, *more)
        return said if code else None

    assert not any(
        [run(), run("-o", "a.glb"), run("-o", "maps"), run("-o", "views.gif"), run("-o", "maps", "--overwrite")]
    )
    assert sorted(path.name for path in Path().iterdir()) == ["a.glb", "maps", "oak-1.glb", "views.gif"]
    assert Path("a.glb").read_bytes() == Path("maps/mesh.glb").read_bytes() and Image.open("views.gif").size == (32, 16)
    assert np.array_equal(
        Image.open("maps/roughness.png"), np.asarray(Image.open("maps/metallic_roughness.png"))[..., 1]
    )
    Path("maps/notes.txt").touch()
    assert "holds other files" in run("-o", "maps", "--overwrite") and "already exists" in run("-o", "a.glb")
    assert (
        "must end in .glb" in run("-o", "a.obj")
        and "views are square" in cli("run", "oak", "-m", matdiff, "--height", 16, "--width", 32)[2]
    )
    assert "mesh: expected a .glb" in cli("run", "oak", "-m", matdiff, *FLAGS)[2]

    Path("rows.csv").write_text(f"prompt,mesh\noak,{torus}\n")
    rows = "run", "--prompts", "rows.csv", "-m", matdiff, *FLAGS
    assert cli(*rows)[0] == 0 and "skipping 1 of 1" in cli(*rows)[2] and len(list(Path("outputs").glob("*.glb"))) == 1


def test_the_cores_speed_ups_apply(matdiff, torus):
    exact, quick = (
        vcore.load(matdiff, device="cpu", **options).denoise("oak", mesh=torus, **QUICK)
        for options in ({}, {"quantize": "int8", "cache": "first-block", "dtype": "bfloat16"})
    )
    assert 0 < error(quick, exact) < 0.1


def test_a_model_can_start_from_some_weights(sd3, matdiff, cli, tmp_path):
    some = {"condition_embed.weight": torch.ones(32, 8, 2, 2), "proj_out.bias": torch.ones(16)}
    save_file({**some, "decoder.conv_out.bias": torch.ones(5)}, "some.safetensors")
    assert cli("matdiff", "init", sd3, "-o", "new", "--rank", 0, "--weights", "some.safetensors")[0] == 0
    pipe = vcore.Pipeline("new", device="cpu")
    assert all(pipe.part("dit").get_parameter(name).equal(x) for name, x in some.items())
    assert pipe.part("decoder").decoder.conv_out.bias.eq(1).all()
    assert not load_file(sd3 / "transformer/diffusion_pytorch_model.safetensors")["proj_out.bias"].eq(1).any()
    assert json.loads((tmp_path / "work/new/transformer/config.json").read_text())["matdiff"]["rank"] == 0

    assert (
        "decoder.conv_out.bias"
        in cli("matdiff", "init", sd3, "-o", "x", "--dual-branch", "--weights", "some.safetensors")[2]
    )
    assert "already exists" in cli("matdiff", "init", sd3, "-o", "new")[2]
    assert "starts from a StableDiffusion3Pipeline" in cli("matdiff", "init", matdiff, "-o", "x")[2]
    assert "vcore matdiff init" in cli("run", "oak", "-m", sd3)[2]


@pytest.mark.gpu
def test_a_gpu_gives_the_cpus_views(matdiff, torus):
    cpu, gpu = (
        vcore.load(matdiff, device=device, dtype="float32").generate("oak", mesh=torus, **QUICK)
        for device in ("cpu", "cuda")
    )
    assert error(gpu.latents.cpu(), cpu.latents) < 1e-2 and levels_apart(gpu.frames, cpu.frames) <= 3
