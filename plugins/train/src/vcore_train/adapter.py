"""A LoRA in training.

Its product is added to the weights each time that they are used, and rounded with them. So what is trained is what
inference merges, and any model's DiT can take one.
"""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import cast

import torch
from torch import Tensor, nn

from vcore.errors import VcoreError, listing
from vcore.namemap import Piece
from vcore.parts import DiT, Weights
from vcore_train.config import Lora
from vcore_train.seeds import generator_for


def _layer(piece: Piece) -> str:
    return piece.stored.removesuffix(".weight")


def choose_targets(part: Weights, lora: Lora) -> list[Piece]:
    """The pieces of the layers that get factors, from a DiT without its backend's weights."""
    dit = cast(DiT, part.module)
    owners = [dit] if lora.targets else dit.repeated_blocks()
    # A subclass of Linear is a modulation layer, which only a named target reaches.
    kinds = nn.Linear.__subclasses__() if lora.targets else []
    weights = {id(x.weight) for owner in owners for x in owner.modules() if type(x) in (nn.Linear, *kinds)}
    parameters = dict(dit.named_parameters())
    pieces = [piece for piece in part.names.pieces(parameters) if id(parameters[piece.ours]) in weights]

    def matching(target: str) -> set[str]:
        return {piece.stored for piece in pieces if fnmatchcase(f".{_layer(piece)}", f"*.{target}")}

    for target in lora.targets:
        if not matching(target):
            known = dict.fromkeys(".".join(_layer(piece).split(".")[-2:]) for piece in pieces)
            raise VcoreError(f"lora.targets: no layer's name ends in {target!r}. Some do in {listing(known, 20)}")
    chosen = set[str]().union(*map(matching, lora.targets or ["*"]))
    return [piece for piece in pieces if piece.stored in chosen]


class Adapter:
    """`factors` holds each layer's A and B under diffusers' names."""

    def __init__(self, pieces: list[Piece], lora: Lora, seed: int, device: torch.device) -> None:
        self._scale = (lora.alpha or lora.rank) / lora.rank
        self._pieces: dict[str, list[Piece]] = {}
        self.factors: dict[str, nn.Parameter] = {}
        for piece in pieces:
            self._pieces.setdefault(piece.ours, []).append(piece)
            (rows, columns), generator = piece.stored_shape, generator_for(seed, "lora", piece.stored)
            down = torch.empty(lora.rank, columns).uniform_(-(columns**-0.5), columns**-0.5, generator=generator)
            self.factors[f"{_layer(piece)}.lora_A.weight"] = nn.Parameter(down.to(device))
            self.factors[f"{_layer(piece)}.lora_B.weight"] = nn.Parameter(torch.zeros(rows, lora.rank, device=device))

    def merged(self, name: str, weight: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
        """The DiT's parameter `name`, in float32 if it changes."""
        if name not in self._pieces:
            return weight
        runs, done = [], 0
        for piece in self._pieces[name]:
            down, up = (factors[f"{_layer(piece)}.lora_{factor}.weight"] for factor in "AB")
            base = weight[piece.our_row :][: piece.rows].float()
            changed = torch.addmm(base, up[piece.stored_row :][: piece.rows], down, alpha=self._scale)
            runs += [weight[done : piece.our_row].float(), changed]
            done = piece.our_row + piece.rows
        runs = [run for run in (*runs, weight[done:].float()) if len(run)]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def to_file(self, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In diffusers' dialect, with the scale folded in, so that no reader has to find an alpha."""
        scales = {name: self._scale if name.endswith("lora_B.weight") else 1 for name in self.factors}
        return {f"transformer.{name}": scale * factors[name].detach() for name, scale in scales.items()}
