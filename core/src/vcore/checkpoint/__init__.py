"""A checkpoint in diffusers' layout: a local folder, or a hub repository fetched as its files are needed."""

import hashlib
import json
import logging
import os
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from vcore._engine.registry import hints, registry
from vcore.checkpoint import _hub
from vcore.checkpoint._single_file import dit_tensors
from vcore.digests import file_digests
from vcore.errors import VcoreError, listing, suggest
from vcore.files import read_json, user_path
from vcore.tensorfile import FLOATS, StoredTensor, read_headers

__all__ = ["Checkpoint"]

log = logging.getLogger("vcore")

# A hub's patterns match across slashes, so these also reach folders inside a part's.
_INDEXES = ("model_index.json", "modular_model_index.json")
_CONFIGS = (*_INDEXES, "vcore.json", "*/config.json", "*/*_config.json", "*/*.safetensors.index.json")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>\w[\w./-]*))?")
_PART_SUFFIXES = (".safetensors", ".gguf", ".bin", ".json", ".model", ".txt")
_WEIGHTS = ("diffusion_pytorch_model.safetensors", "model.safetensors")


def read_weights(files: Sequence[Path]) -> dict[str, StoredTensor]:
    """A part's tensors. Plugins are asked about all but safetensors files of plain floats."""
    with suppress(VcoreError):
        plain = read_headers(files)
        if all(tensor.dtype in FLOATS for tensor in plain.values()):
            return plain
    for name in registry().claims("weight format"):
        try:
            read = registry().load("weight format", name)
        except VcoreError as error:  # One broken plugin must not stop the files that need none of it.
            log.warning(f"skipping a weight format: {error}")
            continue
        if (tensors := read(files)) is not None:
            return tensors
    return read_headers(files)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    hub_id: str | None = None
    notice: str = ""
    single_files: Mapping[str, Path] = field(default_factory=dict, hash=False)
    """Files that take the place of parts' own weights, by folder."""

    @classmethod
    def open(cls, source: str | os.PathLike[str] | None = None, revision: str | None = None) -> Self:
        """Open a registered name, a folder or `owner/name[@revision]`, in that order. Only configs are fetched."""
        name = hints()["default checkpoint"] if source is None else os.fspath(source)
        location, notice = name, ""
        named = {*registry().claims("checkpoint"), *hints()["checkpoint"]}
        if name in named and not isinstance(source, os.PathLike):
            entry = registry().load("checkpoint", name)
            location, notice = os.fspath(entry.location), entry.notice
        folder = user_path(location)
        if os.path.isfile(folder):  # noqa: PTH113 (pathlib's raises for a long name)
            raise VcoreError(f"{name} is a file; a checkpoint is the folder that holds model_index.json")
        if location and os.path.isdir(folder):  # noqa: PTH112
            checkpoint = cls(name, folder.absolute(), None, notice)
        elif (hub := _HUB_ID.fullmatch(location)) and not isinstance(source, os.PathLike):
            if revision and hub["revision"] not in (None, revision):
                raise VcoreError(f"{name} names a revision already, so leave out the revision {revision!r}")
            snapshot = _hub.open_snapshot(hub["repo"], _CONFIGS, revision or hub["revision"])
            checkpoint = cls(name, snapshot, hub["repo"], notice)
        else:
            near = "" if os.sep in name else f" {suggest(name, named)}"
            if name.lower() in registry().claims("model"):
                near = " It is a family of models: name one of its checkpoints."
            raise VcoreError(f"{name!r} is not a folder, a hub id (owner/name) or a checkpoint's name.{near}")
        if revision and not checkpoint.hub_id:
            raise VcoreError(f"a revision goes with a hub id, and {name} is a folder")
        if not any(map(checkpoint.has, _INDEXES)):
            if not checkpoint.hub_id and (inner := min(folder.glob("*/*model_index.json"), default=None)):
                raise VcoreError(f"{name} has no model_index.json. Did you mean {inner.parent}?")
            raise VcoreError(
                f"{name} has no model_index.json. vcore reads checkpoints in diffusers' layout, "
                "whose hub ids often end in -Diffusers"
            )
        return checkpoint

    def replacing(self, files: Mapping[str, str | os.PathLike[str]]) -> Self:
        """The same checkpoint, with one file for the weights of each of some folders."""
        paths = {folder: user_path(file).absolute() for folder, file in files.items()}
        for path in paths.values():
            read_weights([path])
        return replace(self, single_files=paths)

    @property
    def source(self) -> str:
        """What opens these very files again."""
        return f"{self.hub_id}@{self.folder.name}" if self.hub_id else str(self.folder)

    def describe(self) -> dict[str, str]:
        """For a video's metadata, which must not show where a folder lies."""
        if self.hub_id:
            return {"model": self.hub_id, "revision": self.folder.name}
        return {"model": self.name if self.name in registry().claims("checkpoint") else self.folder.resolve().name}

    def has(self, file: str) -> bool:
        return (self.folder / file).is_file()

    def config(self, file: str) -> dict[str, Any]:
        part = file.partition("/")[0]
        if "/" in file and not (self.folder / part).exists():
            match self.index.get(part):  # A modular index may borrow a part from another repository.
                case [_, _, {"pretrained_model_name_or_path": str(source)}] if source != self.hub_id:
                    raise VcoreError(f"{self.name} takes its {part} from {source}. Put that in {self.folder / part}")
        return read_json(self.folder / file)

    @property
    def index_file(self) -> str:
        return next(filter(self.has, _INDEXES), _INDEXES[0])

    @property
    def index(self) -> dict[str, Any]:
        return self.config(self.index_file)

    def fetch(self, patterns: Sequence[str]) -> None:
        """Download the files that match, from the commit that the configuration came from."""
        if self.hub_id and patterns:
            _hub.fetch(self.hub_id, patterns, self.folder.name)

    def _weight_map(self, part: str) -> dict[str, str]:
        for index in (f"{part}/{name}.index.json" for name in _WEIGHTS):
            if self.has(index):
                files = self.config(index).get("weight_map")
                plain = isinstance(files, dict) and all(
                    isinstance(f, str) and Path(f).name == f for f in files.values()
                )
                if not files or not plain:
                    raise VcoreError(f"{self.folder / index}: weight_map must name files in its own folder")
                return files
        return {}

    def weight_files(self, part: str) -> list[str]:
        """The files that may hold a part's weights: its shards, and the usual names of a single file."""
        if part in self.single_files:
            return []
        return [f"{part}/{name}" for name in (*sorted(set(self._weight_map(part).values())), *_WEIGHTS)]

    def tensor_names(self, part: str) -> Sequence[str]:
        """The names of a part's tensors, before its weights are fetched. Empty if they cannot be read."""
        with suppress(VcoreError):
            return list(self.tensors(part))
        if (names := self._weight_map(part)) or not self.hub_id:
            return list(names)
        return _hub.tensor_names(self.hub_id, self.folder.name, f"{part}/{_WEIGHTS[0]}")

    def trained_attention(self, part: str) -> str | None:
        """The attention backend whose own weights lie among a part's tensors."""
        names, marks = self.tensor_names(part), hints()["tensors of attention backends"]
        return next((backend for backend, mark in marks.items() if any(mark in name for name in names)), None)

    def fingerprint(self) -> str:
        """Tells checkpoints apart however they are named: by a hub's commit, or by every byte of a folder's files."""
        if self.hub_id and not self.single_files:
            return self.folder.name
        files = {} if self.hub_id else self._own_files()
        files |= self.single_files
        contents = dict(zip(files, file_digests(files.values()), strict=True))
        commit = self.folder.name if self.hub_id else ""
        return hashlib.sha256(json.dumps([commit, contents], sort_keys=True).encode()).hexdigest()

    def _own_files(self) -> dict[str, Path]:
        """The index and the parts' files, by their names in the folder. Videos and notes beside them do not count."""
        paths = [self.folder / self.index_file, *self.folder.glob("*/*"), *self.folder.glob("*/*/*")]
        named = {path.relative_to(self.folder): path for path in paths if path.suffix in _PART_SUFFIXES}
        return {
            name.as_posix(): path
            for name, path in named.items()
            if path.is_file() and not any(part.startswith(".") for part in name.parts)
        }

    def tensors(self, part: str) -> dict[str, StoredTensor]:
        """Every tensor of a part whose files have been fetched."""
        if part in self.single_files:
            return dit_tensors(read_weights([self.single_files[part]]))
        shards = [f"{part}/{name}" for name in sorted(set(self._weight_map(part).values()))]
        single = [f"{part}/{name}" for name in _WEIGHTS if self.has(f"{part}/{name}")][:1]
        # Some trainers export one file and leave the base model's index beside it.
        files = shards if any(map(self.has, shards)) else single or shards
        if not files and len(others := list((self.folder / part).glob("*.gguf"))) == 1:
            return read_weights(others)
        if not files:
            pickles = [p.name for p in (self.folder / part).glob("*") if p.suffix in (".bin", ".pt", ".pth", ".ckpt")]
            why = f". vcore does not open pickled weights ({listing(pickles)}); convert them" if pickles else ""
            raise VcoreError(f"{self.folder / part} has no {' or '.join(_WEIGHTS)}{why}")
        return read_weights([self.folder / file for file in files])
