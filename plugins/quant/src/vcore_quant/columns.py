"""Some columns of a packed weight, for a rank under tensor parallelism."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

from vcore_quant.fp4 import BLOCK, FP4
from vcore_quant.ggml import Blocks
from vcore_quant.packed import Packed, Plain
from vcore_quant.scaled import Scaled


def _taken(x: Tensor, runs: Sequence[range], per_element: int = 1) -> Tensor:
    data = x.detach().view(torch.uint8).unflatten(1, (x.shape[1], -1))
    parts = [data[:, run.start // per_element : run.stop // per_element] for run in runs]
    return torch.cat(parts, 1).flatten(1).view(x.dtype)


class _Trimmed(Packed):
    """Where a cut falls inside a block, both ranks keep that block, and drop the other's columns after widening."""

    def __init__(self, weight: Packed, runs: Sequence[range]) -> None:
        super().__init__(weight.rows, sum(map(len, runs)))
        self.weight, self.runs = weight, runs

    def widen_into(self, out: Tensor) -> None:
        out.copy_(_taken(self.weight.values(), self.runs))


def columns_of(weight: Packed, runs: Sequence[range]) -> Packed:
    """The runs end to end, with the very values that they had."""

    def covering(block: int) -> list[range]:
        return [range(run.start - run.start % block, run.stop + -run.stop % block) for run in runs]

    kept: Packed
    match weight:
        case Scaled():
            blocks = covering(weight.group)
            kept = Scaled(_taken(weight.codes, blocks), weight.scale, weight.group)
        case FP4():
            blocks = covering(BLOCK)
            kept = FP4(_taken(weight.codes, blocks, 2), _taken(weight.scales, blocks, BLOCK), weight.scale)
        case Blocks():
            size = weight.rows * weight.columns // len(weight.blocks)
            blocks, by_row = covering(size), weight.blocks.unflatten(0, (weight.rows, -1))
            data = torch.cat([by_row[:, run.start // size : run.stop // size] for run in blocks], 1)
            kept = Blocks(weight.kind, data.flatten(0, 1), weight.rows, sum(map(len, blocks)))
        case _:
            return Plain(_taken(weight.values(), runs))
    places = itertools.accumulate(map(len, blocks), initial=0)
    starts = [place + run.start - block.start for run, block, place in zip(runs, blocks, places, strict=False)]
    return (
        kept
        if blocks == list(runs)
        else _Trimmed(kept, [range(x, x + len(run)) for x, run in zip(starts, runs, strict=True)])
    )
