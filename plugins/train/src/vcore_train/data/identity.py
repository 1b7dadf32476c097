"""Tells encoders apart by their weights and configs, whatever their precision, sharding or folder."""

import base64
import math
import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np
import pydantic
import torch
from numpy.typing import NDArray

from vcore.checkpoint import Checkpoint
from vcore.options import Options
from vcore.parts import Weights
from vcore.runtime import Runtime
from vcore.tensorfile import StoredTensor
from vcore.trainable import Trainable
from vcore_train.data.checksums import Summary, read_values, same_weights, summarise
from vcore_train.encoders import checked_parts

_VALUES_A_TENSOR = 3
# These vary among copies of one encoder, and have no bearing on what it computes.
_INCIDENTAL = re.compile(r"^_|decoder|dropout|token_id|initializer|version")


def _text(array: NDArray[Any]) -> str:
    return base64.b64encode(array.tobytes()).decode()


def _array(text: str, dtype: str) -> NDArray[Any]:
    return np.frombuffer(base64.b64decode(text), dtype)


class Identity(Options):
    """Arrays are in base64. `values` holds three weights of every tensor, and is all that version 1 recorded.

    `checksums` and `sketches` are the `Summary` of all the weights.
    """

    parameters: int
    config: dict[str, list[float]]
    values: str = pydantic.Field(pattern=r"^([A-Za-z0-9+/]{16})*$")
    checksums: str | None = None
    sketches: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_summary(self) -> Self:
        self.summary()
        return self

    def summary(self) -> Summary | None:
        if self.checksums is None or self.sketches is None:
            return None
        tensors = len(_array(self.values, "<f4")) // _VALUES_A_TENSOR
        checksums, sketches = _array(self.checksums, "<u4"), _array(self.sketches, "<f4")
        return Summary(checksums.reshape(tensors, 3), sketches.reshape(tensors, 4))

    def difference(self, other: "Identity") -> str | None:
        ours, theirs = _array(self.values, "<f4"), _array(other.values, "<f4")
        if self.parameters != other.parameters or len(ours) != len(theirs):
            return "another architecture"
        if not np.allclose(ours, theirs, rtol=2**-7, atol=2**-24, equal_nan=True):
            return "other weights"
        if (own := self.summary()) and (others := other.summary()) and not same_weights(own, others):
            return "other weights"
        # Libraries add settings over time, so one that only one side has is no difference.
        for name in sorted(self.config.keys() & other.config.keys()):
            first, second = self.config[name], other.config[name]
            if len(first) != len(second) or not np.allclose(first, second, rtol=1e-5, atol=0):
                return f"another {name}"
        return None


def _numbers(config: Mapping[str, Any]) -> dict[str, list[float]]:
    lists = {name: value if isinstance(value, list) else [value] for name, value in config.items()}
    return {
        name: values
        for name, values in lists.items()
        if not _INCIDENTAL.search(name) and all(type(value) in (int, float) for value in values)
    }


def _sampled(tensor: StoredTensor) -> torch.Tensor:
    start = max(math.prod(tensor.shape) - _VALUES_A_TENSOR, 0) * 5 // 8
    count = min(math.prod(tensor.shape), _VALUES_A_TENSOR)
    return torch.nn.functional.pad(read_values(tensor, start, count), (0, _VALUES_A_TENSOR - count))


def _identity(part: Weights, checkpoint: Checkpoint) -> Identity:
    pieces, stored = part.pieces(checkpoint)
    tensors = [stored[piece.stored] for piece in sorted(pieces, key=lambda piece: (piece.ours, piece.our_row))]
    values, file = torch.cat(list(map(_sampled, tensors))).numpy().astype("<f4"), f"{part.folder}/config.json"
    summary = summarise(tensors)
    return Identity(
        parameters=sum(math.prod(tensor.shape) for tensor in tensors),
        config=_numbers(checkpoint.config(file)) if checkpoint.has(file) else {},
        values=_text(values),
        checksums=_text(summary.checksums),
        sketches=_text(summary.sketches),
    )


def identities(trainable: Trainable, runtime: Runtime, names: Iterable[str]) -> dict[str, Identity]:
    """Of those among the named parts that have weights."""
    parts, checkpoint = checked_parts(trainable, runtime, names), trainable.model.checkpoint
    return {name: _identity(part, checkpoint) for name, part in parts.items() if isinstance(part, Weights)}


def roles(trainable: Trainable) -> dict[str, str]:
    """What messages call each of the model's encoders."""
    images = trainable.image_parts if trainable.model.takes_image != "never" else ()
    kinds = {"image encoder": images, "text encoder": trainable.text_parts, "VAE": trainable.video_parts}
    return {name: kind for kind, names in kinds.items() for name in names}


def differences(recorded: Mapping[str, Identity], own: Mapping[str, Identity], trainable: Trainable) -> list[str]:
    """A phrase for each part that both have, and that is not the same."""
    found = {name: recorded[name].difference(own[name]) for name in own if name in recorded}
    return [f"its {roles(trainable)[name]} ({name}) had {what}" for name, what in found.items() if what]
