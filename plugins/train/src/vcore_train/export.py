"""Writes a trained network as a checkpoint in diffusers' layout."""

import functools
import json
import os
import shutil
import tempfile
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from vcore import parallel
from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError
from vcore.files import atomic_write, check_version, read_json
from vcore.namemap import Piece
from vcore.pipeline import Pipeline
from vcore.runtime import Runtime
from vcore.weights import read_tensor, write_tensors
from vcore_train import folders
from vcore_train.adapter import Adapter
from vcore_train.network import DiTNetwork
from vcore_train.ranks import whole
from vcore_train.roles import RoleModel

SHARD_BYTES = 5 << 30
WEIGHTS, LORA = "diffusion_pytorch_model", "pytorch_lora_weights.safetensors"
SETTINGS, CONTENTS = "vcore.json", ".vcore-files.json"
_CONTENTS_VERSION = _LORA_VERSION = 1
_LEAST_BYTES_TO_LINK = 16 << 20

Experts = Mapping[DiTNetwork, Mapping[str, Tensor]]
"""The networks of the exported role, and the values of what each trains."""


@dataclass(frozen=True)
class Description:
    """`settings` are vcore.json's, and `files` those that it names. `expert` counts from 1, if there are several."""

    settings: dict[str, Any]
    files: dict[str, bytes]
    expert: int | None
    changed: dict[str, Any]
    """The settings in which it differs from its base. A LoRA records these, and so also suits the base's kin."""
    trigger: str | None = None

    def write(self, folder: Path) -> None:
        for name, data in self.files.items():
            (folder / name).write_bytes(data)
        (folder / SETTINGS).write_text(json.dumps(self.settings, indent=2) + "\n")


def base_files(checkpoint: Checkpoint, parts: set[str], *trained: str) -> list[Path]:
    """What the export takes over unchanged, relative to the checkpoint."""
    if checkpoint.layout.configs or checkpoint.file:
        raise VcoreError(
            f"a full export takes over its model's files, so it needs {checkpoint.name} in diffusers' layout. "
            "A LoRA alone does not"
        )
    root = checkpoint.folder
    parts = parts | {name for name in checkpoint.index if (root / name).is_dir() and name.isidentifier()}
    files = [
        root / checkpoint.index_file,
        *(root / folder / "config.json" for folder in trained),
        *root.glob("LICENSE*"),
        *root.glob("NOTICE*"),
        root / "start.png",
    ]
    files += [path for folder in sorted(parts - {*trained}) for path in sorted((root / folder).rglob("*"))]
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


@contextmanager
def without_weights(
    base: Pipeline, model_options: Mapping[str, Any] | None = None, description: Description | None = None
) -> Iterator[Pipeline]:
    """The base's configs with another vcore.json or with none, which is enough to give defaults and check requests."""
    root = base.checkpoint.folder
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        try:
            for file in (root / base.checkpoint.index_file, *root.glob("*/*config.json")):
                _share(file, folder / file.relative_to(root), temporary=True)
            if description:
                description.write(folder)
        except OSError as error:
            raise VcoreError(f"cannot write {folder}: {error.strerror}") from None
        runtime = base.runtime
        yield Pipeline(folder, device=runtime.device, dtype=runtime.dtype, model_options=model_options, num_gpus=1)


def _stored_tensors(
    network: DiTNetwork, trained: Mapping[str, Tensor], runtime: Runtime
) -> Iterator[tuple[str, Tensor]]:
    """Under the checkpoint's names, on the host. The ranks gather one parameter at a time."""
    part, aware, parameters = network.part, network.role.aware, dict(network.dit.named_parameters())

    @functools.lru_cache(maxsize=1)
    def gathered(name: str) -> Tensor:
        weight = network.weight(name, whole(trained.get(name, parameters[name])), trained)
        return weight.to(part.dtype_of(name, runtime))

    def rows(piece: Piece) -> Tensor:
        return gathered(piece.ours)[piece.our_row :][: piece.rows].to("cpu")

    for name, pieces in part.names.by_stored(parameters).items():
        tensor = torch.cat([rows(piece) for piece in pieces])
        yield from (aware.stored(name, tensor, pieces[0].ours, gathered) if aware else {name: tensor}).items()
    stored = part.stored(network.role.pipe.checkpoint)
    buffers = part.names.by_stored(dict(network.dit.named_buffers()))
    yield from ((name, read_tensor(stored[name])) for name in stored if name in buffers or part.names.is_unused(name))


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


def lora_name(role: RoleModel, name: str = LORA) -> str:
    """That of `student_2` ends in _2."""
    return name.replace(".", f"{role.name.removeprefix(role.role)}.")


