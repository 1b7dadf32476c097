"""The loadable parts of a model: DiTs, encoders, decoders and tokenizers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import nn

from vcore.checkpoint import Checkpoint, read_weights
from vcore.checkpoint._pickled import Mapped
from vcore.errors import VcoreError, listing
from vcore.files import LFS_ADVICE, LFS_POINTER, user_path
from vcore.namemap import NameMap, Piece
from vcore.parallel.groups import Group
from vcore.parallel.tensor import TensorParallel, TensorPlan
from vcore.runtime import Runtime
from vcore.tensorfile import StoredTensor
from vcore.weights import check_tensors, load_weights

__all__ = ["DiT", "Files", "Part", "Weights"]


class DiT(nn.Module, ABC):
    """A diffusion transformer. The core applies backends and speed-ups to its repeated blocks."""

    @abstractmethod
    def repeated_blocks(self) -> Sequence[nn.Module]:
        """The blocks, in the order in which they run."""

    def read(self, name: str) -> torch.Tensor:
        """A parameter among its part's `on_demand`, with any LoRAs. A pipeline reads it from the files each time."""
        return self.get_parameter(name)


class Part(ABC):
    @abstractmethod
    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        """Glob patterns of the files to fetch from a hub."""

    @abstractmethod
    def check(self, checkpoint: Checkpoint) -> None:
        """Refuse damaged or mismatched files, without loading weights."""

    @abstractmethod
    def load(self, checkpoint: Checkpoint, runtime: Runtime) -> Any:
        """What stages receive."""


def _reshaped(pieces: Iterable[Piece], stored: Mapping[str, StoredTensor]) -> Iterator[tuple[str, StoredTensor]]:
    """Programs differ in sides of length one, as where one's linear layer is another's convolution."""
    for piece in pieces:
        if (tensor := stored.get(piece.stored)) and (not tensor.packing or isinstance(tensor.packing, Mapped)):
            ours, theirs = ([side for side in shape if side != 1] for shape in (piece.stored_shape, tensor.shape))
            if ours == theirs:
                yield piece.stored, replace(tensor, shape=piece.stored_shape)


