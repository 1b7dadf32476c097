"""How to sample a few-step student once ordinary training has undone its distillation."""

from collections.abc import Sequence
from typing import Any

from vcore.errors import VcoreError
from vcore_train.encoders import built_parts
from vcore_train.export import without_weights
from vcore_train.roles import Player

_ORDINARY = {"sampler": "scheduler"}


def undistilled_settings(student: Player, timesteps: Sequence[float]) -> dict[str, Any]:
    """The ordinary sampler's value of each setting that distillation changes. Empty if that sampler cannot run."""
    changed = set(student.model.exported_settings(timesteps))
    try:
        with without_weights(student.pipe, _ORDINARY) as pipe:
            built_parts(pipe.model.trainable(), pipe.runtime)["scheduler"].check(pipe.checkpoint)
            return {**pipe.defaults().model_dump(mode="json", include=changed), **_ORDINARY}
    except VcoreError:
        return {}
