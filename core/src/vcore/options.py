"""Strict options, owned by the component that uses them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self, get_args, get_origin

import pydantic

from vcore.errors import VcoreError, suggest

if TYPE_CHECKING:
    from vcore.runtime import Runtime

__all__ = ["Configurable", "Options"]


def _fields(kind: Any, path: Sequence[str]) -> Mapping[str, Any]:
    """The fields of the options that lie at `path`, through unions, lists and mappings."""
    if isinstance(kind, type) and issubclass(kind, pydantic.BaseModel):
        fields = kind.model_fields
        return _fields(fields[path[0]].annotation, path[1:]) if path and path[0] in fields else fields
    inner = path[1:] if get_origin(kind) in (dict, list, tuple) else path
    return next(filter(None, (_fields(argument, inner) for argument in get_args(kind))), {})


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
                    *groups, last = map(str, mistake["loc"])
                    known = _fields(cls, groups)
                    deeper = [f"{n}.{last}" for n, field in known.items() if last in _fields(field.annotation, ())]
                    near = f"Did you mean {deeper[0]!r}?" if deeper else suggest(last, known)
                    lines.append(f"unknown option {name!r}. {near}")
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

    @classmethod
    def fast(cls, runtime: "Runtime") -> Mapping[str, Any] | None:
        """The options that `--fast` sets on a model, attention backend or transform; None if it has nothing to offer.

        A transform that offers any, even an empty mapping, becomes the quantiser, and so must be the device's best.
        A model's options that begin with `decoder_` are left out when another decoder takes the place of its own.
        """
        return None
