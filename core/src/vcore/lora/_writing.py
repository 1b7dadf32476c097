"""Writes changes to a DiT as a LoRA of any dialect."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.files import atomic_folder
from vcore.lora._changes import Target
from vcore.lora._files import PEFT_CONFIG, PEFT_WEIGHTS, RECORD_KEY, Record
from vcore.namemap import Piece
from vcore.transform import Change
from vcore.weights import write_tensors


@dataclass(frozen=True)
class Dialect:
    """The first of `namings` that the model has is used. `table` ends the key of a change to a modulation table.

    Whole tensors go under their own names with `plain`, and otherwise as `set_weight` in the dialects with a `table`.
    """

    namings: tuple[str, ...]
    prefix: str
    factors: tuple[str, str] = ("lora_A", "lora_B")
    table: str | None = None
    separator: str = "."
    plain: bool = False


_KOHYA = Dialect(("original", "diffusers"), "lora_unet_", ("lora_down", "lora_up"), "diff", "_")
DIALECTS = {
    "diffusers": Dialect(("diffusers",), "transformer.", plain=True),
    "peft": Dialect(("diffusers",), "base_model.model."),
    "original": Dialect(("original", "diffusers"), "", table="diff_m"),
    "comfyui": Dialect(("comfyui", "original", "diffusers"), "diffusion_model.", ("lora_down", "lora_up"), "diff"),
    "kohya": _KOHYA,
    "musubi": _KOHYA,
}


def _spread(pieces: Sequence[Piece], changes: dict[str, list[Change]]) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each change that touches a stored tensor, with its scale folded into an `up` that has all of that one's rows."""
    for piece in pieces:
        for change in changes.get(piece.ours, ()):
            first, last = max(change.row, piece.our_row), min(change.row + len(change.up), piece.our_row + piece.rows)
            if first < last:
                up, shift = torch.zeros(piece.stored_shape[0], change.up.shape[1]), piece.stored_row - piece.our_row
                up[first + shift : last + shift] = (
                    change.scale * change.up[first - change.row : last - change.row].float()
                )
                yield up, change.down


def _covered(pieces: Sequence[Piece], changes: dict[str, list[Change]]) -> bool:
    """Whether the changes reach every row of a stored tensor, which may join several layers."""
    for piece in pieces:
        rows = {change.row + row for change in changes.get(piece.ours, ()) for row in range(len(change.up))}
        if not rows.issuperset(range(piece.our_row, piece.our_row + piece.rows)):
            return False
    return True


def _joined(factors: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """One product that equals the sum of several. Those with the same `down` share their rank."""
    distinct: list[tuple[Tensor, Tensor]] = []
    for up, down in ((up, down.float()) for up, down in factors):
        if (same := next((pair for pair in distinct if torch.equal(pair[1], down)), None)) is None:
            distinct.append((up, down))
        else:
            same[0].add_(up)
    up, down = torch.cat([up for up, _ in distinct], 1), torch.cat([down for _, down in distinct])
    # Splitting a layer that was joined leaves the other parts' ranks as zeros.
    used = up.any(0) if up.any() else slice(None)
    return up[:, used], down[used]


def to_tensors(changes: Sequence[Change], target: Target, dialect: Dialect) -> tuple[dict[str, Tensor], list[str]]:
    """The tensors of a file in which alpha equals the rank, and the changed weights that the dialect cannot hold."""
    by_name: dict[str, list[Change]] = {}
    replacing: dict[str, list[Change]] = {}
    for change in changes:
        (replacing if change.replaces else by_name).setdefault(change.name, []).append(change)
    tensors, lost = {}, []
    for name, pieces in target.tensors(next(n for n in dialect.namings if n in target.namings)).items():
        shape, spread = pieces[0].stored_shape, list(_spread(pieces, by_name))
        owner, _, last = name.rpartition(".")
        layer, parameter = (dialect.prefix + text.replace(".", dialect.separator) for text in (owner, name))
        if factors := [(up, down) for up, down in spread if down is not None]:
            up, down = _joined(factors)
            tensors[f"{layer}.{dialect.factors[0]}.weight"] = down.view(-1, *shape[1:])
            tensors[f"{layer}.{dialect.factors[1]}.weight"] = up.view(*up.shape, *[1] * (len(shape) - 2))
            if dialect.factors[0] == "lora_down":
                tensors[f"{layer}.alpha"] = torch.tensor(float(len(down)))
        if dense := [up for up, down in spread if down is None]:
            key = {"weight": f"{layer}.diff", "bias": f"{layer}.diff_b"}.get(last)
            if not key and last == "modulation" and dialect.table == "diff_m":
                key = f"{layer}.diff_m"
            if dialect.table:
                tensors[key or f"{parameter}.diff"] = torch.stack(dense).sum(0).view(shape)
            else:
                lost.append(name)
        if whole := [up for up, _ in _spread(pieces, replacing)]:
            if (dialect.plain or dialect.table) and _covered(pieces, replacing):
                plain = dialect.plain and last in ("weight", "bias")
                key = parameter if plain else f"{layer if last == 'weight' else parameter}.set_weight"
                tensors[key] = torch.stack(whole).sum(0).view(shape)
            else:
                lost.append(name)
    # The source's precision is kept unless folding in a scale has made it too coarse.
    dtype = changes[0].up.dtype
    exact = all(torch.equal(tensor.to(dtype).float(), tensor) for tensor in tensors.values())
    return {key: tensor.to(dtype) if exact else tensor for key, tensor in tensors.items()}, lost


def write_lora(path: Path, tensors: dict[str, Tensor], dialect: str, record: Record | None, overwrite: bool) -> None:
    """PEFT's dialect is a folder, and the others are one file."""
    if not tensors:
        raise VcoreError(f"nothing of this LoRA can be written in the dialect {dialect}")
    metadata = {RECORD_KEY: record.model_dump_json()} if record else {}
    if dialect != "peft":
        return write_tensors(path, tensors, metadata, overwrite)
    start, end = DIALECTS["peft"].prefix, ".lora_A.weight"
    ranks = {key[len(start) : -len(end)]: len(tensor) for key, tensor in tensors.items() if key.endswith(end)}
    usual = max(set(ranks.values()), key=list(ranks.values()).count)
    # Anchored, since PEFT also matches the end of a longer name.
    others = {f"^{name}": rank for name, rank in ranks.items() if rank != usual}
    layers = "|".join(name.replace(".", r"\.") for name in ranks)
    config = {"peft_type": "LORA", "r": usual, "lora_alpha": usual, "target_modules": layers}
    with atomic_folder(path, overwrite, (PEFT_WEIGHTS, PEFT_CONFIG)) as partial:
        write_tensors(partial / PEFT_WEIGHTS, tensors, metadata)
        (partial / PEFT_CONFIG).write_text(json.dumps({**config, "rank_pattern": others, "alpha_pattern": others}))
    return None
