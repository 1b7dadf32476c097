"""Full-size random checkpoints that take seconds to write, and peers that run on their weights.

Tensors of one shape lie in the same stretch of a file, each a little further on. So they all differ, and 100 GB of
weights need 4 GB of disk. Only vcore's own reader accepts such a file. Tokenizers are those of the tests' tiny models.
"""

import itertools
import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

import vcore
from benchmarks.random_wan import DIT, UMT5_XXL
from vcore.parts import Weights
from vcore_demo import FOLDER

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WAN_14B = {"num_attention_heads": 40, "num_layers": 40, "ffn_dim": 13824}
WAN = {"attention_head_dim": 128, "text_dim": 4096, "freq_dim": 256, "in_channels": 16, "out_channels": 16}
WAN_VAE = {"base_dim": 96, "decoder_base_dim": 96, "z_dim": 16, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2}
WAN_VAE |= {"latents_mean": [0] * 16, "latents_std": [1] * 16}
_STAGGER = 256


def write_pooled(path: Path, shapes: Mapping[str, tuple[int, ...]]) -> None:
    groups: dict[tuple[tuple[int, ...], bool], list[str]] = {}
    for name, shape in shapes.items():
        gain = math.prod(shape[1:]) == 1 and not name.endswith("bias")
        groups.setdefault((shape, gain), []).append(name)
    header, pools, end = {}, [], 0
    for (shape, gain), names in groups.items():
        size, spread = math.prod(shape), 0.05 if math.prod(shape[1:]) == 1 else (3 * math.prod(shape[1:])) ** -0.5
        pools.append(
            torch.empty(size + _STAGGER * len(names), dtype=torch.bfloat16, device=DEVICE).normal_(gain, spread)
        )
        for number, name in enumerate(names):
            start = end + 2 * _STAGGER * number
            header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, start + 2 * size]}
        end += pools[-1].nbytes
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for pool in pools:
            file.write(pool.cpu().view(torch.uint8).numpy().data)


def enlarge(folder: Path, configs: Mapping[str, Mapping[str, Any]], files: Mapping[str, str] = {}) -> Path:
    """Change a small checkpoint's configurations, and give it weights that fit. `files` names the unusual ones."""
    torch.manual_seed(0)
    for name, changes in configs.items():
        config = folder / name / "config.json"
        config.write_text(json.dumps((json.loads(config.read_text()) if config.exists() else {}) | dict(changes)))
    for path in [path for path in folder.rglob("*") if ".safetensors" in path.name or path.name == "vcore.json"]:
        path.unlink()
    pipe = vcore.Pipeline(folder)
    with torch.device("meta"):
        parts = [part for part in pipe.model.trainable().parts(pipe.runtime).values() if isinstance(part, Weights)]
    for name in {part.folder for part in parts}:
        pieces = [part.names.pieces(dict(part.module.named_parameters())) for part in parts if part.folder == name]
        shapes = {piece.stored: piece.stored_shape for piece in itertools.chain(*pieces)}
        write_pooled(folder / name / files.get(name, "model.safetensors"), shapes)
    return folder


def wan(folder: Path, dit: Mapping[str, int] = DIT) -> Path:
    configs = {"transformer": {**dit, **WAN}, "text_encoder": UMT5_XXL, "vae": WAN_VAE}
    return folder if folder.exists() else enlarge(shutil.copytree(FOLDER, folder), configs)


def peer_of(pipe: vcore.Pipeline, model: torch.nn.Module, dtype: torch.dtype | None = None) -> torch.nn.Module:
    """A diffusers model from the meta device, on the DiT's weights. It may have fewer blocks."""
    ours = dict(pipe.part("dit").named_parameters())
    stored = pipe._engine.store.targets["dit"].namings["diffusers"].to_stored(ours)
    exact = model._keep_in_fp32_modules or ()

    def converted(name: str) -> torch.Tensor:
        return stored[name].to(dtype or (torch.float32 if set(exact) & set(name.split(".")) else torch.bfloat16))

    model.load_state_dict({name: converted(name) for name in model.state_dict()}, assign=True)
    return model.to(DEVICE).eval()
