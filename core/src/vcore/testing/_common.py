"""What every check needs."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from vcore._engine.registry import describe, make

Settings = Mapping[str, Any] | None


def require(condition: object, message: str) -> None:
    # Python's -O would remove an `assert`.
    if not condition:
        raise AssertionError(message)


@contextmanager
def doing(what: str) -> Iterator[None]:
    """Begin any failure's message with what was being tried."""
    try:
        yield
    except Exception as error:
        if isinstance(error, AssertionError) and str(error):
            raise AssertionError(f"{what}: {error}") from error.__cause__ or error
        raise AssertionError(f"{what}: {describe(error)}") from error


def component(kind: str, given: Any, options: Settings) -> tuple[str, Any]:
    """How to speak of a component that is given by its registered name or as its class, and an instance."""
    title = f"the {kind} {given if isinstance(given, str) else getattr(given, '__name__', type(given).__name__)}"
    with doing(title):
        if isinstance(given, str):
            return title, make(kind, given, options)
        require(isinstance(given, type), "pass its registered name or its class, not an instance")
        return title, given(given.options_type.parse(options, "options"))


def distance(actual: Tensor, expected: Tensor, floor: float = 1e-30) -> float:
    """Relative L2, against a norm of at least `floor`. It is infinite if either holds a NaN."""
    actual, expected = actual.detach().double(), expected.detach().double()
    return float(((actual - expected).norm() / expected.norm().clamp_min(floor)).nan_to_num(torch.inf, torch.inf))
