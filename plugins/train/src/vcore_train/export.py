"""Writes a trained network as a checkpoint in diffusers' layout."""

import functools
import json
import os
import shutil
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore import parallel
from vcore.checkpoint import Checkpoint
from vcore.files import atomic_folder
from vcore.namemap import Piece
from vcore.runtime import Runtime
from vcore.weights import read_tensor, write_tensors
from vcore_train.network import DiTNetwork
from vcore_train.ranks import whole

SHARD_BYTES = 5 << 30
WEIGHTS, LORA = "diffusion_pytorch_model", "pytorch_lora_weights.safetensors"
_LEAST_BYTES_TO_LINK = 16 << 20


def base_files(checkpoint: Checkpoint, folders: set[str], trained: str) -> list[Path]:
    """What the export takes over unchanged, relative to the checkpoint."""
    root = checkpoint.folder
    folders = folders | {name for name in checkpoint.index if (root / name).is_dir() and name.isidentifier()}
    files = [root / "model_index.json", root / trained / "config.json", *root.glob("LICENSE*"), *root.glob("NOTICE*")]
    files += [path for folder in sorted(folders - {trained}) for path in sorted((root / folder).rglob("*"))]
    return [path.relative_to(root) for path in files if path.is_file()]


def _share(source: Path, target: Path, temporary: bool) -> None:
    """Large files are linked where they can be. Small ones are copied, since someone may edit them."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.stat().st_size >= _LEAST_BYTES_TO_LINK:
        try:
            return (os.symlink if temporary else os.link)(source.resolve(), target)
        except OSError:
            pass
    shutil.copyfile(source, target)
    return None


def _stored_tensors(
    network: DiTNetwork, trained: Mapping[str, Tensor], runtime: Runtime
) -> Iterator[tuple[str, Tensor]]:
    """Under the checkpoint's names, on the host. The ranks gather one parameter at a time."""
    part, parameters = network.part, dict(network.dit.named_parameters())

    @functools.lru_cache(maxsize=1)
    def gathered(name: str) -> Tensor:
        weight = network.weight(name, whole(trained.get(name, parameters[name])), trained)
        return weight.to(part.dtype_of(name, runtime))

    def rows(piece: Piece) -> Tensor:
        return gathered(piece.ours)[piece.our_row :][: piece.rows].to("cpu")

    for name, pieces in part.names.by_stored(parameters).items():
        yield name, torch.cat([rows(piece) for piece in pieces])
    stored = part.stored(network.role.pipe.checkpoint)
    yield from ((name, read_tensor(stored[name])) for name in stored if part.names.is_unused(name))


def write_shards(folder: Path, tensors: Iterator[tuple[str, Tensor]], limit: int) -> None:
    """With one shard at a time in host memory."""
    names: list[list[str]] = []
    shard: dict[str, Tensor] = {}
    size = total = 0

    def flush() -> None:
        write_tensors(folder / str(len(names)), shard)
        names.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            flush()
            size = 0
        shard[name], size, total = tensor, size + tensor.nbytes, total + tensor.nbytes
    flush()
    index: dict[str, str] = {}
    for number, own in enumerate(names):
        file = (folder / str(number)).rename(folder / f"{WEIGHTS}-{number + 1:05d}-of-{len(names):05d}.safetensors")
        index |= dict.fromkeys(own, file.name)
    text = json.dumps({"metadata": {"total_size": total}, "weight_map": index}, indent=2)
    (folder / f"{WEIGHTS}.safetensors.index.json").write_text(text)


@torch.no_grad()
def write_export(
    path: Path,
    network: DiTNetwork,
    trained: Mapping[str, Tensor],
    files: list[Path],
    settings: Mapping[str, Any],
    runtime: Runtime,
    temporary: bool = False,
) -> None:
    """`runtime` gives the precision. A LoRA is merged into the DiT, and also written on its own."""
    if parallel.rank():
        deque(_stored_tensors(network, trained, runtime), maxlen=0)
        return
    with atomic_folder(path, True, own_names(files)) as partial:
        for file in files:
            _share(network.role.pipe.checkpoint.folder / file, partial / file, temporary)
        write_shards(partial / network.part.folder, _stored_tensors(network, trained, runtime), SHARD_BYTES)
        if network.adapter:
            write_tensors(partial / LORA, network.adapter.to_file(trained))
        (partial / "vcore.json").write_text(json.dumps(settings, indent=2) + "\n")


def own_names(files: list[Path]) -> set[str]:
    return {LORA, "vcore.json", *(file.parts[0] for file in files)}
