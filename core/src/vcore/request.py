"""One video's settings, after all defaults have been applied."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, get_args, get_origin

import pydantic
import torch
from PIL import Image
from pydantic import AfterValidator, BeforeValidator, Field
from pydantic.json_schema import SkipJsonSchema

from vcore.errors import Problem
from vcore.lora import Lora, parse_loras
from vcore.media.inputs import READERS, Clip
from vcore.options import Configurable, Options

__all__ = ["Media", "Request", "Scale", "at_step", "falling", "listed"]


def _read(read: Callable[[Any], Any], several: bool, value: Any) -> Any:
    if value is None or not several:
        return None if value is None else read(value)
    return tuple(map(read, value if isinstance(value, list | tuple) else [value]))


def Media(kind: str, fitted: bool = False, read: Callable[[Any], Any] | None = None) -> Any:
    """Declares an input, as in `poster: Annotated[Image | None, Media("image")] = None`.

    Users give a file or a value, and the request holds a Pillow image, a `Clip`, a `Sound` or a tensor. A field that
    is a tuple of those takes one or several. A `fitted` video is brought to the request's size, rate and length.
    A kind other than "image", "video", "audio" and "array" brings its own `read`, from a file or a value to a value
    that has a `digest()`.
    """
    read = read or READERS[kind]

    def schema(source: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        several = any(get_origin(option) is tuple for option in (source, *get_args(source)))
        file = {"type": "string", "format": "binary", "description": f"A file: {kind}"}
        described = pydantic.WithJsonSchema({"type": "array", "items": file} if several else file)
        reader = BeforeValidator(functools.partial(_read, read, several))
        return handler.generate_schema(Annotated[source, reader, described])

    field: Any = Field(exclude=True, json_schema_extra={"media": kind, **({"fitted": True} if fitted else {})})
    field.metadata.append(pydantic.GetPydanticSchema(schema))
    return field


def listed(value: Any) -> Any:
    """One number, an array, or a text such as `1000,757,522`, as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return str(value).strip("[] ").split(",") if isinstance(value, str | int | float) else value


def falling(levels: tuple[float, ...]) -> tuple[float, ...]:
    if any(a <= b for a, b in itertools.pairwise(levels)):
        raise ValueError("they must fall")
    return levels


def _scale(value: Any) -> float | tuple[float, ...]:
    """In a text a list needs its brackets, since `4,5` may be one number with a decimal comma."""
    bracketed = isinstance(value, str) and value.startswith("[")
    value = listed(value) if bracketed or getattr(value, "shape", None) else value
    several = isinstance(value, list | tuple)
    with suppress(TypeError, ValueError, OverflowError):
        scales = tuple(map(float, value if several else [value]))
        if scales and all(0 <= scale < math.inf for scale in scales):
            return scales if several else scales[0]
    raise ValueError("it must be a number from 0 up, or a list with one for each step")


Scale = Annotated[float | tuple[float, ...], BeforeValidator(_scale)]
"""One number, or one for each step."""


def at_step(scale: float | Sequence[float], step: int) -> float:
    return scale[step] if isinstance(scale, Sequence) else scale


def without_final_zero(sigmas: Any) -> Any:
    sigmas = listed(sigmas)
    return sigmas[:-1] if isinstance(sigmas, list | tuple) and sigmas and str(sigmas[-1]).strip(" 0.") == "" else sigmas


_Sigmas = Annotated[
    tuple[Annotated[float, Field(gt=0, le=1)], ...],
    Field(min_length=1, max_length=1000),
    BeforeValidator(without_final_zero),
    AfterValidator(falling),
]
_Loras = Annotated[
    tuple[Lora, ...],
    pydantic.PlainValidator(parse_loras),
    pydantic.WithJsonSchema({"type": "array", "items": {"type": "string"}, "description": "FILE[:STRENGTH][@EXPERT]"}),
]
_Choice = str | SkipJsonSchema[Configurable] | None


