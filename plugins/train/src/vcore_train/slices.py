"""A rank's part of a tensor under tensor parallelism, as torch.distributed.checkpoint saves and reads it.

A DTensor has one block on each rank, and a fused projection's slice is several.
"""

import itertools
from typing import Any, Self

import torch
from torch import Size, Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType
from torch.distributed.tensor import DTensor

from vcore.parallel.cuts import Cut


class Slice(Tensor):
    """It has the whole tensor's shape, and no arithmetic. `own` is the slice, which FSDP may have sharded by rows."""

    own: Tensor
    cut: Cut

    def __new__(cls, own: Tensor, cut: Cut) -> Self:
        self = Tensor._make_wrapper_subclass(cls, cut.shape, dtype=own.dtype, device=own.device)
        self.own, self.cut = own, cut
        return self  # type: ignore[return-value]

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> Any:  # type: ignore[override]
        raise TypeError(f"{func} needs the whole tensor, and this is one rank's slice")

    def _blocks(self) -> dict[Size, Tensor]:
        """Views of this rank's memory, by their offsets in the whole."""
        rows, first, cut = self.own, 0, self.cut
        if isinstance(rows, DTensor):
            mesh, last = rows.device_mesh, rows.device_mesh.ndim - 1
            rows, first = rows.to_local(), mesh.get_local_rank(last) * -(-len(rows) // mesh.size(last))
        if cut.dim:
            columns = zip(cut.own, rows.split(list(map(len, cut.own)), 1), strict=True)
            return {Size([first, run.start]): x for run, x in columns if x.numel()}
        blocks = {}
        for run, place in zip(cut.own, itertools.accumulate(map(len, cut.own), initial=0), strict=False):
            if (start := max(place, first)) < (stop := min(place + len(run), first + len(rows))):
                blocks[Size([run.start + start - place, *[0] * (rows.ndim - 1)])] = rows[start - first : stop - first]
        return blocks

    def __create_chunk_list__(self) -> list[ChunkStorageMetadata]:
        return [ChunkStorageMetadata(offsets, block.shape) for offsets, block in self._blocks().items()]

    def __create_write_items__(self, name: str, _: Any) -> list[WriteItem]:
        properties, shape = TensorProperties(self.dtype), torch.Size(self.cut.shape)
        return [
            WriteItem(MetadataIndex(name, x.offsets), WriteItemType.SHARD, None, TensorWriteData(x, properties, shape))
            for x in self.__create_chunk_list__()
        ]

    def __get_tensor_shard__(self, index: MetadataIndex) -> Tensor:
        return self._blocks()[Size(index.offset or ())]
