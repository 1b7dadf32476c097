"""Turns names and options into plugin components."""

import logging
from collections.abc import Mapping
from typing import Any

from vcore._registry import describe, registry
from vcore.checkpoint import Checkpoint
from vcore.errors import VcoreError, suggest
from vcore.model import Model
from vcore.validator import Validator

log = logging.getLogger("vcore")


def make(kind: str, name: str, options: Mapping[str, Any] | None) -> Any:
    component = registry().load(kind, name)
    return component(component.options_type.parse(options, f"the {kind} {name}"))


def choose_model(checkpoint: Checkpoint, options: Mapping[str, Any]) -> tuple[str, Model]:
    """The one installed model that recognises a checkpoint."""
    pipeline = str(checkpoint.index.get("_class_name"))
    found, failures = {}, []
    for name in registry().claims("model"):
        try:
            kind = registry().load("model", name)
            if kind.recognises(checkpoint):
                found[name] = kind
        except Exception as error:  # One broken model must not stop the others.
            failures.append(str(error) if isinstance(error, VcoreError) else f"the model {name!r}: {describe(error)}")
    if len(found) > 1:
        raise VcoreError(f"the models {' and '.join(found)} all recognise {checkpoint.name}; uninstall all but one")
    if not found:
        advice = [registry().advice("model", pipeline), *(f"Also, {failure}." for failure in failures)]
        message = f"no installed plugin recognises {checkpoint.name}, a {pipeline}. {' '.join(filter(None, advice))}"
        raise VcoreError(message.strip())
    [(name, kind)] = found.items()
    return name, kind(checkpoint, kind.options_type.parse(options, f"the model {name}"))


def choose_validators(choice: bool | Mapping[str, bool | Mapping[str, Any]]) -> list[Validator]:
    """Every installed validator that is not switched off."""
    if choice is False:
        return []
    chosen, installed = {} if choice is True else choice, registry().claims("validator")
    for name in chosen.keys() - installed:
        raise VcoreError(f"no validator named {name!r} is installed. {suggest(name, installed)}")
    validators = []
    for name in installed:
        options = chosen.get(name, True)
        if options is False:
            continue
        try:
            validators.append(make("validator", name, None if options is True else options))
        except VcoreError as error:
            if name in chosen or registry().clash("validator", name):
                raise
            log.warning(f"skipping a validator: {error}")
    return validators
