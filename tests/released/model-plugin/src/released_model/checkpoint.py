"""A checkpoint to try the model on, in diffusers' layout."""

import json
from pathlib import Path

from vcore.errors import VcoreError
from vcore.files import atomic_folder


def write_checkpoint(folder: Path, seed: int = 0) -> None:
    """Write a checkpoint with random weights to a new folder."""
    # Imported here, so that --help does not wait for torch.
    import torch
    from vcore.weights import write_tensors

    from .dit import DiTConfig
    from .model import PIPELINE, make_parts

    if folder.exists():
        raise VcoreError(f"{folder} already exists. Choose another name")
    torch.manual_seed(seed)
    config = DiTConfig()
    with atomic_folder(folder) as partial:
        for part in make_parts(config).values():
            tensors = part.names.to_stored(part.module.state_dict())
            write_tensors(partial / part.folder / "diffusion_pytorch_model.safetensors", tensors)
        (partial / "transformer/config.json").write_text(config.model_dump_json())
        (partial / "model_index.json").write_text(json.dumps({"_class_name": PIPELINE}))
