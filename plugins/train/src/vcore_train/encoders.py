"""Loads a model's encoders on their own, without its DiT."""

import gc
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from vcore import memory
from vcore.checkpoint import Checkpoint
from vcore.parts import Part, Weights
from vcore.runtime import Runtime
from vcore.trainable import Encoders, Row, Trainable
from vcore.transform import load_transformed

# The rest of the device is for the VAE and its work.
_MOST_FOR_AN_ENCODER = 0.6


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


def _load(part: Part, checkpoint: Checkpoint, runtime: Runtime) -> Any:
    """The blocks of an encoder that is too large for the GPU are streamed from the host."""
    device = runtime.device
    if device.type != "cuda" or not isinstance(part, Weights) or not (blocks := list(part.named_blocks())):
        return part.load(checkpoint, runtime)
    if memory.footprint(part, runtime, ()).total <= _MOST_FOR_AN_ENCODER * memory.room(device, None, 0):
        return part.load(checkpoint, runtime)
    return load_transformed(part, checkpoint, runtime, [memory.Offloaded(blocks, len(blocks) - 1, device)])


def load_encoders(trainable: Trainable, runtime: Runtime, names: Iterable[str]) -> Encoders:
    parts = checked_parts(trainable, runtime, names)
    return Encoders({name: _load(part, trainable.model.checkpoint, runtime) for name, part in parts.items()}, runtime)


@torch.no_grad()
def encode_prompts(trainable: Trainable, runtime: Runtime, prompts: Sequence[str | None]) -> list[Row | None]:
    """Encode a few prompts, on the CPU if the text encoders do not fit on the device, and let the encoders go."""

    def encode(where: Runtime) -> dict[str, Row]:
        encoders = load_encoders(trainable, where, trainable.text_parts)
        rows = {prompt: trainable.encode_text(prompt, encoders) for prompt in prompts if prompt is not None}
        return {prompt: {name: x.to(runtime.device) for name, x in row.items()} for prompt, row in rows.items()}

    if all(prompt is None for prompt in prompts):
        return [None] * len(prompts)
    rows = None
    with suppress(torch.OutOfMemoryError):
        rows = encode(runtime)
    gc.collect()
    torch.cuda.empty_cache()
    rows = rows or encode(Runtime(torch.device("cpu"), runtime.dtype))
    return [None if prompt is None else rows[prompt] for prompt in prompts]
