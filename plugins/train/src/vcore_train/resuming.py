"""What a run must share with the checkpoint that it resumes."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vcore.errors import VcoreError, listing
from vcore.overrides import leaves
from vcore_train.checkpoints import Saved
from vcore_train.config import Config, listed
from vcore_train.config_file import key_of

log = logging.getLogger("vcore")


def check_same_run(path: Path, recorded: Mapping[str, Any], identity: Mapping[str, Any]) -> None:
    if changed := [name for name, value in identity.items() if recorded.get(name) != value]:
        was = ", ".join(f"{name} was {recorded.get(name)!r:.60}" for name in changed)
        raise VcoreError(
            f"{path} comes from a run with another {listing(changed)} ({was}), so this one cannot resume it"
        )


def _as_text(settings: Mapping[str, Any]) -> set[tuple[str, str]]:
    """A component's options are text if they came from YAML, and numbers if from JSON."""
    given = ((key, value) for key, value in leaves(settings.items(), key_of) if value not in (None, {}))
    return {(".".join(key), ", ".join(map(str, listed(value))).lower()) for key, value in given}


def as_trained(config: Config, resumed: Saved | None) -> Config:
    """If no step is left to take, the export and the resolved config get the settings of the steps that were."""
    if not resumed or not resumed.settings or resumed.step != config.steps:
        return config
    if (resumed.run.get("method"), resumed.run.get("ema")) != (config.method, bool(config.ema)):
        return config  # It is another run, which `check_same_run` will say.
    trained = config.with_training_settings(resumed.settings)
    changes = _as_text(config.training_settings()) ^ _as_text(trained.training_settings())
    if changed := sorted({name for name, _ in changes}):
        log.warning(f"no step is left, so the run keeps the {listing(changed)} that it was trained with. Raise steps")
    return trained
