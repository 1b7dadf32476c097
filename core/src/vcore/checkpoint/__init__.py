"""A checkpoint: a local folder or a DiT's file, or a hub repository fetched as its files are needed.

Models see it in diffusers' layout. A plugin's `Layout` makes another program's files look so.
"""

import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Any, Self

from vcore._engine.registry import describe, hints, registry
from vcore.checkpoint import _hub, _pickled, _variants
from vcore.checkpoint._single_file import dit_tensors, part_tensors
from vcore.digests import file_digests
from vcore.errors import VcoreError, listing, suggest
from vcore.files import read_json, user_path
from vcore.tensorfile import FLOATS, StoredTensor, read_headers

__all__ = ["Checkpoint", "Layout"]

log = logging.getLogger("vcore")

# A hub's patterns match across slashes, so these also reach folders inside a part's.
_INDEXES = ("model_index.json", "modular_model_index.json")
_CONFIGS = (*_INDEXES, "vcore.json", "config.json", "*/config.json", "*/*_config.json", "*.safetensors.index.json")
_HUB_ID = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(@(?P<revision>\w[\w./-]*))?")
_PART_SUFFIXES = (".safetensors", ".gguf", ".bin", ".json", ".model", ".txt")
_FILE_SUFFIXES = (".safetensors", ".gguf", ".sft", *_pickled.SUFFIXES)


def read_weights(files: Sequence[Path]) -> dict[str, StoredTensor]:
    """A part's tensors. Plugins are asked about all but safetensors files of plain floats."""
    with suppress(VcoreError):
        plain = read_headers(files)
        if all(tensor.dtype in FLOATS for tensor in plain.values()):
            return plain
    if len(files) == 1 and _pickled.is_pickled(files[0]):
        return _pickled.read_pickled(files[0])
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
class Layout:
    """How another program's files make a checkpoint.

    `base` is the hub id that supplies what a DiT's file lacks. `configs` holds the settings of files such as
    `transformer/config.json`, over those that the base or the folder has. `places` holds, by part, the folder or the
    one file that it has in place of its own folder. `prefixes` holds those of parts that lie in the DiT's file, and
    `usual_files` a regular expression for the stem that a part's file has in ComfyUI. `options` are the model's.
    """

    base: str | None = None
    configs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    places: Mapping[str, str] = field(default_factory=dict)
    prefixes: Mapping[str, str] = field(default_factory=dict)
    usual_files: Mapping[str, str] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)


