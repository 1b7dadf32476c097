"""The weights of the second stage, where the first has the full model: distilled ones, or the full ones and a LoRA."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError, listing
from vcore.files import user_path
from vcore.namemap import Piece
from vcore.parts import Weights
from vcore.tensorfile import FLOATS, Packing, StoredTensor, read_header
from vcore.weights import check_tensors, read_tensor

_KEY = re.compile(r"(diffusion_model|transformer)\.(?P<layer>.+)\.lora_(?P<factor>[AB])\.weight")


@dataclass(frozen=True)
class _Merged(Packing):
    """A stored matrix plus `up @ down`, which is worked out as it loads."""

    base: StoredTensor
    up: StoredTensor
    down: StoredTensor

    def unpack(self, first: int, out: Tensor) -> None:
        rows, total = slice(first, first + len(out)), torch.empty_like(out, dtype=torch.float32)
        if self.base.packing:
            self.base.packing.unpack(first, total)
        else:
            total.copy_(read_tensor(self.base)[rows])
        out.copy_(total.addmm_(read_tensor(self.up)[rows].to(total), read_tensor(self.down).to(total)))


def _factors(file: Path) -> dict[str, tuple[StoredTensor, StoredTensor]]:
    """Up and down, by the name of the weight that they change."""
    header, found = read_header(file), dict[str, dict[str, StoredTensor]]()
    for key, tensor in header.items():
        if "text_embedding_projection." in key:  # Both stages share one encoding of the prompt, by the full model.
            continue
        if not (match := _KEY.fullmatch(key)) or tensor.dtype not in FLOATS or len(tensor.shape) != 2:
            raise VcoreError(f"refiner_lora must hold lora_A and lora_B matrices alone, as Lightricks' does: {key}")
        found.setdefault(f"{match['layer']}.weight", {})[match["factor"]] = tensor
    if (lone := [name for name, pair in found.items() if len(pair) < 2]) or not found:
        raise VcoreError(f"the refiner_lora {file} lacks a factor of {listing(lone) or 'every layer'}")
    return {name: (pair["B"], pair["A"]) for name, pair in found.items()}


@dataclass
class Refiner(Weights):
    """Its tensors are those of the folder `source`. Its own `folder` only tells it from the first DiT, for LoRAs."""

    source: str = ""
    lora: Path | None = None

    def files(self, checkpoint: Checkpoint) -> Sequence[str]:
        return checkpoint.weight_files(self.source)

    def stored(self, checkpoint: Checkpoint) -> Mapping[str, StoredTensor]:
        stored = checkpoint.tensors(self.source)
        if self.lora is None:
            return stored
        factors, ours = _factors(user_path(self.lora)), dict(self.module.named_parameters())
        # The LoRA and the weights may each have either naming. Both maps list the same pieces in the same order.
        pieces = zip(self.naming(factors).pieces(ours), self.naming(stored).pieces(ours), strict=True)
        merged = {}
        for piece, base in pieces:
            if piece.stored in factors and base.stored in stored:
                up, down = factors[piece.stored]
                if (*up.shape, down.shape[1]) == (piece.rows, down.shape[0], math.prod(piece.stored_shape[1:])):
                    merged[base.stored] = replace(stored[base.stored], packing=_Merged(stored[base.stored], up, down))
                    del factors[piece.stored]
        if factors:
            raise VcoreError(f"the refiner_lora {self.lora} does not fit this model: {listing(list(factors), 5)}")
        return stored | merged

    def pieces(self, checkpoint: Checkpoint) -> tuple[list[Piece], Mapping[str, StoredTensor]]:
        stored = self.stored(checkpoint)
        where = checkpoint.single_files.get(self.source, checkpoint.folder / self.source)
        return check_tensors(self.module, self.naming(stored), stored, str(where), self._absent), stored
