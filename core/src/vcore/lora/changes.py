"""LoRA files as changes to a model's weights, for a plugin that applies them itself."""

from collections.abc import Sequence
from typing import Any

from vcore.lora import parse_loras
from vcore.lora._changes import Target
from vcore.lora._matching import match
from vcore.parts import Weights
from vcore.transform import Change

__all__ = ["changes_to"]


def changes_to(dits: Sequence[Weights], lora: Any) -> list[list[Change]]:
    """What LoRAs, in any form that `vcore.load` takes, do to each of a model's DiTs."""
    matches = [match(one, [Target.of(dit) for dit in dits]) for one in parse_loras(lora)]
    return [[change for found in matches for change in found.changes[at]] for at in range(len(dits))]
