"""LoRA files as other programs write them, and what they must do to a checkpoint's tensors."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

WAN_LAYERS = {
    "blocks.0.attn1.to_q": "blocks.0.self_attn.q",
    "blocks.0.attn1.to_v": "blocks.0.self_attn.v",
    "blocks.1.attn1.to_out.0": "blocks.1.self_attn.o",
    "blocks.1.attn2.to_k": "blocks.1.cross_attn.k",
    "blocks.0.ffn.net.0.proj": "blocks.0.ffn.0",
    "blocks.1.ffn.net.2": "blocks.1.ffn.2",
    "condition_embedder.time_proj": "time_projection.1",
    "condition_embedder.text_embedder.linear_2": "text_embedding.2",
    "proj_out": "head.head",
}


def fastvideo_name(name):
    for old, new in [
        (r"attn1\.", ""),
        (r"to_out\.0", "to_out"),
        (r"net\.0\.proj", "fc_in"),
        (r"net\.2|linear_2", "fc_out"),
        ("time_proj", "time_modulation.linear"),
    ]:
        name = re.sub(old, new, name)
    return name


def base_weights(folder, part="transformer"):
    return {name: x for file in (folder / part).glob("*.safetensors") for name, x in load_file(file).items()}


def dit_weights(pipe, part="dit"):
    """Under the checkpoint's names."""
    tensors = pipe._engine.store.targets[part].namings["diffusers"].to_stored(dict(pipe.part(part).named_parameters()))
    return {name: tensor.detach().cpu().clone() for name, tensor in tensors.items()}


def assert_weights(pipe, expected, part="dit"):
    torch.testing.assert_close(dit_weights(pipe, part), expected, rtol=0, atol=2e-6)


def factors(base, layers, seed=0):
    """(down, up) for each layer. The ranks differ."""
    generator = torch.Generator().manual_seed(seed)
    shapes = {layer: (2 + number % 2, base[f"{layer}.weight"].shape) for number, layer in enumerate(layers)}
    return {
        layer: tuple(0.1 * torch.randn(size, generator=generator) for size in ((rank, shape[1]), (shape[0], rank)))
        for layer, (rank, shape) in shapes.items()
    }


def merged(base, pairs, strength=1.0, alpha=None):
    deltas = {f"{n}.weight": (alpha or len(down)) / len(down) * up @ down for n, (down, up) in pairs.items()}
    return {name: tensor + strength * deltas.get(name, 0) for name, tensor in base.items()}


def save(path, pairs, name=lambda layer: f"transformer.{layer}", keys=("lora_A", "lora_B"), alpha=None, **more):
    """`alpha` is the ending of its key and its value."""
    tensors = dict(more.pop("extra", {}))
    for layer, pair in pairs.items():
        tensors |= {f"{name(layer)}.{key}.weight": x.clone() for key, x in zip(keys, pair, strict=True)}
        tensors |= {f"{name(layer)}.{alpha[0]}": torch.tensor(alpha[1])} if alpha else {}
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path, {key: json.dumps(value) for key, value in more.items()})
    return path
