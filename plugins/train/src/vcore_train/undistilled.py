"""How to sample a few-step student once ordinary training has undone its distillation."""

from collections.abc import Sequence
from typing import Any

from vcore.errors import VcoreError
from vcore.sampling import make_scheduler
from vcore_train.export import without_weights
from vcore_train.roles import RoleModel

_ORDINARY = {"sampler": "scheduler"}


def undistilled_settings(student: RoleModel, timesteps: Sequence[float]) -> dict[str, Any]:
    """The ordinary sampler's value of each setting that distillation changes. Empty if that sampler cannot run."""
    changed = set(student.model.exported_settings(timesteps))
    try:
        with without_weights(student.pipe, _ORDINARY) as pipe:
            if pipe.defaults().sampler == "scheduler":
                make_scheduler(pipe.checkpoint, 2, 1)
            return {**pipe.defaults().model_dump(mode="json", include=changed), **_ORDINARY}
    except VcoreError:
        return {}
