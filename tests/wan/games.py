"""Tiny Matrix-Game checkpoints, with Skywork's tensor names spelt out here and not taken from our own maps."""

import json
import re
import shutil

import torch
from safetensors.torch import save_file
from transformers import CLIPVisionConfig, CLIPVisionModel

from tests.wan.tiny import randomised
from vcore_demo import FOLDER

ACTIONS = {
    "blocks": [0],
    "heads_num": 2,
    "hidden_size": 8,
    "keyboard_dim_in": 4,
    "keyboard_hidden_dim": 32,
    "mouse_hidden_dim": 32,
    "mouse_qk_dim_list": [8, 4, 4],
}
CONFIG = {"dim": 32, "num_heads": 2, "num_layers": 2, "ffn_dim": 48, "freq_dim": 16, "image_dim": 24}
CONFIG |= {"in_dim": 36, "out_dim": 16, "local_attn_size": 6, "action_config": ACTIONS}
SIZE = {"height": 32, "width": 48}

# From diffusers' scripts/convert_wan_to_diffusers.py, and then from FastVideo's `param_names_mapping`.
TO_DIFFUSERS = {
    r"^time_embedding\.0": "condition_embedder.time_embedder.linear_1",
    r"^time_embedding\.2": "condition_embedder.time_embedder.linear_2",
    r"^time_projection\.1": "condition_embedder.time_proj",
    r"^img_emb\.proj\.0": "condition_embedder.image_embedder.norm1",
    r"^img_emb\.proj\.1": "condition_embedder.image_embedder.ff.net.0.proj",
    r"^img_emb\.proj\.3": "condition_embedder.image_embedder.ff.net.2",
    r"^img_emb\.proj\.4": "condition_embedder.image_embedder.norm2",
    r"^head\.head": "proj_out",
    r"(^head\.)?modulation$": "scale_shift_table",
    r"\.self_attn\.": ".attn1.",
    r"\.cross_attn\.": ".attn2.",
    r"\.([qkv])\.": r".to_\1.",
    r"\.o\.": ".to_out.0.",
    r"\.norm3\.": ".norm2.",
    r"\.ffn\.0\.": ".ffn.net.0.proj.",
    r"\.ffn\.2\.": ".ffn.net.2.",
}
TO_FASTVIDEO = {
    r"^patch_embedding": "patch_embedding.proj",
    r"time_embedder\.linear_1": "time_embedder.mlp.fc_in",
    r"time_embedder\.linear_2": "time_embedder.mlp.fc_out",
    r"time_proj\.": "time_modulation.linear.",
    r"\.net\.0\.proj\.": ".fc_in.",
    r"\.net\.2\.": ".fc_out.",
    r"\.attn1\.": ".",
    r"\.to_out\.0\.": ".to_out.",
    r"(\d)\.norm2\.": r"\1.self_attn_residual_norm.norm.",
}
DIALECTS = {"original": [], "diffusers": [TO_DIFFUSERS], "fastvideo": [TO_DIFFUSERS, TO_FASTVIDEO]}


def renamed(name, dialect):
    for pattern, new in (pair for table in DIALECTS[dialect] for pair in table.items()):
        name = re.sub(pattern, new, name)
    return name


def random_weights(config):
    from vcore_wan.matrix import names
    from vcore_wan.matrix.dit import GameDiT
    from vcore_wan.matrix.spec import GameConfig

    torch.manual_seed(0)
    parsed = GameConfig.parse(config, "test")
    return names.OTHER_NAMES["original"].to_stored(randomised(GameDiT(parsed, parsed.action_config)).state_dict())


def save_game(folder, config=CONFIG, weights=None, causal=True, dialect="diffusers"):
    """In FastVideo's layout, from a config and weights that are Skywork's."""
    weights = weights or random_weights(config)
    (folder / "transformer").mkdir(parents=True)
    shutil.copytree(FOLDER / "vae", folder / "vae")
    sizes = {"intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "image_size": 16}
    torch.manual_seed(0)
    clip = CLIPVisionModel(CLIPVisionConfig(hidden_size=config["image_dim"], patch_size=8, hidden_act="gelu", **sizes))
    randomised(clip).save_pretrained(folder / "image_encoder")
    own = {name: x for name, x in config.items() if name not in ("dim", "num_heads", "in_dim", "out_dim")}
    own |= {"num_attention_heads": config["num_heads"], "attention_head_dim": config["dim"] // config["num_heads"]}
    (folder / "transformer/config.json").write_text(json.dumps({**own, "in_channels": 36, "text_dim": 0}))
    stored = {renamed(name, dialect): x.clone() for name, x in weights.items()}
    save_file(stored, folder / "transformer/diffusion_pytorch_model.safetensors")
    kind = "MatrixGame2CausalDMDPipeline" if causal else "MatrixGame2I2VPipeline"
    (folder / "model_index.json").write_text(json.dumps({"_class_name": kind}))
    return folder
