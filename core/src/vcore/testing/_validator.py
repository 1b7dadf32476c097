"""Tries a validator on requests that it should pass and refuse."""

import dataclasses
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from vcore.errors import CheckFailed, Problem
from vcore.testing._common import Settings, component, doing, require
from vcore.testing._videos import Source, generate, open_pipeline, same, small
from vcore.validator import Validator

_CHECKS = ("check_request", "check_input", "check_output", "check_step")


def _report_properly(validator: Validator, method: str) -> None:
    check = getattr(validator, method)

    def checked(*arguments: Any) -> list[Problem]:
        with doing(f"`{method}` must return or yield Problems, and not raise"):
            found = check(*arguments)
            require(isinstance(found, Iterable), f"it returned {found!r}")
            problems = list(found)
            require(all(isinstance(problem, Problem) for problem in problems), f"it gave {problems!r}")
        return problems

    setattr(validator, method, checked)


def _require_checks(validator: Validator) -> None:
    unused = [name for name in _CHECKS if getattr(type(validator), name) is getattr(Validator, name)]
    for name in set(dir(validator)) - set(dir(Validator)):
        if meant := difflib.get_close_matches(name, unused, 1, 0.85):
            raise AssertionError(f"`{name}` is never called. Name it `{meant[0]}`")
    require(len(unused) < len(_CHECKS), f"it checks nothing. Override one of {', '.join(_CHECKS)}")


def check_validator(
    validator: str | type[Validator],
    options: Settings = None,
    *,
    refuses: Sequence[Mapping[str, Any]],
    checkpoint: Source = None,
    settings: Settings = None,
) -> None:
    """Check that a validator passes an ordinary video and leaves it as it is, and stops each of `refuses`.

    The videos are of `checkpoint`, by default the demo. `settings` and each of `refuses` are keywords of `generate`.
    """
    title, made = component("validator", validator, options)
    with doing(title):
        _require_checks(made)
        pipe = open_pipeline(checkpoint)
        latents = torch.empty(pipe.model.latent_shape(pipe.request(**small(pipe, settings))), device="meta")
        with doing("`check_step` must not wait for the device, as `.item()` or an `if` on a tensor does"):
            # Another instance, since it may keep a constant on the device that it first sees.
            verdict = component("validator", validator, options)[1].check_step("latents", latents)
        passed, problem = verdict if isinstance(verdict, tuple) and len(verdict) == 2 else (None, None)
        scalar = isinstance(passed, Tensor) and passed.dtype == torch.bool and passed.numel() == 1
        require(
            verdict is None or (scalar and isinstance(problem, Problem)),
            "`check_step` must return None, or a boolean tensor of one element and a Problem",
        )
        for method in _CHECKS[:-1]:
            _report_properly(made, method)

        unchecked = generate(pipe, settings)
        # What the pipeline refuses by itself would show nothing about the validator.
        with doing("`refuses` must hold requests that the model itself takes"):
            requests = [pipe.request(**small(pipe, {**(settings or {}), **changes})) for changes in refuses]
        pipe._engine.components = dataclasses.replace(pipe._engine.components, validators=[made])
        with doing("on an ordinary request"):
            require(same(unchecked, generate(pipe, settings)), "it changed the video. Alter no value that it is shown")
        for changes, request in zip(refuses, requests, strict=True):
            try:
                pipe.generate(request)
            except CheckFailed:
                continue
            raise AssertionError(f"it did not refuse {changes!r:.100}. Report a Problem")
