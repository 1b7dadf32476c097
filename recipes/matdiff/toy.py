"""The steps around toy.yaml, which trains a toy MatDiff from nothing. `all` runs every one. Try --help."""

import itertools
import statistics
from pathlib import Path

import diffusers
import numpy as np
import torch
import transformers
import trimesh
import typer
from PIL import Image

import vcore
from vcore.cli import main
from vcore.files import atomic_folder
from vcore_matdiff.geometry.materials import render_material
from vcore_matdiff.geometry.mesh import read_mesh
from vcore_matdiff.geometry.views import Views

SIDE, TOKENS, RECIPES = 32, 5, Path(__file__).parent
COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60), "blue": (50, 80, 230), "yellow": (230, 210, 40)}
COLOURS |= {"purple": (190, 60, 210), "cyan": (50, 210, 220)}
ROUGHNESS, METALLIC = {"smooth": 0.1, "rough": 0.9}, {"plastic": 0.0, "metal": 1.0}
PROMPTS = list(itertools.product(ROUGHNESS, COLOURS, METALLIC))

app = typer.Typer(add_completion=False)


def shape(rng: np.random.Generator) -> trimesh.Trimesh:
    """A lump, a box, a cylinder or a ring, stretched and turned."""
    match rng.integers(4):
        case 0:
            mesh = trimesh.creation.icosphere(3)
            mesh.vertices *= 1 + 0.15 * np.sin(mesh.vertices @ rng.normal(0, 2, (3, 2))).sum(1, keepdims=True)
        case 1:
            mesh = trimesh.creation.box().subdivide().subdivide().subdivide()
        case 2:
            mesh = trimesh.creation.cylinder(0.6, 1.2, 12).subdivide().subdivide()
        case _:
            mesh = trimesh.creation.torus(1, rng.uniform(0.5, 0.7), 24, 12)
    mesh.apply_scale(rng.uniform(0.75, 1, 3))
    mesh.apply_transform(trimesh.transformations.random_rotation_matrix(rng.random(3)))
    return mesh.apply_scale(1 / np.linalg.norm(mesh.vertices, axis=1).max())


@app.command()
def assets(folder: Path, count: int = 360, seed: int = 0) -> None:
    """Write meshes with their captions. Each has dark bands whose direction and place are drawn anew."""
    rng = np.random.default_rng([seed, count])
    with atomic_folder(folder) as partial:
        for number, (finish, colour, kind) in zip(range(count), itertools.cycle(PROMPTS)):
            mesh, direction = shape(rng), trimesh.util.unitize(rng.normal(size=3))
            wave = np.sin(3.5 * mesh.vertices @ direction + rng.uniform(0, 2 * np.pi))
            srgb = (0.7 + 0.3 * np.tanh(3 * wave))[:, None] * COLOURS[colour] / 255
            linear = np.pad(((srgb + 0.055) / 1.055) ** 2.4, ((0, 0), (0, 1)), constant_values=1)
            factors = {"roughnessFactor": ROUGHNESS[finish], "metallicFactor": METALLIC[kind]}
            mesh.visual = trimesh.visual.TextureVisuals(material=trimesh.visual.material.PBRMaterial(**factors))
            mesh.visual.vertex_attributes["color"] = (255 * linear).round().astype(np.uint8)
            mesh.export(partial / f"{number:04d}.glb")
            (partial / f"{number:04d}.txt").write_text(f"{finish} {colour} {kind}")


def _tokenizer() -> transformers.CLIPTokenizer:
    """Each word of the captions is one token."""
    vocab, merges = {"<|startoftext|>": 0, "<|endoftext|>": 1}, []
    for piece in itertools.product("abcdefghijklmnopqrstuvwxyz", ("", "</w>")):
        vocab["".join(piece)] = len(vocab)
    for word in (*COLOURS, *ROUGHNESS, *METALLIC):
        for left, right in itertools.pairwise(transformers.CLIPTokenizer(vocab, merges).tokenize(word)):
            merges.append((whole := word[: word.index(left + right.removesuffix("</w>")) + len(left)], right))
            vocab.setdefault(whole + right, len(vocab))
    return transformers.CLIPTokenizer(vocab, merges, model_max_length=TOKENS)


