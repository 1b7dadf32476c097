"""What all files of low-bit weights share: reading some of a tensor's rows, and keeping linear layers packed."""

import math
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.namemap import Piece
from vcore.parallel.cuts import cut_of
from vcore.parts import DiT, Weights
from vcore.runtime import Runtime
from vcore.tensorfile import NUMBERS, Packing, StoredTensor
from vcore.transform import Change, Transform
from vcore.weights import read_tensor
from vcore_quant.columns import columns_of
from vcore_quant.packed import CHUNK, Packed, Plain
from vcore_quant.widened import Adapter, Widened, WidenedInEncoder


def read_rows(tensor: StoredTensor, first: int, count: int) -> Tensor:
    """[count, all other dimensions], on the CPU."""
    width = math.prod(tensor.shape[1:])
    offset = tensor.offset + first * width * NUMBERS[tensor.dtype][1]
    return read_tensor(replace(tensor, shape=(count, width), offset=offset))


def map_rows(tensor: StoredTensor, first: int, count: int) -> Tensor:
    """The same, but only what is used of it comes from the file. Copy that, since the file may change."""
    name, itemsize = NUMBERS[tensor.dtype]
    row = math.prod(tensor.shape[1:]) * itemsize
    try:
        data = np.memmap(tensor.path, np.uint8, "c", tensor.offset + first * row, (count, row))
    except (OSError, ValueError) as error:
        raise VcoreError(f"cannot read {tensor.path}: {getattr(error, 'strerror', 'it has shrunk')}") from None
    return torch.from_numpy(data).view(getattr(torch, name))


RowReader = Callable[[StoredTensor, int, int], Tensor]


class PackedRows(Packing):
    """A stored tensor whose rows can be read apart."""

    @property
    @abstractmethod
    def row_bytes(self) -> int:
        """What a row takes in memory."""

    @abstractmethod
    def read(self, first: int, count: int, reader: RowReader = read_rows) -> Packed:
        """Some rows, on the CPU. Their codes come through `reader`."""

    def read_columns(self, first: int, count: int, runs: Sequence[range]) -> Packed:
        """Some rows' `runs` of columns, end to end."""
        return columns_of(self.read(first, count, map_rows), runs)

    def unpack(self, first: int, out: Tensor) -> None:
        step = max(CHUNK // 4 // out.shape[1], 1)  # Several threads do this at once.
        for number, rows in enumerate(out.split(step)):
            self.read(first + number * step, len(rows)).to(out.device).widen_into(rows)

    def keep(
        self, part: Weights, stored: Mapping[str, StoredTensor], changes: Sequence[Change], runtime: Runtime
    ) -> Transform:
        return KeepPacked(part, stored, changes, runtime)


class KeepPacked(Transform):
    """Reads the quantised linear layers of a part's blocks as they are stored, with their LoRAs beside them."""

    def __init__(
        self, part: Weights, stored: Mapping[str, StoredTensor], changes: Sequence[Change], runtime: Runtime
    ) -> None:
        super().__init__()
        self._part, self._stored, self._runtime = part, stored, runtime
        self._prefixes = {block: prefix for prefix, block in part.named_blocks().items()}
        self._pieces: dict[str, list[Piece]] = {}
        self._changes: dict[str, list[Change]] = {}
        self._cuts = {name: cut_of(x) for name, x in part.module.named_parameters()}
        for piece in part.naming(stored).pieces(dict(part.module.named_parameters())):
            self._pieces.setdefault(piece.ours, []).extend(piece.within(self._cuts[piece.ours]))
        for change in changes:
            self._changes.setdefault(change.name, []).append(change)
        self.reads = {name for block in self._prefixes for _, _, name in self._linears(block) if self._can_keep(name)}

    def _linears(self, block: nn.Module) -> Iterator[tuple[str, nn.Linear, str]]:
        """Each layer after its place in the block, and its weight's name in the part."""
        for place, layer in block.named_modules():
            if isinstance(layer, nn.Linear) and type(layer).forward is nn.Linear.forward:
                yield place, layer, f"{self._prefixes[block]}.{place}.weight"

    def _can_keep(self, name: str) -> bool:
        pieces = self._pieces.get(name, ())
        if not all(piece.stored in self._stored and self._stored[piece.stored].dtype in NUMBERS for piece in pieces):
            return False
        packings = [packing for piece in pieces if (packing := self._stored[piece.stored].packing)]
        # A dense change is as large as the widened weight, so nothing would be saved.
        factored = all(len(change.tensors) > 1 for change in self._changes.get(name, ()))
        return bool(packings) and all(isinstance(packing, PackedRows) for packing in packings) and factored

    def _bytes(self, piece: Piece) -> int:
        tensor, cut = self._stored[piece.stored], self._cuts[piece.ours]
        plain = math.prod(tensor.shape[1:]) * NUMBERS[tensor.dtype][1]
        size = piece.rows * (tensor.packing.row_bytes if isinstance(tensor.packing, PackedRows) else plain)
        return size * sum(map(len, cut.own)) // cut.shape[1] if cut and cut.dim else size

    def sizes(self, block: nn.Module) -> Mapping[str, int]:
        sizes = {}
        for place, _, name in self._linears(block):
            if name in self.reads:
                factors = [x for change in self._changes.get(name, ()) for x in change.tensors]
                sizes[f"{place}.weight"] = sum(map(self._bytes, self._pieces[name]))
                sizes[f"{place}.adapters"] = sum(x.nbytes for x in factors)
        return sizes

    def _read(self, piece: Piece) -> Packed:
        tensor, rows = self._stored[piece.stored], (piece.stored_row, piece.rows)
        packing, cut = tensor.packing, self._cuts[piece.ours]
        runs = cut.own if cut and cut.dim else ()
        if isinstance(packing, PackedRows):
            packed = packing.read_columns(*rows, runs) if runs else packing.read(*rows)
        else:
            packed = columns_of(Plain(map_rows(tensor, *rows)), runs) if runs else Plain(read_rows(tensor, *rows))
        return packed.to(self._runtime.device)

    def apply(self, block: nn.Module, name: str) -> None:
        kind = Widened if isinstance(self._part.module, DiT) else WidenedInEncoder
        layers = [found for found in self._linears(block) if found[2] in self.reads]
        with ThreadPoolExecutor(8) as pool:
            reading = [pool.map(self._read, self._pieces[weight]) for _, _, weight in layers]
        for (place, layer, weight), pieces in zip(layers, reading, strict=True):
            adapters = [Adapter(change, self._runtime.device) for change in self._changes.get(weight, ())]
            block.set_submodule(place, kind(layer, list(pieces), self._part.dtype_of(weight, self._runtime), adapters))
