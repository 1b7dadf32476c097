"""NVFP4: E2M1 values, two to a byte with the high half first, an E4M3 scale for each 16, and one float32 scale."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch import Tensor

from vcore_quant.packed import Packed, by_rows, frozen
from vcore_quant.scaled import E4M3

BLOCK = 16
_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)


@functools.cache
def _pairs(device: torch.device) -> Tensor:
    """For each byte its two values in float16, as one int32."""
    values = [sign * magnitude for sign in (1.0, -1.0) for magnitude in _MAGNITUDES]
    return torch.tensor(list(itertools.product(values, values)), dtype=torch.float16).view(torch.int32).to(device)[:, 0]


def tiled_shape(rows: int, blocks: int) -> tuple[int, int]:
    return rows + -rows % 128, blocks + -blocks % 4


def tile(scales: Tensor) -> Tensor:
    """Block scales in plain rows to cuBLAS's tiles of 128 x 4, in which rows that are 32 apart lie together."""
    rows, blocks = tiled_shape(*scales.shape)
    padded = F.pad(scales.view(torch.uint8), (0, blocks - scales.shape[1], 0, rows - len(scales)))
    return padded.view(-1, 4, 32, blocks // 4, 4).transpose(1, 3).reshape(rows, blocks).view(E4M3)


def untile(scales: Tensor) -> Tensor:
    """The inverse of `tile`, with its padding."""
    tiles = scales.view(torch.uint8).view(len(scales) // 128, -1, 32, 4, 4)
    return tiles.transpose(1, 3).reshape(scales.shape).view(E4M3)


def global_scale(x: Tensor) -> Tensor:
    """It gives the largest block the largest scale that E4M3 has."""
    return torch.linalg.vector_norm(x, torch.inf).float().clamp_min(1e-12) / (6 * 448)


class FP4(Packed):
    def __init__(self, codes: Tensor, scales: Tensor, scale: Tensor) -> None:
        super().__init__(len(codes), 2 * codes.shape[1])
        self.codes, self.scales, self.scale = frozen(codes), frozen(scales), frozen(scale)

    @classmethod
    def quantise(cls, x: Tensor, largest: Tensor | None = None) -> "FP4":
        """`largest` takes the place of its own largest magnitude, so that several tensors can share a scale."""
        x = x.detach()
        scale = global_scale(x if largest is None else largest)

        def some(rows: Tensor) -> tuple[Tensor, Tensor]:
            blocks = rows.float().unflatten(1, (-1, BLOCK))
            scales = (blocks.abs().amax(2) / 6 / scale).clamp_max(448).to(E4M3)
            size = blocks.abs() / (scales.float() * scale).clamp_min(1e-30)[..., None]
            # Steps are 0.5 up to 2, then 1 up to 4, then 2. Rounding within each stretch sends ties to even codes.
            code = torch.where(size < 2, 2 * size, torch.where(size < 4, size + 2, size / 2 + 4)).round_().clamp_max(7)
            code = (code.to(torch.uint8) | (blocks < 0).to(torch.uint8) << 3).flatten(1)
            return code[:, ::2] << 4 | code[:, 1::2], scales

        return cls(*by_rows(some, x), scale)

    @classmethod
    def of(cls, weight: Packed) -> "FP4":
        return weight if isinstance(weight, FP4) else cls.quantise(weight.values())

    def widen_into(self, out: Tensor) -> None:
        values = _pairs(out.device).index_select(0, self.codes.flatten().int()).view(torch.float16)
        torch.mul(values.view(-1, BLOCK), (self.scales.float() * self.scale).view(-1, 1), out=out.view(-1, BLOCK))
