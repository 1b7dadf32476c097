"""Writes a full-size Wan2.1 1.3B folder with random weights, through diffusers and transformers."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from safetensors.torch import save_file

from vcore.tensorfile import read_header
from vcore_demo import FOLDER

DIT = {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
VAE: dict[str, int] = {}  # diffusers' defaults are Wan2.1's.


def randomised(module: torch.nn.Module) -> torch.nn.Module:
    """Norms start at one and biases at zero, which rounding would not disturb."""
    for name, parameter in module.named_parameters():
        if parameter.ndim == 1 or name.endswith("gamma"):
            parameter.detach().add_(0.05 * torch.randn_like(parameter))
    return module.eval()


def save_checkpoint(folder: Path, device: str = "cuda") -> None:
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
    from transformers import T5Tokenizer, UMT5Config, UMT5EncoderModel

    torch.manual_seed(0)
    with torch.device(device):
        models = {
            "text_encoder": randomised(UMT5EncoderModel(UMT5Config(**UMT5_XXL))).bfloat16(),
            "transformer": randomised(WanTransformer3DModel(**DIT)),
            "vae": randomised(AutoencoderKLWan(**VAE)),
        }
    small = {
        "tokenizer": T5Tokenizer.from_pretrained(FOLDER / "tokenizer"),
        "scheduler": UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    }
    for name, part in small.items():
        part.save_pretrained(folder / name)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: models[name].save_pretrained(folder / name, max_shard_size="5GB"), models))
    WanPipeline(**models, **small).save_config(folder)
    models.clear()
    torch.cuda.empty_cache()


def save_fastwan(base: Path, folder: Path) -> dict[str, torch.Tensor]:
    """Link to a Wan folder, add FastWan's pipeline name and VSA gates, and return the gates."""
    for part in base.iterdir():
        if part.is_dir():
            (folder / part.name).mkdir(parents=True)
            for file in part.iterdir():
                if part.name != "transformer" or not file.name.endswith(".index.json"):
                    (folder / part.name / file.name).symlink_to(file.absolute())
    index = json.loads((base / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps({**index, "_class_name": "WanDMDPipeline"}))

    torch.manual_seed(0)
    transformer, gates = folder / "transformer", {}
    config = json.loads((transformer / "config.json").read_text())
    width = config["num_attention_heads"] * config["attention_head_dim"]
    for layer in range(config["num_layers"]):
        gates |= torch.nn.Linear(width, width).state_dict(prefix=f"blocks.{layer}.to_gate_compress.")
    save_file(gates, transformer / "gates.safetensors")
    files = {name: file.name for file in transformer.glob("*.safetensors") for name in read_header(file)}
    (transformer / "diffusion_pytorch_model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return gates
