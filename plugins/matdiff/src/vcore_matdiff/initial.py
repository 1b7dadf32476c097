"""Writes an untrained MatDiff that computes what its Stable Diffusion 3 does."""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError, listing
from vcore.files import atomic_folder
from vcore.namemap import NameMap
from vcore.parts import Weights
from vcore.runtime import Runtime
from vcore.tensorfile import StoredTensor, read_header
from vcore.weights import check_tensors, read_tensor, write_tensors
from vcore_matdiff import encoders, vae
from vcore_matdiff.dit import MatDiffDiT
from vcore_matdiff.spec import MATVAE, PIPELINE, Additions, DiTConfig, Spec

_WEIGHTS = "diffusion_pytorch_model"
_ADDED = ("condition_embed.", "branch_embed.", ".correspondence.")
Stored = Mapping[str, StoredTensor]


def _link(source: Path, target: Path) -> None:
    """Settings are copied, since someone may edit them."""
    target.parent.mkdir(exist_ok=True)
    try:
        (os.link if source.suffix == ".safetensors" else shutil.copyfile)(source.resolve(), target)
    except OSError:
        shutil.copyfile(source, target)


def _write_json(path: Path, value: object) -> None:
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value, indent=2) + "\n")


def _added(dit: nn.Module) -> dict[str, Tensor]:
    """All start at zero, except the queries, keys and values, without which the output could not learn."""
    added = {name: torch.zeros(x.shape) for name, x in dit.named_parameters() if any(mark in name for mark in _ADDED)}
    generator = torch.Generator().manual_seed(0)
    for weight in (weight for name, weight in added.items() if ".to_qkv." in name):
        weight.normal_(std=weight.shape[1] ** -0.5, generator=generator)
    return added


def _matvae(module: nn.Module, rgb: Stored) -> dict[str, Tensor]:
    """The RGB VAE, widened, and with offsets of zero in place of the encoder's result."""
    tensors = {name: torch.zeros(x.shape) for name, x in module.named_parameters()}
    for name, tensor in tensors.items():
        if not name.startswith("encoder.conv_out."):
            tensor[tuple(map(slice, rgb[name].shape))] = read_tensor(rgb[name])
    # From zeros, roughness and metallic are hardly learnt. So the encoder starts by reading them as it read green and
    # blue, in place of the base colour, which the latents hold already. The decoder's new outputs start at random.
    first, last = tensors["encoder.conv_in.weight"], tensors["decoder.conv_out.weight"]
    first[:, 3:], first[:, :3] = first[:, 1:3], 0
    last[3:].normal_(std=float(last[:3].std()), generator=torch.Generator().manual_seed(0))
    return tensors


def _given(files: Sequence[Path], shapes: Mapping[str, tuple[int, ...]]) -> dict[str, StoredTensor]:
    given: dict[str, StoredTensor] = {}
    for file in files:
        tensors = {name.removeprefix("transformer."): tensor for name, tensor in read_header(file).items()}
        if misfits := [name for name, tensor in tensors.items() if tensor.shape != shapes.get(name)]:
            raise VcoreError(
                f"{file} has tensors that this model lacks, or has in another shape: {listing(misfits, 5)}"
            )
        given |= tensors
    return given


def _write_dit(folder: Path, base: Stored, added: dict[str, Tensor], given: Stored) -> None:
    """The base's files become shards, as they are unless `given` changes them. The last shard holds what was added."""
    files, index = sorted({tensor.path for tensor in base.values()}), dict[str, str]()
    for number, file in enumerate([*files, None], 1):
        shard = folder / f"{_WEIGHTS}-{number:05d}-of-{len(files) + 1:05d}.safetensors"
        names = [name for name, tensor in base.items() if tensor.path == file] if file else list(added)
        if file and given.keys().isdisjoint(names):
            _link(file, shard)
        else:
            stored = {**base, **given}
            write_tensors(shard, {name: read_tensor(stored[name]) if name in stored else added[name] for name in names})
        index |= dict.fromkeys(names, shard.name)
    _write_json(folder / f"{_WEIGHTS}.safetensors.index.json", {"metadata": {}, "weight_map": index})


def write_initial(source: str | Path, folder: Path, additions: Additions, weights: Sequence[Path] = ()) -> None:
    base = Checkpoint.open(source)
    if (kind := base.index.get("_class_name")) != "StableDiffusion3Pipeline":
        raise VcoreError(f"{base.name} is a {kind}, and MatDiff starts from a StableDiffusion3Pipeline")
    spec, config = Spec.read(base), {**base.config("transformer/config.json"), "matdiff": additions.model_dump()}
    with torch.device("meta"):
        dit, matvae = MatDiffDiT(DiTConfig.parse(config, base.name)), vae.MatVAE(spec.vae)
        rgb = nn.ModuleDict({"encoder": vae.Encoder(spec.vae, 3).encoder, "decoder": vae.Decoder(spec.vae, 3).decoder})
        kept = [*encoders.parts(base, spec, Runtime.choose("cpu")).values(), Weights("vae", rgb)]
    state = {**dit.state_dict(), **({} if additions.dual_branch else matvae.state_dict())}
    given, added = _given(weights, {name: tuple(x.shape) for name, x in state.items()}), _added(dit)
    patterns = [pattern for part in kept for pattern in part.files(base)] + ["LICENSE*", "NOTICE*"]
    with atomic_folder(folder) as partial:
        base.fetch([*patterns, *base.weight_files("transformer")])
        for part in kept:
            part.check(base)
        check_tensors(dit, NameMap(), base.tensors("transformer"), f"{base.name}/transformer", added)
        patterns += [f"{name}/*.json" for name in (*encoders.text_parts(spec), "vae", "scheduler")]
        for file in filter(Path.is_file, {file for pattern in patterns for file in base.folder.glob(pattern)}):
            _link(file, partial / file.relative_to(base.folder))
        _write_json(partial / "model_index.json", {**base.index, "_class_name": PIPELINE})
        _write_json(partial / "transformer/config.json", config)
        _write_dit(partial / "transformer", base.tensors("transformer"), added, given)
        if not additions.dual_branch:
            tensors = _matvae(matvae, base.tensors("vae"))
            tensors |= {name: read_tensor(given[name]) for name in given.keys() & tensors.keys()}
            _write_json(partial / MATVAE / "config.json", spec.vae.model_dump())
            write_tensors(partial / MATVAE / f"{_WEIGHTS}.safetensors", tensors)
