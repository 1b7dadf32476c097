"""Finds the parameters that a LoRA's layers change, through the model's name maps."""

import fnmatch
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from torch import Tensor

from vcore.errors import VcoreError, listing
from vcore.lora import Lora
from vcore.lora._changes import Target
from vcore.lora._dialects import FIRST_EXPERT, WHOLE, Layer, read_layers
from vcore.lora._experts import expert_by_name
from vcore.lora._files import locate, pinned, read_record, trained_attention
from vcore.lora._methods import DoRA, LoHa, LoKr
from vcore.namemap import Piece
from vcore.transform import Change

log = logging.getLogger("vcore")

Table = Mapping[str, Sequence[Piece]]
# What each method changes, as endings of a layer's name. One of a single tensor goes by that tensor's role.
_ENDINGS = {
    "LoRA": ("_weight",),
    "LoHa": ("_weight",),
    "LoKr": ("_weight",),
    "up_bias": ("_bias",),
    "diff": ("_weight", "_scale", ""),
    "diff_b": ("_bias",),
    "diff_m": ("_modulation", "_scale_shift_table"),
    "set": ("_weight", "_scale", ""),
    "weight": ("_weight",),
    "bias": ("_bias",),
}
_PRODUCTS = {"LoRA": ("up", "down"), "LoHa": ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")}
_FACTOR = re.compile(r"up|down|hada_.*|lokr_.*")
_MAX_SCALE = 1e6


class Unmatched(VcoreError):
    """The file is a LoRA, but perhaps for another model."""


@dataclass(frozen=True)
class Match:
    """The changes to each of a model's DiTs, and the LoRA with its expert, if it changes only one of several."""

    lora: Lora
    changes: list[list[Change]]


def _product(up: Tensor, down: Tensor) -> tuple[int, int] | None:
    """The shape of `up @ down`, where both count as matrices."""
    fits = min(up.ndim, down.ndim) >= 2 and up[0].numel() == len(down)
    return (len(up), down[0].numel()) if fits else None


def _kronecker(own: Mapping[str, Tensor], piece: Piece, scale: float) -> LoKr | None:
    pairs = {w: (own[f"{w}_a"], own[f"{w}_b"]) for w in ("lokr_w1", "lokr_w2") if w not in own}
    if not all(_product(*pair) for pair in pairs.values()) or min(x.ndim for x in own.values()) < 2:
        return None
    own = {role: x.flatten(1) for role, x in own.items()}
    first = own["lokr_w1_a"].float() @ own["lokr_w1_b"].float() if "lokr_w1" in pairs else own["lokr_w1"]
    second, rest = (own["lokr_w2_a"], own["lokr_w2_b"]) if "lokr_w2" in pairs else (own["lokr_w2"], None)
    if (len(first) * len(second), first.shape[1] * (second if rest is None else rest).shape[1]) != _matrix(piece):
        return None
    taken = range(piece.stored_row, piece.stored_row + piece.rows)
    return LoKr(piece.ours, piece.our_row, first, second, scale, down_2=rest, taken=taken)


def _matrix(piece: Piece) -> tuple[int, int]:
    return piece.stored_shape[0], math.prod(piece.stored_shape[1:])


def _change(method: str, own: Mapping[str, Tensor], piece: Piece, scale: float) -> Change | None:
    """What a method's tensors do to one piece of their stored tensor, or None if they do not fit that."""
    place, rows = (piece.ours, piece.our_row), slice(piece.stored_row, piece.stored_row + piece.rows)
    if method == "LoKr":
        return _kronecker(own, piece, scale)
    if method in _PRODUCTS:
        factors = list(own.values())
        if any(_product(*factors[at : at + 2]) != _matrix(piece) for at in range(0, len(factors), 2)):
            return None
        up, down, *second = (x.flatten(1)[slice(None) if at % 2 else rows] for at, x in enumerate(factors))
        return (
            LoHa(*place, up, down, scale, up_2=second[0], down_2=second[1])
            if second
            else Change(*place, up, down, scale)
        )
    if [size for size in own[method].shape if size > 1] != [size for size in piece.stored_shape if size > 1]:
        return None
    return Change(*place, own[method].reshape(_matrix(piece))[rows], None, scale, method in WHOLE)


def _decomposed(direction: Change, lengths: Tensor, piece: Piece, strength: float) -> DoRA | None:
    """A column's length takes all rows, so those of a layer that is stored joined to another cannot be kept."""
    shape = piece.stored_shape
    if lengths.numel() == shape[0] and (lengths.ndim == 1 or len(lengths) == shape[0]):
        lengths = lengths.reshape(-1, 1, 1)[piece.stored_row :][: piece.rows]
    elif len(shape) > 1 and lengths.numel() == shape[1] and piece.rows == shape[0]:
        lengths = lengths.reshape(1, -1, 1)
    else:
        return None
    return DoRA(piece.ours, piece.our_row, lengths, None, strength, direction=direction)


def _methods(roles: Collection[str]) -> Iterator[tuple[str, Sequence[str]]]:
    """Each way in which a layer's tensors change the model, and the roles that it takes."""
    lokr = [role for w in ("lokr_w1", "lokr_w2") for role in ([w] if w in roles else [f"{w}_a", f"{w}_b"])]
    for method in _ENDINGS:
        own = lokr if method == "LoKr" else _PRODUCTS.get(method, (method,))
        if all(role in roles for role in own) and (method != "up_bias" or {"up", "down"} <= {*roles}):
            yield method, own


def _changes(layer: Layer, table: Table, strength: float, unmatched: dict[str, str]) -> Iterator[Change]:
    """Keys that are not used go into `unmatched`, with the reason where it is not their name."""
    left = {role: " (its other factor is missing)" if _FACTOR.fullmatch(role) else "" for role in layer.keys}
    for method, roles in _methods(layer.keys):
        left |= dict.fromkeys(roles, "")
        names = (layer.name.replace(".", "_") + ending for ending in _ENDINGS[method])
        if not (pieces := next((table[name] for name in names if name in table), None)):
            continue
        own, factored = {role: layer.tensors[role] for role in roles}, len(roles) > 1
        lengths = layer.tensors.get("magnitude") if factored else None
        scale = (strength if lengths is None else 1) * (layer.scale if factored or method == "up_bias" else 1)
        changes = [_change(method, own, piece, scale) for piece in pieces]
        if lengths is not None:
            own["magnitude"] = lengths
            changes = [x and _decomposed(x, lengths, piece, strength) for x, piece in zip(changes, pieces, strict=True)]
        if not all(changes):
            shapes = " x ".join(str(list(x.shape)) for x in own.values())
            left[roles[0]] = f" ({shapes} does not fit {list(pieces[0].stored_shape)})"
            continue
        for used in (*own, *(("alpha", "rank") if factored else ())):
            left.pop(used, None)
        yield from filter(None, changes)
    unmatched |= {layer.keys[role]: why for role, why in left.items()}


def _own_expert(lora: Lora, path: Path, experts: int) -> int | None:
    """The expert that a file is for, by its record or else by its name."""
    if (record := read_record(path)) and record.expert:
        if record.expert > experts:
            raise Unmatched(
                f"the LoRA {path} was trained on expert {record.expert}, and this model has {experts}. "
                f"To apply it anyway, write {path}@1"
            )
        return record.expert
    # A hub's file lies in a folder that is named after its commit, and not after its repository.
    named = Path(re.sub(r"@[^/]*", "", hub, count=1)) if (hub := pinned(lora.file)) else path
    if experts == 2 and (expert := expert_by_name(named)):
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
    expert = lora.expert or (None if routed else _own_expert(lora, path, len(targets)))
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