def _whole_text(text: Any) -> Any:
    if isinstance(text, str) and any("\ud800" <= character <= "\udfff" for character in text):
        raise ValueError("holds bytes that are not valid text")
    return text


_Text = Annotated[str, Field(max_length=100_000), BeforeValidator(_whole_text)]
_Texts = Annotated[
    tuple[_Text, ...], Field(max_length=100), BeforeValidator(lambda x: [x] if isinstance(x, str) else x)
]


class Request(Options):
    """A model or a stage that takes further settings or inputs subclasses this.

    `sampler` and `guidance` are registered names or objects. `sigmas` are the noise levels before each step.
    `seconds` is another way to give `num_frames`, and a pipeline's request holds only that. `lora` goes on top of
    the pipeline's own LoRAs.
    `strength` is the share of the steps that are taken, starting from `video`. The new frames follow those of
    `extend`, and each prompt in `then` adds a further shot. With a `bit_depth` of 10, frames are uint16.
    """

    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)
    cfg_setting: ClassVar[str] = "guidance_scale"
    """The setting that turns classifier-free guidance on, for messages."""

    prompt: _Text
    negative_prompt: _Text = ""
    height: int = Field(gt=0)
    width: int = Field(gt=0)
    num_frames: int = Field(gt=0)
    seconds: float | None = Field(None, gt=0, le=86400, exclude=True)
    fps: float = Field(ge=0.1, le=240)
    num_inference_steps: int = Field(gt=0, le=1000)
    guidance_scale: Scale = 1.0
    flow_shift: float | None = Field(None, gt=0)
    seed: int = Field(ge=0, lt=2**64)
    sampler: _Choice = None
    sampler_options: dict[str, Any] | None = None
    guidance: _Choice = None
    guidance_options: dict[str, Any] | None = None
    sigmas: _Sigmas | None = None
    lora: _Loras = Field((), exclude=True)
    image: Annotated[Image.Image | None, Media("image")] = None
    latents: Annotated[torch.Tensor | None, Media("array")] = None
    video: Annotated[Clip | None, Media("video", fitted=True)] = None
    strength: float | None = Field(None, gt=0, le=1)
    extend: Annotated[Clip | None, Media("video", fitted=True)] = None
    then: _Texts | None = None
    bit_depth: Annotated[Literal[8, 10], BeforeValidator(lambda x: {"8": 8, "10": 10}.get(str(x), x))] | None = None

    # By the name of an input that was read from files: the value, and their names and digests.
    # One that follows from another input has False in their place.
    _files: Mapping[str, tuple[Any, Any]] = {}

    @classmethod
    def inputs(cls, trait: Literal["media", "fitted"] = "media") -> list[str]:
        """The names of the fields that `Media` declares, or of the fitted ones."""
        extras = {name: field.json_schema_extra for name, field in cls.model_fields.items()}
        return [name for name, extra in extras.items() if isinstance(extra, dict) and trait in extra]

    @property
    def first_step(self) -> int:
        """The number of the first step that is taken, rounded as in diffusers."""
        return self.num_inference_steps - int(self.num_inference_steps * (self.strength or 1))

    @property
    def guided(self) -> bool:
        """Whether any step has classifier-free guidance. As in diffusers, a scale of 1 or less means none."""
        scale = getattr(self, self.cfg_setting)
        return (max(scale) if isinstance(scale, tuple) else scale) > 1

    def cfg_scale(self, step: int, sigma: float) -> float:
        """Where 1 means the prompt's prediction alone."""
        return max(at_step(getattr(self, self.cfg_setting), step), 1)

    def check_lengths(self) -> Iterator[Problem]:
        steps = self.num_inference_steps
        if self.seconds:
            yield Problem("seconds", "it as a keyword, and not in a finished request", f"{self.seconds:g}")
        for name in dict.fromkeys(("sigmas", "guidance_scale", self.cfg_setting)):
            if isinstance(values := getattr(self, name), tuple) and len(values) != steps:
                yield Problem(name, f"a number for each of the {steps} steps", str(len(values)))
