"""Quantisation-aware training: the exported DiT rounds as a quantiser will, and is exported in that format."""

from dataclasses import dataclass
from typing import Self

from vcore.parts import Weights
from vcore.training import Simulated


@dataclass(frozen=True)
class Aware:
    """`weights` are the names of the DiT's parameters that are rounded."""

    quantiser: Simulated
    weights: frozenset[str]

    @classmethod
    def applied(cls, quantiser: Simulated, part: Weights) -> Self:
        rows: dict[str, list[int]] = {}
        for piece in sorted(part.names.pieces(dict(part.module.named_parameters())), key=lambda piece: piece.our_row):
            rows.setdefault(piece.ours, []).append(piece.rows)
        weights = set[str]()
        for prefix, block in part.named_blocks().items():
            own = {name: rows[f"{prefix}.{name}"] for name, _ in block.named_parameters()}
            weights.update(f"{prefix}.{name}" for name in quantiser.simulate(block, own))
        return cls(quantiser, frozenset(weights))
