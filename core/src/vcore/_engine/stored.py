"""What a checkpoint's vcore.json, and the LoRAs over it, say that they were trained for."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError, listing
from vcore.lora import Lora, trained_for
from vcore.lora._files import locate, trained_attention

log = logging.getLogger("vcore")

FILE = "vcore.json"
VERSION = 1


@dataclass
class Stored:
    """`layers` holds each file's settings of a request, the lowest first."""

    layers: list[dict[str, Any]] = field(default_factory=list)
    attention: str | None = None
    attention_options: dict[str, Any] = field(default_factory=dict)
    cache_options: dict[str, Mapping[str, Any]] = field(default_factory=dict)

    def add(self, values: dict[str, Any], file: Path) -> None:
        if (version := values.pop("version", None)) != VERSION:
            newer = isinstance(version, int) and version > VERSION
            why = f"is of version {version}, which needs a newer vcore" if newer else f'needs "version": {VERSION}'
            raise VcoreError(f"{file} {why}")
        attention, options = values.pop("attention", None), values.pop("attention_options", {})
        if not isinstance(attention, str | None) or not isinstance(options, dict) or (options and not attention):
            raise VcoreError(f"{file}: attention must be a backend's name, and attention_options an object beside it")
        if attention:
            files = {name: str(file.parent / value) for name, value in options.items() if isinstance(value, str)}
            options |= {name: path for name, path in files.items() if os.path.isfile(path)}  # noqa: PTH113
            self.attention, self.attention_options = attention, options
        if not isinstance(fit := values.pop("teacache", {}), dict):
            raise VcoreError(f"{file}: teacache must be an object of its options")
        self.cache_options |= {"teacache": fit} if fit else {}
        self.layers.append(values)


def read_stored(checkpoint: Checkpoint, loras: Sequence[Lora]) -> Stored:
    stored, active = Stored(), [lora for lora in loras if lora.strength]
    if checkpoint.has(FILE):
        stored.add(checkpoint.config(FILE), checkpoint.folder / FILE)
    records = [trained_for(lora) for lora in active]
    latest = {name: value for record in records for name, value in record.items()}
    if differing := sorted({name for record in records for name, value in record.items() if value != latest[name]}):
        log.warning(f"the LoRAs were trained for different {listing(differing)}, and the last one's are the defaults")
    for lora, record in zip(active, records, strict=True):
        if record:
            stored.add(dict(record), locate(lora.file))
        elif (backend := trained_attention(locate(lora.file))) not in (None, stored.attention):
            stored.attention, stored.attention_options = backend, {}
    return stored