def _layout(checkpoint: "Checkpoint") -> tuple[Layout | None, str]:
    """The first that a plugin finds, or else what is wrong with any plugins."""
    failures = []
    for name in registry().claims("layout"):
        try:
            find = registry().load("layout", name)
        except VcoreError as error:  # One broken plugin must not stop the others.
            failures.append(f" Also, {describe(error)}.")
            continue
        if layout := find(checkpoint):
            return layout, ""
    return None, "".join(failures)


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    hub_id: str | None = None
    notice: str = ""
    single_files: Mapping[str, Path] = field(default_factory=dict, hash=False)
    """Files that take the place of parts' own weights, by folder."""
    file: Path | None = None
    """The DiT's file, if that is what was opened. `folder` and `hub_id` are then those of the layout's base."""
    layout: Layout = field(default_factory=Layout, hash=False)
    variant: str | None = None
    _variants: Mapping[str, str] = field(default_factory=dict, hash=False)

    @classmethod
    def open(
        cls,
        source: str | os.PathLike[str] | None = None,
        revision: str | None = None,
        *,
        files: Mapping[str, str | os.PathLike[str]] = {},
        variant: str | None = None,
    ) -> Self:
        """Open a registered name, a folder, a DiT's file or `owner/name[@revision]`. Only configs are fetched.

        `files` take the place of parts' weights, by folder.
        """
        name = hints()["default checkpoint"] if source is None else os.fspath(source)
        location, notice = name, ""
        named = {*registry().claims("checkpoint"), *hints()["checkpoint"]}
        if name in named and not isinstance(source, os.PathLike):
            entry = registry().load("checkpoint", name)
            location, notice = os.fspath(entry.location), entry.notice
        path = user_path(location)
        if location and os.path.isdir(path):  # noqa: PTH112 (pathlib's raises for a long name)
            checkpoint = cls(name, path.absolute(), None, notice).replacing(files)
        elif os.path.isfile(path) or path.suffix.lower() in _FILE_SUFFIXES:  # noqa: PTH113
            checkpoint = cls._of_file(name, path.absolute(), files)
        elif (hub := _HUB_ID.fullmatch(location)) and not isinstance(source, os.PathLike):
            if revision and hub["revision"] not in (None, revision):
                raise VcoreError(f"{name} names a revision already, so leave out the revision {revision!r}")
            snapshot = _hub.open_snapshot(hub["repo"], _CONFIGS, revision or hub["revision"])
            checkpoint = cls(name, snapshot, hub["repo"], notice).replacing(files)
        else:
            near = "" if os.sep in name else f" {suggest(name, named)}"
            if name.lower() in registry().claims("model"):
                near = " It is a family of models: name one of its checkpoints."
            raise VcoreError(f"{name!r} is not a folder, a file, a hub id (owner/name) or a checkpoint's name.{near}")
        if revision and (checkpoint.file or not checkpoint.hub_id):
            raise VcoreError(
                f"a revision goes with a hub id, and {name} is a {'file' if checkpoint.file else 'folder'}"
            )
        return checkpoint._with_index()._with_variant(variant)

    @classmethod
    def _of_file(cls, name: str, file: Path, others: Mapping[str, str | os.PathLike[str]]) -> Self:
        if file.suffix.lower() == ".json":
            raise VcoreError(f"{name} is a file of settings; a checkpoint is the folder that holds model_index.json")
        checkpoint = cls(name, file.parent, file=file).replacing({"transformer": file, **others})
        if checkpoint.single_files["transformer"].resolve() != file.resolve():
            raise VcoreError(f"the model {name} is a DiT's file already, so leave out transformer")
        layout, failures = _layout(checkpoint)
        if not layout or not layout.base:
            families, names = ", ".join(registry().claims("layout")) or "none", checkpoint.tensors("transformer")
            raise VcoreError(
                f"{name} is not a DiT that an installed plugin knows ({families}). It has {listing(names, 3)}. "
                f"A LoRA, a text encoder and a VAE go after --lora, --text-encoder and --vae.{failures}"
            )
        try:
            folder = _hub.open_snapshot(layout.base, _CONFIGS, None)
        except VcoreError as error:
            advice = "Without the hub, name a checkpoint's folder as the model, and this file as its transformer"
            raise VcoreError(
                f"{name} needs the tokenizer and the settings of {layout.base}. {advice}. ({error})"
            ) from None
        names = read_weights([file])
        bundled = {part: file for part, prefix in layout.prefixes.items() if any(x.startswith(prefix) for x in names)}
        files = {**bundled, **checkpoint.single_files}
        return replace(checkpoint, folder=folder, hub_id=layout.base, layout=layout, single_files=files)

    def _with_index(self) -> Self:
        if any(map(self.has, _INDEXES)):
            return self
        layout, failures = _layout(self)
        if layout:
            return replace(self, layout=layout)
        if not self.hub_id and (inner := min(self.folder.glob("*/*model_index.json"), default=None)):
            raise VcoreError(f"{self.name} has no model_index.json. Did you mean {inner.parent}?")
        raise VcoreError(
            f"{self.name} has no model_index.json, and no installed plugin knows its layout. "
            f"The hub ids of checkpoints in diffusers' layout often end in -Diffusers.{failures}"
        )

    def _with_variant(self, variant: str | None) -> Self:
        if not self.hub_id:
            files = [f"{path.parent.name}/{path.name}" for path in self.folder.glob("*/*.safetensors")]
        else:
            files = _hub.files(self.hub_id, self.folder.name)[1] if variant else []
        chosen = _variants.choose(files, variant, self.hub_id or self.name)
        self.fetch([f"{part}/{index}" for part, name in chosen.items() for index in _variants.index_names(name)])
        return replace(self, variant=variant, _variants=chosen)

    def replacing(self, files: Mapping[str, str | os.PathLike[str]]) -> Self:
        """The same checkpoint, with one file for the weights of each of some folders."""
        paths = {folder: user_path(file).absolute() for folder, file in files.items()}
        for path in paths.values():
            read_weights([path])
        return replace(self, single_files={**self.single_files, **paths})

    @property
    def source(self) -> str:
        """What opens these very files again."""
        return str(self.file or (f"{self.hub_id}@{self.folder.name}" if self.hub_id else self.folder))

    def describe(self) -> dict[str, str]:
        """For a video's metadata, which must not show where a folder lies."""
        variant = {"variant": self.variant} if self.variant else {}
        if self.hub_id and not self.file:
            return {"model": self.hub_id, "revision": self.folder.name, **variant}
        name = self.name if self.name in registry().claims("checkpoint") else (self.file or self.folder.resolve()).name
        return {"model": name, **variant}

    def has(self, file: str) -> bool:
        return file in self.layout.configs or (self.folder / file).is_file()

    def place(self, part: str) -> PurePosixPath:
        """Where a part lies, from `folder`."""
        return PurePosixPath(self.layout.places.get(part, part))

    def config(self, file: str) -> dict[str, Any]:
        part = file.partition("/")[0]
        if file in self.layout.configs:
            own = read_json(self.folder / file) if (self.folder / file).is_file() else {}
            return {**own, **self.layout.configs[file]}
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

    def _within(self, part: str, names: Iterable[str]) -> list[str]:
        return [str(self.place(part) / name) for name in names]

    def _whole_files(self, part: str) -> list[str]:
        """The names that a part's weights may have as one file."""
        if self.place(part).suffix in _FILE_SUFFIXES:
            return [str(self.place(part))]
        return self._within(part, _variants.weight_names(self._variants.get(part)))

    def _shards(self, part: str) -> list[str]:
        return self._within(part, sorted(set(self._weight_map(part).values())))

    def _weight_map(self, part: str) -> dict[str, str]:
        for index in self._within(part, _variants.index_names(self._variants.get(part))):
            if self.has(index):
                files = read_json(self.folder / index).get("weight_map")
                plain = isinstance(files, dict) and all(
                    isinstance(f, str) and Path(f).name == f for f in files.values()
                )
                if not files or not plain:
                    raise VcoreError(f"{self.folder / index}: weight_map must name files in its own folder")
                return files
        return {}

    def weight_files(self, part: str) -> list[str]:
        """The files that may hold a part's weights: its shards, and the usual names of a single file."""
        return [] if part in self.single_files else [*self._shards(part), *self._whole_files(part)]

    def tensor_names(self, part: str) -> Sequence[str]:
        """The names of a part's tensors, before its weights are fetched. Empty if they cannot be read."""
        with suppress(VcoreError):
            return list(self.tensors(part))
        if (names := self._weight_map(part)) or not self.hub_id:
            return list(names)
        return _hub.tensor_names(self.hub_id, self.folder.name, self._whole_files(part)[0])

    def trained_attention(self, part: str) -> str | None:
        """The attention backend whose own weights lie among a part's tensors."""
        names, marks = self.tensor_names(part), hints()["tensors of attention backends"]
        return next((backend for backend, mark in marks.items() if any(mark in name for name in names)), None)

    def fingerprint(self) -> str:
        """Tells checkpoints apart however they are named: by a hub's commit, or by every byte of a folder's files."""
        if self.hub_id and not self.single_files and not self.variant:
            return self.folder.name
        files = {} if self.hub_id else self._own_files()
        files |= self.single_files
        contents = dict(zip(files, file_digests(files.values()), strict=True))
        commit = self.folder.name if self.hub_id else ""
        return hashlib.sha256(
            json.dumps([commit + (self.variant or ""), contents], sort_keys=True).encode()
        ).hexdigest()

    def _own_files(self) -> dict[str, Path]:
        """The index and the parts' files, by their names in the folder. Videos and notes beside them do not count."""
        paths = [self.folder / self.index_file, *self.folder.glob("*/*"), *self.folder.glob("*/*/*")]
        paths = [path for path in paths if path.suffix in _PART_SUFFIXES]
        paths += [self.folder / file for part in self.layout.places for file in self.weight_files(part)]
        named = {path.relative_to(self.folder): path for path in paths if path.is_relative_to(self.folder)}
        return {
            name.as_posix(): path
            for name, path in named.items()
            if path.is_file() and not any(part.startswith(".") for part in name.parts)
        }

    def tensors(self, part: str) -> dict[str, StoredTensor]:
        """Every tensor of a part whose files have been fetched."""
        if file := self.single_files.get(part):
            stored = read_weights([file])
            return (
                dit_tensors(stored)
                if part.startswith("transformer")
                else part_tensors(stored, self.layout.prefixes.get(part, ""))
            )
        shards, whole, folder = self._shards(part), self._whole_files(part), self.folder / self.place(part)
        # Some trainers export one file and leave the base model's index beside it.
        files = shards if any(map(self.has, shards)) else list(filter(self.has, whole))[:1] or shards
        if not files and len(others := list(folder.glob("*.gguf"))) == 1:
            return read_weights(others)
        if not files and len(whole) == 1:
            raise VcoreError(f"{folder} is missing")
        if not files:
            pickles = [path.name for path in folder.glob("*") if path.suffix in _pickled.SUFFIXES]
            why = f". vcore does not open pickled weights ({listing(pickles)}) unless they are named as a part's file"
            why = why if pickles else ". If it has a variant such as fp16, name that with --variant"
            raise VcoreError(f"{folder} has no {' or '.join(PurePosixPath(name).name for name in whole)}{why}")
        return read_weights([self.folder / file for file in files])