@dataclass
class Weights(Part):
    """A module on the meta device, and the folder that its weights stream from.

    Parameters that match the globs in `float32` stay in float32; the rest take `dtype`, or else the pipeline's.
    `finish` runs once on the loaded module. `other_names` holds further ways in which files and LoRAs name the
    tensors, such as the publisher's ("original") and ComfyUI's ("comfyui"). `blocks` are the repeated blocks of a
    module that is not a DiT, in the order in which they run, so that they can be streamed. `file` holds the
    weights of a part that is not the checkpoint's, such as a stage's own; `folder` then only names it. Quantisers
    also take the blocks of a part that `encodes_text`. A DiT's parameters outside its blocks that match `on_demand`
    take no room until it asks for them. `refused_loras` says why LoRAs with keys that match some globs cannot be used.
    `transform` names an installed one, such as a quantiser, for the `blocks` of a part that is not a DiT.
    `tensor_plan` splits the layers of a module that cannot declare its own plan, such as another library's.
    """

    folder: str
    module: nn.Module
    names: NameMap = field(default_factory=NameMap)
    dtype: torch.dtype | None = None
    float32: Sequence[str] = ()
    finish: Callable[[Any], None] | None = None
    other_names: Mapping[str, NameMap] = field(default_factory=dict)
    blocks: Sequence[nn.Module] = ()
    file: Path | None = None
    encodes_text: bool = field(default=False, kw_only=True)
    on_demand: Sequence[str] = field(default=(), kw_only=True)
    refused_loras: Mapping[str, str] = field(default_factory=dict, kw_only=True)
    transform: str | None = field(default=None, kw_only=True)
    tensor_plan: TensorPlan = field(default_factory=dict, kw_only=True)
    _split: TensorParallel | None = field(default=None, init=False, repr=False)
    # Parameters that the files lack and a LoRA supplies.
    _absent: Collection[str] = field(default=(), init=False, repr=False)

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        return [] if self.file else checkpoint.weight_files(self.folder)

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        """Where the tensors lie. Override this and `files` for a file with an unusual name."""
        return read_weights([user_path(self.file)]) if self.file else checkpoint.tensors(self.folder)

    def naming(self, stored: Collection[str]) -> NameMap:
        """The name map that explains most of a file's tensors."""
        ours, maps = dict(self.module.named_parameters()), [self.names, *self.other_names.values()]
        return max(maps, key=lambda names: len({piece.stored for piece in names.pieces(ours)}.intersection(stored)))

    def pieces(self, checkpoint: Checkpoint) -> tuple[list[Piece], Mapping[str, StoredTensor]]:
        """How the module's parameters lie in the files, after checking that they do."""
        stored, where = self.stored(checkpoint), self.file or checkpoint.folder / checkpoint.place(self.folder)
        file, names = checkpoint.single_files.get(self.folder), self.names
        if file or self.folder in checkpoint.layout.places or any(x.packing for x in stored.values()):
            names = self.naming(stored)
            stored = {**stored, **dict(_reshaped(names.pieces(dict(self.module.named_parameters())), stored))}
        source = f"{file}, for the {self.folder} of {checkpoint.hub_id or checkpoint.folder}," if file else str(where)
        return check_tensors(self.module, names, stored, source, self._absent), stored

    def dtype_of(self, name: str, runtime: Runtime) -> torch.dtype:
        exact = any(fnmatchcase(name, pattern) for pattern in self.float32)
        return torch.float32 if exact else self.dtype or runtime.dtype

    def split(self, group: Group) -> None:
        """From now on it loads this rank's slices, and all of the group must run it together."""
        self._split = TensorParallel(self.module, group, self.tensor_plan)
        if isinstance(self.module, DiT):
            self._split.check()
        self._split.cut(self.module)

    def left_in_files(self) -> dict[str, nn.Parameter]:
        parameters = self.module.named_parameters()
        return {name: x for name, x in parameters if any(fnmatchcase(name, pattern) for pattern in self.on_demand)}

    def check(self, checkpoint: Checkpoint) -> None:
        self.pieces(checkpoint)

    def load(self, checkpoint: Checkpoint, runtime: Runtime) -> nn.Module:
        load_weights(self.module, *self.pieces(checkpoint), runtime.device, lambda name: self.dtype_of(name, runtime))
        return self.finished()

    def finished(self) -> nn.Module:
        """The module, once its stored tensors have loaded."""
        if self.finish:
            self.finish(self.module)
        if empty := [name for name, buffer in self.module.named_buffers() if buffer.is_meta]:
            raise VcoreError(f"the files of {self.folder} lack the buffers {listing(empty)}, and `finish` set none")
        return self._connected()

    def _connected(self) -> nn.Module:
        if self._split:
            self._split.connect(self.module)
        return self.module.eval()

    def named_blocks(self) -> dict[str, nn.Module]:
        names = {module: name for name, module in self.module.named_modules()}
        return {names[x]: x for x in (self.module.repeated_blocks() if isinstance(self.module, DiT) else self.blocks)}


def _is_lfs_pointer(file: Path) -> bool:
    return file.is_file() and file.stat().st_size < 1024 and file.read_bytes().startswith(LFS_POINTER)


@dataclass
class Files(Part):
    """Something without weights, such as a tokenizer, that `read` makes from a folder's path."""

    folder: str
    read: Callable[[str], Any]
    patterns: Sequence[str] = ("*.json", "*.model", "*.txt")
    _value: Any = field(default=None, init=False, repr=False)

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        place = checkpoint.place(self.folder)
        return [] if place.is_absolute() else [f"{place}/{pattern}" for pattern in self.patterns]

    def check(self, checkpoint: Checkpoint) -> None:
        folder = checkpoint.folder / checkpoint.place(self.folder)
        if not folder.is_dir():
            raise VcoreError(f"{folder} is missing")
        try:
            self._value = self.read(str(folder)) if self._value is None else self._value
        except VcoreError:
            raise
        except Exception as error:  # Tokenizers raise plain Exceptions.
            files = (file for pattern in self.patterns for file in folder.glob(pattern))
            if pointer := next(filter(_is_lfs_pointer, files), None):
                raise VcoreError(f"{pointer} {LFS_ADVICE}") from None
            raise VcoreError(f"cannot read {folder}: {type(error).__name__}: {error}") from error

    def load(self, checkpoint: Checkpoint, runtime: Runtime) -> Any:
        self.check(checkpoint)
        return self._value
