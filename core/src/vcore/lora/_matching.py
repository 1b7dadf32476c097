"""Finds the parameters that a LoRA's layers change, through the model's name maps."""

import fnmatch
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from vcore.errors import VcoreError, listing
from vcore.lora import Lora
from vcore.lora._changes import Target
from vcore.lora._dialects import FIRST_EXPERT, WHOLE, Layer, read_layers
from vcore.lora._experts import expert_by_name
from vcore.lora._files import locate, read_record, trained_attention
from vcore.namemap import Piece
from vcore.transform import Change

log = logging.getLogger("vcore")

Table = Mapping[str, Sequence[Piece]]
# What each role changes, as endings of a layer's name.
_ENDINGS = {
    "up": ("_weight",),
    "up_bias": ("_bias",),
    "diff": ("_weight", "_scale", ""),
    "diff_b": ("_bias",),
    "diff_m": ("_modulation", "_scale_shift_table"),
    "set": ("_weight", "_scale", ""),
    "weight": ("_weight",),
    "bias": ("_bias",),
}
_FACTORS = ("up", "down", "alpha", "rank")
_MAX_SCALE = 1e6


class Unmatched(VcoreError):
    """The file is a LoRA, but perhaps for another model."""


@dataclass(frozen=True)
class Match:
    """The changes to each of a model's DiTs, and the LoRA with its expert, if it changes only one of several."""

    lora: Lora
    changes: list[list[Change]]


def _matrices(layer: Layer, role: str, shape: tuple[int, ...]) -> tuple[Tensor, Tensor | None] | None:
    """`Change.up` and `down` for a whole stored tensor, or None if they do not fit it."""
    up, rows, columns = layer.tensors[role], shape[0], math.prod(shape[1:])
    if role != "up":
        same = [size for size in up.shape if size > 1] == [size for size in shape if size > 1]
        return (up.reshape(rows, columns), None) if same else None
    down = layer.tensors["down"]
    if min(up.ndim, down.ndim) < 2 or (*up.flatten(1).shape, down[0].numel()) != (rows, len(down), columns):
        return None
    return up.flatten(1), down.flatten(1)


def _changes(layer: Layer, table: Table, strength: float, unmatched: dict[str, str]) -> Iterator[Change]:
    """Keys that are not used go into `unmatched`, with the reason where it is not their name."""
    paired, left = {"up", "down"} <= layer.keys.keys(), dict.fromkeys(layer.keys, "")
    for role in (role for role in _ENDINGS if role in layer.keys and (paired or not role.startswith("up"))):
        names = (layer.name.replace(".", "_") + ending for ending in _ENDINGS[role])
        if not (pieces := next((table[name] for name in names if name in table), None)):
            continue
        if not (matrices := _matrices(layer, role, pieces[0].stored_shape)):
            shapes = " x ".join(str(list(layer.tensors[r].shape)) for r in (_FACTORS[:2] if role == "up" else [role]))
            left[role] = f" ({shapes} does not fit {list(pieces[0].stored_shape)})"
            continue
        for used in _FACTORS if role == "up" else [role]:
            left.pop(used, None)
        (up, down), scale = matrices, strength * (layer.scale if role.startswith("up") else 1)
        for piece in pieces:
            yield Change(piece.ours, piece.our_row, up[piece.stored_row :][: piece.rows], down, scale, role in WHOLE)
    for role, why in left.items():
        lone = role in ("up", "down") and not paired
        unmatched[layer.keys[role]] = " (its other factor is missing)" if lone else why


def _own_expert(path: Path, experts: int) -> int | None:
    """The expert that a file is for, by its record or else by its name."""
    if (record := read_record(path)) and record.expert:
        if record.expert > experts:
            raise Unmatched(
                f"the LoRA {path} was trained on expert {record.expert}, and this model has {experts}. "
                f"To apply it anyway, write {path}@1"
            )
        return record.expert
    if experts == 2 and (expert := expert_by_name(path)):
        noise = "high" if expert == 1 else "low"
        log.warning(
            f"by its name, the LoRA {path} goes to expert {expert} ({noise} noise) alone. Add @1 or @2 to choose"
        )
        return expert
    return None


def _advice(path: Path, layers: Sequence[Layer], unmatched: Mapping[str, str]) -> str:
    whole = (layer.keys[role] for layer in layers for role in WHOLE if role in layer.keys)
    if any(unmatched.get(key) == "" for key in whole) and (backend := trained_attention(path)):
        return f"It was trained for the attention {backend}: choose that with --attention {backend}. "
    return ""


def match(lora: Lora, targets: Sequence[Target]) -> Match:
    """The user's choice of expert comes first, then what the file's keys say, its record, and its name."""
    path = locate(lora.file)
    if lora.expert and lora.expert > len(targets):
        raise Unmatched(f"the LoRA {path} is for expert {lora.expert}, and this model has {len(targets)}")
    layers, unknown = read_layers(path)
    for pattern, why in (item for target in targets for item in target.refused.items()):
        if fnmatch.filter((key for layer in layers for key in layer.keys.values()), pattern):
            raise VcoreError(f"the LoRA {path} cannot be used: {why}")
    numbers = {None: 1, "transformer": 1, FIRST_EXPERT: 1} | {x.folder: n for n, x in enumerate(targets, 1)}
    # `transformer.` is the usual prefix for any DiT, and means the first only beside keys that name an expert.
    routed = any(layer.folder == FIRST_EXPERT or numbers.get(layer.folder, 1) > 1 for layer in layers)
    expert = lora.expert or (None if routed else _own_expert(path, len(targets)))
    unmatched = dict.fromkeys(unknown, "")
    changes: list[list[Change]] = [[] for _ in targets]
    for layer in layers:
        if layer.folder not in numbers:
            unmatched |= dict.fromkeys(layer.keys.values(), "")
            continue
        for number, target in enumerate(targets, 1):
            if expert in (None, number) and (not routed or numbers[layer.folder] == number):
                changes[number - 1] += _changes(layer, target.table, lora.strength, unmatched)

    listed = listing((key + why for key, why in sorted(unmatched.items(), key=lambda item: not item[1])), 12)
    if not any(changes):
        whom = f"expert {expert} of this model" if expert else "this model"
        raise Unmatched(f"no key of the LoRA {path} matches {whom}" + (f". It has: {listed}" if listed else ""))
    if unmatched and not lora.allow_unmatched:
        raise Unmatched(
            f"{len(unmatched)} keys of the LoRA {path} match nothing in this model: {listed}. "
            f"{_advice(path, layers, unmatched)}"
            "To skip them, pass --allow-unmatched, or vcore.Lora(file, allow_unmatched=True)"
        )
    if (scale := max(abs(change.scale) for found in changes for change in found)) > _MAX_SCALE:
        raise VcoreError(f"strength x alpha / rank is {scale:g} in the LoRA {path}, and the limit is {_MAX_SCALE:g}")
    if unmatched:
        log.warning(f"skipping {len(unmatched)} unmatched keys of the LoRA {path}: {listed}")
    changed = [number for number, found in enumerate(changes, 1) if found]
    return Match(replace(lora, expert=changed[0]) if len(targets) > len(changed) == 1 else lora, changes)
