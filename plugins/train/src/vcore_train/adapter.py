"""A LoRA in training: its layers, the values that it starts from, and its two thin products."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.errors import VcoreError, listing
from vcore.namemap import Piece
from vcore.parallel.cuts import Cut
from vcore.parts import DiT, Weights
from vcore.transform import Change
from vcore_train.config import Lora
from vcore_train.seeds import generator_for

Factors = tuple[Tensor, Tensor]
"""Down, [rank, inputs], and up, [outputs, rank]."""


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


def starting_factors(part: Weights, changes: Sequence[Change]) -> dict[str, Factors]:
    """By diffusers' names of the weights that they change, at a scale of 1. Several LoRAs' ranks add up."""
    pieces: dict[str, list[Piece]] = {}
    for piece in part.names.pieces(dict(part.module.named_parameters())):
        pieces.setdefault(piece.ours, []).append(piece)
    found: dict[str, dict[int, Factors]] = {}
    for change in changes:
        if not change.low_rank or change.down is None or len(pieces[change.name][0].stored_shape) != 2:
            name = pieces[change.name][0].stored
            raise VcoreError(f"lora.start takes plain LoRAs of linear layers, and this changes {name} in another way")
        for piece in pieces[change.name]:
            first, last = max(piece.our_row, change.row), min(piece.our_row + piece.rows, change.rows.stop)
            if first < last:
                empty = change.down.float(), torch.zeros(piece.stored_shape[0], len(change.down))
                _, up = found.setdefault(piece.stored, {}).setdefault(change.down.data_ptr(), empty)
                rows = change.up[first - change.row : last - change.row].float()
                up[piece.stored_row + first - piece.our_row :][: len(rows)] += change.scale * rows
    return {
        name: (torch.cat([down for down, _ in own.values()]), torch.cat([up for _, up in own.values()], 1))
        for name, own in found.items()
    }


class Beside(nn.Module):
    """Stands in for a frozen linear layer during one call, with a LoRA's factors if it has any."""

    def __init__(self, base: Tensor, bias: Tensor | None, factors: Factors | None) -> None:
        super().__init__()
        self.base, self.bias, self.factors = base, bias, factors
        self.out_features, self.in_features = base.shape

    @property
    def weight(self) -> Tensor:
        """For a model that multiplies by it itself."""
        return torch.addmm(self.base, self.factors[1], self.factors[0]) if self.factors else self.base

    def forward(self, x: Tensor) -> Tensor:
        out = F.linear(x, self.base, self.bias)
        return out + F.linear(F.linear(x, self.factors[0]), self.factors[1]) if self.factors else out


class Adapter:
    """`factors` holds each layer's A and B under diffusers' names, and `pieces` each changed parameter's."""

    def __init__(
        self, pieces: list[Piece], lora: Lora, seed: int, device: torch.device, start: Mapping[str, Factors] = {}
    ) -> None:
        self._scale = (lora.alpha or lora.rank) / lora.rank
        self.pieces: dict[str, list[Piece]] = {}
        self.factors: dict[str, nn.Parameter] = {}
        for piece in pieces:
            self.pieces.setdefault(piece.ours, []).append(piece)
            (rows, columns), generator = piece.stored_shape, generator_for(seed, "lora", piece.stored)
            down = torch.empty(lora.rank, columns).uniform_(-(columns**-0.5), columns**-0.5, generator=generator)
            down, up = start.get(piece.stored, (down, torch.zeros(rows, lora.rank)))
            self.factors[f"{_layer(piece)}.lora_A.weight"] = nn.Parameter(down.to(device, copy=True))
            self.factors[f"{_layer(piece)}.lora_B.weight"] = nn.Parameter(up.to(device) / self._scale)

    def _of(self, piece: Piece, factors: Mapping[str, Tensor]) -> Factors:
        down, up = (factors[f"{_layer(piece)}.lora_{factor}.weight"] for factor in "AB")
        return down, up[piece.stored_row :][: piece.rows]

    def thin(self, name: str, weight: Tensor) -> Factors | None:
        """One pair for all the projections that are fused in the DiT's parameter `name`, in that weight's precision."""
        if not (pieces := self.pieces.get(name)):
            return None
        downs, ups = zip(*(self._of(piece, self.factors) for piece in pieces), strict=True)
        rows = ((0, 0, piece.our_row, len(weight) - piece.our_row - piece.rows) for piece in pieces)
        up = torch.cat([F.pad(up, around) for up, around in zip(ups, rows, strict=True)], 1)
        return torch.cat(downs).to(weight.dtype), (self._scale * up).to(weight.dtype)

    def merged(self, name: str, weight: Tensor, factors: Mapping[str, Tensor], cut: Cut | None = None) -> Tensor:
        """The DiT's parameter `name`, or that `cut` of it, in float32 if it changes."""
        if name not in self.pieces:
            return weight
        runs, done = [], 0
        for piece in sorted((x for own in self.pieces[name] for x in own.within(cut)), key=lambda x: x.our_row):
            down, up = (x.to(weight.device) for x in self._of(piece, factors))
            base = weight[piece.our_row :][: piece.rows].float()
            changed = torch.addmm(base, up, cut.columns(down) if cut else down, alpha=self._scale)
            runs += [weight[done : piece.our_row].float(), changed]
            done = piece.our_row + piece.rows
        runs = [run for run in (*runs, weight[done:].float()) if len(run)]
        return runs[0] if len(runs) == 1 else torch.cat(runs)

    def to_file(self, factors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """In diffusers' dialect, with the scale folded in, so that no reader has to find an alpha."""
        scales = {name: self._scale if name.endswith("lora_B.weight") else 1 for name in self.factors}
        return {f"transformer.{name}": scale * factors[name].detach() for name, scale in scales.items()}
