"""The steps around demo-game.yaml, which trains the toy game. Run it with --help."""

import json
import random
import shutil
import statistics
from pathlib import Path

import numpy as np
import torch
import typer
from PIL import Image
from transformers import CLIPVisionConfig, CLIPVisionModel

import vcore
from vcore.checkpoint import Checkpoint
from vcore.files import atomic_folder
from vcore.media.write import write_video
from vcore.weights import read_tensor, write_tensors
from vcore_demo import FOLDER
from vcore_demo.game import BLOCK, FPS, HEIGHT, KEYS, WIDTH, World, obeyed
from vcore_demo.scenes import Scene
from vcore_wan.matrix import names
from vcore_wan.matrix.dit import GameDiT
from vcore_wan.matrix.spec import GameConfig

FRAMES, WEIGHTS = 33, "transformer/diffusion_pytorch_model.safetensors"
SETTINGS = {"height": HEIGHT, "width": WIDTH, "num_frames": FRAMES, "fps": FPS}
ACTIONS = {"blocks": [0, 1], "enable_mouse": False, "key_names": list(KEYS), "keyboard_dim_in": len(KEYS)}
ACTIONS |= {"heads_num": 2, "hidden_size": 16, "keyboard_hidden_dim": 64, "windows_size": 1}
DIT: dict[str, object] = {
    "num_attention_heads": 4,
    "attention_head_dim": 36,
    "num_layers": 4,
    "ffn_dim": 384,
    "freq_dim": 32,
}
DIT |= {"in_channels": 36, "image_dim": 48, "num_frames_per_block": 1, "local_attn_size": 2, "action_config": ACTIONS}
# Its random patch embedding is all that the DiT reads of it, and is enough to recall the picture's colours.
CLIP = {"hidden_size": 48, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
CLIP |= {"image_size": 32, "patch_size": 8}

app = typer.Typer(add_completion=False)


@app.command()
def blank(folder: Path) -> None:
    """Write the untrained game, on the demo's VAE."""
    torch.manual_seed(0)
    config = GameConfig.parse(DIT, "the game")
    dit = GameDiT(config, config.action_config)
    torch.nn.init.zeros_(dit.head.weight)
    files = {
        "model_index.json": {"_class_name": "MatrixGame2CausalDMDPipeline"},
        "transformer/config.json": DIT,
        "vcore.json": {"version": 1, **SETTINGS, "flow_shift": 1, "timesteps": [1000, 500]},
    }
    with atomic_folder(folder) as partial:
        shutil.copytree(FOLDER / "vae", partial / "vae")
        CLIPVisionModel(CLIPVisionConfig(**CLIP)).half().save_pretrained(partial / "image_encoder")
        write_tensors(partial / WEIGHTS, names.DIT.to_stored(dit.state_dict()))
        for name, values in files.items():
            (partial / name).write_text(json.dumps(values, indent=2) + "\n")
        world = World(Scene("red", "ball", "left", "meadow"), (0, 1.4), 0)
        Image.fromarray(world.render(np.zeros((1, len(KEYS)), np.float32))[0]).save(partial / "start.png")


@app.command()
def clips(folder: Path, count: int = 700, seed: int = 0, device: str = "cpu") -> None:
    """Ray-trace games of random keys, each with its actions in a table."""
    rng = random.Random(seed)
    with atomic_folder(folder) as partial:
        for number in range(count):
            actions = (world := World.draw(rng)).play(rng, FRAMES)
            write_video(partial / f"{number:05d}.mp4", [world.render(actions, device)], SETTINGS)
            np.savetxt(partial / f"{number:05d}.actions.csv", actions, "%d", ",", header=",".join(KEYS), comments="")


@app.command()
def score(model: str, games: int = 24, blocks: int = 32) -> None:
    """Print the share of blocks in which the object goes the way of the keys, on new pictures and actions."""
    pipe, rng, verdicts = vcore.load(model), random.Random("not a seed of `clips`"), list[bool]()
    for seed in range(games):
        actions = (world := World.draw(rng)).play(rng, 1 + BLOCK * blocks)
        video = pipe.generate(image=Image.fromarray(world.render(actions[:1])[0]), actions=actions, seed=seed)
        verdicts += obeyed(video.frames, actions, world)
    print(f"{statistics.mean(verdicts):.1%} of {len(verdicts)} blocks")


@app.command()
def embed(export: Path, folder: Path) -> None:
    """Write an export as vcore-demo holds it: in float16, and without the VAE and the index that the package adds."""
    with atomic_folder(folder) as partial:
        left_out = shutil.ignore_patterns("vae", "model_index.json", ".*", "diffusion_pytorch_model*")
        shutil.copytree(export, partial, ignore=left_out, dirs_exist_ok=True)
        stored = Checkpoint.open(export).tensors("transformer")
        write_tensors(partial / WEIGHTS, {name: read_tensor(x).half() for name, x in stored.items()})


if __name__ == "__main__":
    app()
