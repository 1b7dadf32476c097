"""Loads a model's encoders on their own, without its DiT."""

from collections.abc import Iterable, Mapping

import torch

from vcore.parts import Part
from vcore.runtime import Runtime
from vcore.trainable import Encoders, Trainable


def built_parts(trainable: Trainable, runtime: Runtime) -> Mapping[str, Part]:
    with torch.device("meta"):
        return trainable.parts(runtime)


def checked_parts(trainable: Trainable, runtime: Runtime, names: Iterable[str]) -> dict[str, Part]:
    """Some parts on the meta device, after fetching and checking their files."""
    built = built_parts(trainable, runtime)
    parts, checkpoint = {name: built[name] for name in names}, trainable.model.checkpoint
    checkpoint.fetch([pattern for part in parts.values() for pattern in part.files(checkpoint)])
    for part in parts.values():
        part.check(checkpoint)
    return parts


def load_encoders(trainable: Trainable, runtime: Runtime, names: Iterable[str]) -> Encoders:
    parts = checked_parts(trainable, runtime, names)
    return Encoders({name: part.load(trainable.model.checkpoint, runtime) for name, part in parts.items()}, runtime)