def _trained_vae(files: list[Path], steps: int, device: str) -> diffusers.AutoencoderKL:
    """On base colours, positions and normals: the images that MatDiff gives its RGB VAE."""
    maps = []
    for views in (Views(read_mesh(file), 2, SIDE) for file in files):
        maps += [*(2 * [2 * render_material(views)[..., :3] - 1]), views.positions[:1], views.normals[:1]]
    images = torch.from_numpy(np.concatenate(maps)).movedim(-1, 1).contiguous().to(device)
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 3, "up_block_types": ("UpDecoderBlock2D",) * 3}
    plain = {"use_quant_conv": False, "use_post_quant_conv": False, "mid_block_add_attention": False}
    vae = diffusers.AutoencoderKL(
        block_out_channels=(16, 16, 32), latent_channels=8, norm_num_groups=1, **blocks, **plain
    )
    # So narrow a network learns one colour at a time, unless it starts by passing its input through.
    for name, weight in vae.named_parameters():
        if weight.ndim == 4 and ("samplers" in name or "shortcut" in name):
            (torch.nn.init.dirac_ if "samplers" in name else torch.nn.init.orthogonal_)(weight)
        elif ".conv2." in name:
            torch.nn.init.zeros_(weight)
    torch.nn.init.constant_(vae.encoder.conv_out.bias[8:], -6)
    optimiser = torch.optim.Adam(vae.to(device).parameters(), betas=(0.9, 0.99))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 2e-3, steps, pct_start=0.1, cycle_momentum=False)
    for _ in range(steps):
        posterior = vae.encode(batch := images[torch.randint(len(images), (6,))]).latent_dist
        error = (vae.decode(posterior.sample()).sample - batch).square().mean()
        optimiser.zero_grad()
        (error + 1e-7 * posterior.kl().mean()).backward()
        optimiser.step()
        schedule.step()
    print(f"the RGB VAE's mean squared error is {error.item():.3f}")
    means = vae.requires_grad_(False).encode(images[:256]).latent_dist.mean
    vae.register_to_config(shift_factor=means.mean().item(), scaling_factor=1 / means.std().item())
    return vae


@app.command()
def base(source: Path, folder: Path, steps: int = 500, device: str = "cpu") -> None:
    """Write a tiny Stable Diffusion 3. Only its VAE is trained, on the assets in SOURCE."""
    torch.manual_seed(0)
    tokenizer = _tokenizer()
    config = transformers.CLIPTextConfig(
        vocab_size=len(tokenizer), hidden_size=16, intermediate_size=16, projection_dim=16, num_hidden_layers=1,
        num_attention_heads=1, max_position_embeddings=TOKENS, bos_token_id=0, eos_token_id=1,
    )  # fmt: skip
    clips = [transformers.CLIPTextModelWithProjection(config) for _ in range(2)]
    for clip in clips:
        torch.nn.init.normal_(clip.get_input_embeddings().weight)
        torch.nn.init.eye_(clip.text_model.encoder.layers[0].self_attn.v_proj.weight)  # So the summary holds the words.
        torch.nn.init.eye_(clip.text_model.encoder.layers[0].self_attn.out_proj.weight)
        torch.nn.init.zeros_(clip.get_input_embeddings().weight[:2])
    dit = diffusers.SD3Transformer2DModel(
        sample_size=8, patch_size=1, in_channels=8, out_channels=8, num_layers=3, attention_head_dim=32,
        num_attention_heads=2, joint_attention_dim=32, caption_projection_dim=64, pooled_projection_dim=32,
        pos_embed_max_size=8, qk_norm="rms_norm",
    )  # fmt: skip
    torch.nn.init.zeros_(dit.proj_out.weight)
    vae = _trained_vae(sorted(source.glob("*.glb"))[:240], steps, device)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = diffusers.StableDiffusion3Pipeline(dit, scheduler, vae, clips[0], tokenizer, clips[1], tokenizer, None, None)
    with atomic_folder(folder) as partial:
        pipe.save_pretrained(partial)


