"""What a pipeline is loaded with."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
import torch
from pydantic import BeforeValidator, PositiveInt

from vcore._engine.memory import parse_size
from vcore.attention import AttentionBackend
from vcore.errors import suggest
from vcore.lora import Lora, parse_loras
from vcore.options import Options
from vcore.sampling import StepCache
from vcore.stage import Stage
from vcore.transform import Transform


def _of(kind: Any, wanted: str) -> Any:
    """One message for a wrong type, where pydantic would give one for each side of a union."""

    def check(value: Any) -> Any:
        if not isinstance(value, kind):
            raise ValueError(f"it must be {wanted}")
        return value

    return pydantic.PlainValidator(check)


def _among(*names: str) -> Any:
    def check(value: Any) -> Any:
        if value not in names:
            raise ValueError(suggest(str(value), names))
        return value

    return BeforeValidator(check)


_File = Annotated[str | Path | None, _of(str | os.PathLike | None, "a file's name")]
TensorRanks = Annotated[PositiveInt | None, BeforeValidator(lambda size: None if size == "auto" else size)]
_Several = _of(list | tuple | Mapping, "a list of names or objects, or a mapping from names to options")


class LoadOptions(Options):
    """The keywords of `vcore.load` and `Pipeline`, which the manual's page on generating explains.

    A component is given as its registered name, with its options in the field that ends in `_options`, or as an object.
    """

    model_config = pydantic.ConfigDict(arbitrary_types_allowed=True)

    model: Annotated[str | Path | None, _of(str | os.PathLike | None, "a hub id, a folder, a file or a name")] = None
    revision: str | None = None
    variant: str | None = None
    device: Annotated[str | torch.device | None, _of(str | int | torch.device | None, "a device")] = None
    dtype: Annotated[str | torch.dtype | None, _of(str | torch.dtype | None, "a dtype or its name")] = None
    preset: str | None = None
    model_options: dict[str, Any] | None = None
    fast: bool = False
    sampler: str | None = None
    attention: Annotated[Any, _of(str | AttentionBackend | None, "a backend or its name")] = None
    attention_options: dict[str, Any] | None = None
    kernels: Annotated[Literal["auto", "triton", "torch"], _among("auto", "triton", "torch")] = "auto"
    cache: Annotated[Any, _of(str | StepCache | None, "a step cache or its name")] = None
    cache_options: dict[str, Any] | None = None
    teacache: Annotated[bool | dict[str, Any] | None, pydantic.Field(union_mode="left_to_right")] = False
    quantize: Annotated[Any, _of(str | Transform | None, "a quantiser or its name")] = None
    quantize_options: dict[str, Any] | None = None
    transforms: Annotated[list[str | Transform] | Mapping[str, Any], _Several] = []
    stages: Annotated[list[str | Stage] | Mapping[str, Any], _Several] = []
    validators: bool | dict[str, bool | dict[str, Any]] = True
    lora: Annotated[tuple[Lora, ...], pydantic.PlainValidator(parse_loras)] = ()
    allow_unmatched: bool = False
    transformer: _File = None
    transformer_2: _File = None
    text_encoder: _File = None
    text_encoder_2: _File = None
    image_encoder: _File = None
    vae: _File = None
    audio_vae: _File = None
    models_dir: Annotated[str | Path | None, _of(str | os.PathLike | None, "a folder's name")] = None
    decoder: Annotated[_File, BeforeValidator(lambda file: None if file == "none" else file)] = None
    max_memory: Annotated[int | None, BeforeValidator(lambda size: None if size is None else parse_size(size))] = None
    placement: Annotated[str, _among("auto", "resident", "turns", "streamed", "sharded")] = "auto"
    num_gpus: PositiveInt | None = None
    sp_size: PositiveInt | None = None
    tp_size: TensorRanks = None
    dp_size: PositiveInt = 1

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.teacache not in (False, None) and (self.cache or self.cache_options):
            raise ValueError("teacache is short for cache=teacache and its options, so give only one of them")
        if unowned := [
            name for name in ("cache", "quantize") if getattr(self, f"{name}_options") and not getattr(self, name)
        ]:
            raise ValueError(f"{unowned[0]} has options, but names nothing to take them")
        if self.quantize == "none" and self.quantize_options:
            raise ValueError("quantize has options, but is none")
        return self

    @property
    def quantiser(self) -> Any:
        """`quantize="none"` names no quantiser, and keeps `fast` from choosing one."""
        return None if self.quantize == "none" else self.quantize
