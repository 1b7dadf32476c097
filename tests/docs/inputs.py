"""Stand-ins for what the pages take for granted: checkpoints on the hub, and the reader's own files."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

import vcore
from tests.enhance import networks
from tests.helpers import SMALL, edit_json, picture
from tests.lora import files as loras
from tests.tasks import media
from tests.wan.tiny import make_dit
from vcore.media.write import write_video

# Every family's size rule takes this one.
SIZE = {"height": 64, "width": 96, "num_frames": 17}
STEPS = 4
MODEL = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"


def wan_variant(repo):
    if "TI2V" in repo:
        return "ti2v"
    if task := re.search("VACE|FLF2V", repo):
        return task[0].lower()
    causal = re.search("SFWan|CausalWan", repo)  # These take an image through the weights for text.
    return ("i2v" if re.search("I2V|InP", repo) and not causal else "t2v") + "-experts" * ("A14B" in repo)


def publish_wan(repo, tiny, folder):
    """A tiny Wan with the sampler, the boundary and the gates that its hub id implies."""
    shutil.copytree(tiny(wan_variant(repo)), folder, dirs_exist_ok=True)
    if re.search("SFWan|CausalWan", repo):
        edit_json(folder / "model_index.json", _class_name="WanCausalDMDPipeline")
    if re.search("Wan-AI/.*A14B", repo):
        edit_json(folder / "model_index.json", boundary_ratio=0.9 if "I2V" in repo else 0.875)
    if "FastWan2" in repo:
        edit_json(folder / "model_index.json", _class_name="WanDMDPipeline")
    if re.search("FastWan2.1|VSA", repo):
        weights = loras.base_weights(folder)
        for name in [name for name in weights if ".attn1.to_q." in name]:
            weights[name.replace("attn1.to_q", "to_gate_compress")] = weights[name].clone()
        for file in (folder / "transformer").glob("*.safetensors*"):
            file.unlink()
        save_file(weights, folder / "transformer/diffusion_pytorch_model.safetensors")
    return folder


def dit_weights(model):
    if str(model).endswith(".safetensors"):
        return load_file(model)
    return loras.base_weights(vcore.Pipeline(model).checkpoint.folder)


def whole_dit(path, model):
    """One that is told by its tensors, and so has heads of the published width."""
    save_file(make_dit(num_attention_heads=1, attention_head_dim=128).state_dict(), path)


def part_file(folder):
    return lambda path, _: save_file(loras.base_weights(vcore.Pipeline(MODEL).checkpoint.folder, folder), path)


def lora(path, model):
    weights = dit_weights(model)
    layers = [name.removesuffix(".weight") for name in weights if name.endswith(("to_q.weight", "wq.weight"))]
    loras.save(path, loras.factors(weights, layers))


def single_file(path, model):
    save_file(dit_weights(model), path)


def image(path, model):
    picture().save(path)


def prompts(path, model):
    captions = ["a red ball", "a blue cube"]
    texts = {
        ".txt": "\n".join(captions),
        ".csv": "\n".join(["prompt", *captions]),
        ".jsonl": "\n".join(map(json.dumps, captions)),
        ".json": json.dumps(captions),
    }
    path.write_text(texts[path.suffix])


def video(path, model):
    vcore.load(MODEL).generate("a red ball", **SMALL | SIZE).save(path)


def source_clip(path, model):
    media.saved(path, media.frames(SIZE["num_frames"], SIZE["height"], SIZE["width"]))


def interpolator(path, model):
    networks.interpolator(path)


def upscaler(path, model):
    networks.upscaler(path, 4)


def footage(path, model):
    """Five minutes, for a table that cuts clips from it."""
    frames = np.stack([np.array(picture(SIZE["height"], SIZE["width"]))] * 300)
    write_video(path, [frames], {**SIZE, "num_frames": len(frames), "fps": 1})


def clips(path, model):
    path.mkdir()
    video(path / "ball.mp4", model)
    (path / "ball.txt").write_text("a red ball")


def latents(path, model):
    """In version 1 of the format, which every release reads."""
    made = vcore.load(MODEL).generate("a red ball", **SMALL | SIZE)
    record = {"version": 1, "source": MODEL, "settings": made.settings}
    save_file({"latents": made.latents.contiguous()}, path, {"vcore": json.dumps(record)})


def strategy(path, model):
    """In FastVideo's format and of one step, so that it fits any request."""
    pipe = vcore.Pipeline(model)
    geometry = pipe.model.geometry(pipe.defaults())
    windows = {f"0_{layer}_{head}": [1, 1, 1] for layer in range(geometry.layers) for head in range(geometry.heads)}
    path.write_text(json.dumps(windows))


def provide(make, name, model):
    """Makes a file unless an earlier snippet has."""
    path = Path(re.sub(r"(:[\d.]+)?(@\d)?$", "", str(name)))
    assert path.resolve().is_relative_to(Path.cwd()), f"{name} must lie in the working folder"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with torch.random.fork_rng():
            make(path, model)