def _nearest(value: np.ndarray, named: dict) -> str:
    return min(named, key=lambda name: np.square(value - named[name]).sum())


@app.command()
def score(model: Path, source: Path, folder: Path) -> None:
    """Print how often the baked textures are as named, and how well the views agree. FOLDER gets the results."""
    pipe, figures = vcore.load(model), []
    for seed, file in enumerate(sorted(source.glob("*.glb"))):
        finish, colour, kind = (prompt := file.with_suffix(".txt").read_text()).split()
        asset = pipe.generate(prompt, mesh=file, seed=seed, texture_size=64).product
        figures.append(dict(asset.report(folder / file.stem)))
        views = Views(read_mesh(folder / f"{file.stem}.glb"), 6, SIDE)
        texels = render_material(views)[views.covered]
        bright = texels[texels[:, :3].sum(1).argsort()[-len(texels) // 4 :], :3]  # Outside the dark bands.
        found = _nearest(255 * bright.mean(0), COLOURS), _nearest(texels[:, 3].mean(), ROUGHNESS)
        right = dict(zip(("colour", "roughness"), np.equal(found, (colour, finish)), strict=True))
        right["metalness"] = _nearest(texels[:, 4].mean(), METALLIC) == kind
        figures[-1] |= {f"{name} right, %": 100 * int(x) for name, x in {**right, "all": all(right.values())}.items()}
        # Views without any pattern would agree too.
        truth = 255 * render_material(Views(read_mesh(file), 6, SIDE))[..., :3]
        made, true = (x.max(-1)[views.covered].std() for x in (asset.frames[:, :, :SIDE], truth))
        figures[-1]["the views' contrast, % of the true"] = 100 * made / true
    for name in figures[0]:
        print(f"{name}: {statistics.mean(float(own[name]) for own in figures):.1f}")


@app.command()
def picture(results: list[Path], output: Path) -> None:
    """A row for each folder of `score`: normals, base colour, roughness and metallic of three meshes."""
    rows = [[np.asarray(Image.open(folder / f"{n:04d}.png"))[SIDE:] for n in (1, 14, 18)] for folder in results]
    gap = {"pad_width": ((3, 3), (3, 3), (0, 0)), "constant_values": 255}
    grid = np.vstack([np.hstack([np.pad(cell, **gap) for cell in row]) for row in rows])
    Image.fromarray(grid.repeat(2, 0).repeat(2, 1)).save(output, quality=85)


@app.command(name="all")
def everything(folder: Path, device: str = "cpu") -> None:
    """Train the toy in FOLDER with and without correspondence attention, and score both on new meshes."""

    def run(*words: object) -> None:
        main(list(map(str, words)))

    def prepare_and_train(recipe: str, model: Path, data: str, output: str) -> None:
        run(
            "prepare",
            folder / "assets",
            "-m",
            model,
            "-o",
            folder / data,
            "--height",
            SIDE,
            "--width",
            SIDE,
            "--device",
            device,
        )
        paths = f"model={model}", f"data={folder / data}", f"output={folder / output}"
        run("train", RECIPES / recipe, *paths, "--device", device)

    init = "matdiff", "init", folder / "sd3", "--max-sequence-length", 1, "--max-matches", 5, "--dilation", 0
    assets(folder / "assets")
    assets(folder / "held-out", 48, seed=1)
    base(folder / "assets", folder / "sd3", device=device)
    run(*init, "-o", folder / "blank")
    prepare_and_train("toy-vae.yaml", folder / "blank", "vae-set", "vae")
    for name, rank in (("with", 64), ("without", 0)):
        [matvae] = (folder / "vae/export/matvae").glob("*.safetensors")
        run(*init, "-o", folder / f"{name}-blank", "--rank", rank, "--weights", matvae)
        prepare_and_train("toy.yaml", folder / f"{name}-blank", "set", name)
        print(f"\n{name} correspondence attention:")
        score(folder / name / "export", folder / "held-out", folder / f"{name}-results")


if __name__ == "__main__":
    app()