def _lora_tensors(network: DiTNetwork, adapter: Adapter, trained: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The factors, and whole, the backend's weights that were trained beside them. Every rank must ask."""
    in_full = {name: whole(tensor) for name, tensor in trained.items() if name not in adapter.factors}
    stored = network.part.names.to_stored(in_full)
    return adapter.to_file(trained) | {f"transformer.{name}": tensor for name, tensor in stored.items()}


@torch.no_grad()
def _gathered_loras(experts: Experts, description: Description) -> Callable[[Path], None]:
    """Every rank must ask. The result writes the first expert's LoRA to a path, and any other's beside it."""
    loras = {x.role: _lora_tensors(x, x.adapter, own) for x, own in experts.items() if x.adapter}

    def write(path: Path) -> None:
        for role, tensors in loras.items():
            record = {"version": _LORA_VERSION, "expert": role.expert, "settings": description.changed}
            header = {"vcore": json.dumps(record)}
            header |= {"modelspec.trigger_phrase": description.trigger} if description.trigger else {}
            write_tensors(path.with_name(lora_name(role, path.name)), tensors, header, overwrite=True)

    return write


def write_loras(path: Path, experts: Experts, description: Description) -> None:
    """With any file of the backend's that they name."""
    write = _gathered_loras(experts, description)
    if parallel.rank():
        return
    for name in description.files.keys() & set(map(str, description.changed.get("attention_options", {}).values())):
        with atomic_write(path.with_name(name), overwrite=True) as partial:
            partial.write_bytes(description.files[name])
    write(path)


@torch.no_grad()
def write_export(
    path: Path,
    experts: Experts,
    files: list[Path] | None,
    description: Description,
    runtime: Runtime,
    temporary: bool = False,
) -> None:
    """`runtime` gives the precision. A LoRA is written on its own, and also merged, unless there are no `files`."""
    write_lora, base = _gathered_loras(experts, description), next(iter(experts)).role.pipe.checkpoint.folder
    experts = experts if files else {}
    if parallel.rank():
        for expert, own in experts.items():
            deque(_stored_tensors(expert, own, runtime), maxlen=0)
        return
    with folders.replacing(path, own_files) as partial:
        for file in files or ():
            _share(base / file, partial / file, temporary)
        for expert, own in experts.items():
            write_shards(partial / expert.part.folder, _stored_tensors(expert, own, runtime), SHARD_BYTES)
        write_lora(partial / LORA)
        description.write(partial)
        _write_contents(partial, folders.files_in(partial))


def _write_contents(folder: Path, files: Collection[Path]) -> None:
    names = [file.relative_to(folder).as_posix() for file in files]
    with atomic_write(folder / CONTENTS) as partial:
        partial.write_text(json.dumps({"version": _CONTENTS_VERSION, "files": names}, indent=2) + "\n")


def own_files(folder: Path) -> list[Path]:
    """An export's files, without any that a user has put among them."""
    if folder.is_symlink():
        return [folder]
    if not (folder / CONTENTS).is_file():
        return []
    contents = read_json(folder / CONTENTS)
    check_version(contents.get("version"), _CONTENTS_VERSION, folder / CONTENTS)
    names = contents.get("files", ())
    listed = [file for file in folders.files_in(folder) if file.relative_to(folder).as_posix() in names]
    return [*listed, folder / CONTENTS]


def _is_unlisted(folder: Path) -> bool:
    return (folder / SETTINGS).is_file() and not own_files(folder)


def _named_as_ours(folder: Path, names: Collection[Path]) -> list[Path]:
    """The files that have one of these names, or one that every export may use."""
    patterns: tuple[str, ...] = (f"*/{WEIGHTS}-*-of-*.safetensors", f"*/{WEIGHTS}.safetensors.index.json", SETTINGS)
    patterns += LORA, LORA.replace(".", "_[2-9].")
    usual = folders.matching(folder, *patterns)
    return [file for file in folders.files_in(folder) if file in usual or file.relative_to(folder) in names]


def check_replaceable(folder: Path, names: Collection[Path]) -> None:
    """Refuse now if a user's file stands in the way of an export that will have files of these names."""
    named = _named_as_ours(folder, names)
    if _is_unlisted(folder):
        # Without a list, these may be another model's, and would be taken for parts of the new export.
        others = set(folders.files_in(folder)).difference(named)
        in_the_way = [file for file in others if file.parent != folder and file.suffix in (".safetensors", ".json")]
    else:
        in_the_way = list(set(named).difference(own_files(folder)))
    if in_the_way:
        raise VcoreError(f"{min(in_the_way)} is not from this run, and is in the way of its export. Move it")


def list_contents(folder: Path, names: Collection[Path]) -> None:
    """The migration of vcore 0.1's exports, which have no list of their files."""
    if _is_unlisted(folder):
        _write_contents(folder, _named_as_ours(folder, names))
