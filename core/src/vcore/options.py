"""Strict options, owned by the component that uses them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import pydantic

from vcore.errors import VcoreError, suggest

__all__ = ["Configurable", "Options"]


class Options(pydantic.BaseModel):
    """Subclass this to declare options. Unknown ones are refused."""

    model_config = pydantic.ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, values: Mapping[str, Any] | None, owner: str) -> Self:
        """Check `values`, and report every mistake in one error that names `owner`."""
        try:
            return cls.model_validate({} if values is None else values)
        except pydantic.ValidationError as error:
            lines = []
            for mistake in error.errors():
                name = ".".join(map(str, mistake["loc"]))
                reason = mistake["msg"].removeprefix("Value error, ")
                if mistake["type"] == "extra_forbidden":
                    lines.append(f"unknown option {name!r}. {suggest(name, cls.model_fields)}")
                elif mistake["type"] == "missing":
                    lines.append(f"{name} is required")
                else:
                    lines.append(f"{name}: {reason}, found {mistake['input']!r:.80}" if name else reason)
            raise VcoreError(f"{owner}: " + "\n  ".join(lines)) from None


class Configurable:
    """A component with options. Subclasses set `options_type`, and annotate `options` with it."""

    options_type: ClassVar[type[Options]] = Options
    options: Options

    def __init__(self, options: Options | None = None) -> None:
        self.options = self.options_type() if options is None else options
