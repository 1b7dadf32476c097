"""What a training config may hold."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import pydantic
from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from vcore.files import user_path
from vcore.memory import parse_size
from vcore.options import Options

VERSION = 1
# What may differ from one step to the next of a resumed run, and acts only on the steps that are taken.
_TRAINING = {
    *("preset", "conditioning", "method_options", "attention", "attention_options", "sparsity_schedule", "roles"),
    *("height", "width", "num_frames", "micro_batch_size", "caption_dropout", "optimizer", "ema"),
    *("compile", "activation_checkpointing"),
    *("image_dropout", "joint_dropout", "quantization_aware", "quantization_options", "repeats", "weights"),
}


def listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _absolute(value: Any) -> Any:
    if value == "":
        raise ValueError("needs a name")
    return user_path(value).absolute() if isinstance(value, str | Path) else value


def _switch(value: Any) -> Any:
    """`ema: true` takes the defaults, and `ema: false` is off."""
    return {"true": {}, "false": None}.get(str(value).lower(), value)


def _findable(model: str) -> str:
    """A path by its full name, so that the resolved config holds anywhere. A lone word may be a registered name."""
    named = os.sep in model or model.lower().endswith((".safetensors", ".gguf"))
    return str(folder.absolute()) if named and os.path.exists(folder := user_path(model)) else model  # noqa: PTH110


Switch = pydantic.BeforeValidator(_switch)
ModelName = Annotated[str, pydantic.AfterValidator(_findable)]
Place = Annotated[Path, pydantic.BeforeValidator(_absolute)]
Texts = Annotated[list[str], pydantic.BeforeValidator(listed)]
Places = Annotated[list[Place], pydantic.BeforeValidator(listed)]
BySet = Annotated[list[Annotated[float, Field(gt=0, le=1e6)]], pydantic.BeforeValidator(listed)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Optimizer(Options):
    """AdamW, with moments of `bits` bits. A `clip` of 0 means none. The schedule ends at `final_lr_ratio` times `lr`.

    With `lr_per`, the rate is multiplied by a step's samples over all ranks, or by their latent frames or views.
    """

    lr: PositiveFloat = 1e-5
    lr_per: Literal["step", "sample", "frame"] = "step"
    bits: Annotated[Literal[8, 32], pydantic.BeforeValidator(lambda x: {"8": 8, "32": 32}.get(str(x), x))] = 32
    betas: tuple[Share, Share] = (0.9, 0.999)
    eps: PositiveFloat = 1e-8
    weight_decay: float = Field(default=0.01, ge=0)
    clip: float = Field(default=1.0, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    warmup_steps: NonNegativeInt = 0
    final_lr_ratio: float = Field(default=0.0, ge=0, le=1)

    @pydantic.model_validator(mode="after")
    def _all_apply(self) -> Self:
        if self.final_lr_ratio and self.schedule == "constant":
            raise ValueError("final_lr_ratio goes with the schedule linear or cosine")
        return self


class Lora(Options):
    """`alpha` is the rank by default. `targets` are ends of diffusers' layer names; by default all in the blocks.

    `start` names LoRAs to go on from. Their layers are all trained, and keep their own ranks.
    """

    rank: int = Field(default=32, gt=0, le=4096)
    alpha: PositiveFloat | None = None
    targets: Texts = []
    start: Annotated[list[ModelName], pydantic.BeforeValidator(listed)] = []


class RoleConfig(Options):
    """What differs from the run's settings for one role. `optimizer` holds only the options that differ."""

    model: ModelName | None = None
    attention: str | None = None
    attention_options: dict[str, Any] = {}
    optimizer: dict[str, Any] = {}


class EMA(Options):
    decay: Share = 0.99
    start: NonNegativeInt = 0


class SparsitySchedule(Options):
    """Sparsity starts at 0, and rises by `rate` every `interval` steps until it is the backend's own."""

    rate: float = Field(default=0.03, gt=0, le=1)
    interval: PositiveInt = 30


class Checkpoints(Options):
    """One is also saved at the end, unless `every` is 0."""

    every: NonNegativeInt = 500
    keep: PositiveInt = 2


class HeldOut(Options):
    """`rows` of the run's data, by default a tenth and at most 4, or other `data`. Each meets `draws` fixed noises."""

    rows: PositiveInt | None = None
    data: Places = []
    draws: int = Field(default=8, gt=0, le=1000)
    every: PositiveInt | None = None

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.rows and self.data:
            raise ValueError("takes rows or data, not both")
        return self


class Validation(Options):
    """Videos at the end, and `every` so many steps. `settings` are those of `generate`.

    So many `captions` of the data join the prompts. A LoRA's are made `at_start` and at each checkpoint by default.
    """

    file: Place | None = None
    prompts: Texts = []
    captions: int = Field(default=0, ge=0, le=1000)
    every: PositiveInt | None = None
    at_start: bool | None = None
    keep_exports: bool = False
    settings: dict[str, Any] = {}

    @pydantic.model_validator(mode="after")
    def _has_prompts(self) -> Self:
        if not self.file and not self.prompts and not self.captions:
            raise ValueError("needs a file or prompts, or a number of the data's captions")
        return self


class Config(Options):
    model_config = pydantic.ConfigDict(protected_namespaces=())

    model: ModelName
    method: str
    data: Annotated[Places, Field(min_length=1)]
    output: Place
    steps: int = Field(default=0, gt=0, lt=10**9)
    epochs: float | None = Field(default=None, gt=0, lt=10**9)
    seed: NonNegativeInt = 0
    resume: Literal["latest"] | Place | None = Field(default=None, union_mode="left_to_right")
    overwrite: bool = False

    transformer: Place | None = None
    transformer_2: Place | None = None
    preset: str | None = None
    model_options: dict[str, Any] = {}
    conditioning: dict[str, Any] = {}
    expert: PositiveInt | None = None
    method_options: dict[str, Any] = {}
    attention: str | None = None
    attention_options: dict[str, Any] = {}
    sparsity_schedule: Annotated[SparsitySchedule | None, Switch] = None
    lora: Annotated[Lora | None, Switch] = None
    roles: dict[str, RoleConfig] = {}
    quantization_aware: str | None = None
    quantization_options: dict[str, Any] = {}

    height: PositiveInt | None = None
    width: PositiveInt | None = None
    num_frames: PositiveInt | None = None
    repeats: BySet = []
    weights: BySet = []
    trigger: Annotated[str, pydantic.StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    batch_size: int = Field(default=1, gt=0, le=65536)
    micro_batch_size: int | None = Field(default=None, gt=0, le=65536)
    caption_dropout: float = Field(default=0.0, ge=0, le=1)
    image_dropout: float = Field(default=0.0, ge=0, le=1)
    joint_dropout: float = Field(default=0.0, ge=0, le=1)
    optimizer: Optimizer = Optimizer()
    ema: Annotated[EMA | None, Switch] = None

    device: str | None = None
    dtype: Literal["bfloat16", "float32"] | None = None
    num_gpus: PositiveInt | None = None
    sp_size: PositiveInt | None = None
    shard_size: PositiveInt | None = None
    tp_size: PositiveInt | None = None
    compile: bool | None = None
    activation_checkpointing: Literal["auto", "none", "selective", "full", "offload"] = "auto"
    max_memory: float | str | None = None
    quantize_base: str | None = None
    streamed_blocks: NonNegativeInt | None = None

    checkpoints: Checkpoints = Checkpoints()
    held_out: Annotated[HeldOut | None, Switch] = None
    validation: Annotated[Validation | None, Switch] = None
    preview_every: PositiveInt | None = None
    check_latents: NonNegativeInt = 0
    tensorboard: bool = False
    wandb_project: str | None = None
    export: Literal["full", "lora"] | None = None
    export_dtype: Literal["bfloat16", "float32"] | None = None

    @pydantic.model_validator(mode="after")
    def _consistent(self) -> Self:
        if bool(self.steps) == bool(self.epochs):
            raise ValueError("takes steps or epochs, not both" if self.steps else "steps is required, or epochs")
        if self.repeats and self.weights:
            raise ValueError("takes repeats or weights, not both")
        if (given := len(self.repeats or self.weights)) not in (0, len(self.data)):
            raise ValueError(f"repeats and weights take a number for each of the {len(self.data)} sets, not {given}")
        if self.ema and self.ema.start >= self.steps > 0:
            raise ValueError(f"ema.start ({self.ema.start}) must come before the last step")
        if round(self.caption_dropout + self.image_dropout + self.joint_dropout, 9) > 1:
            raise ValueError("caption_dropout, image_dropout and joint_dropout must add up to 1 at most")
        if self.quantization_options and not self.quantization_aware:
            raise ValueError("quantization_options go with quantization_aware")
        return self

    @pydantic.model_validator(mode="after")
    def _suits_a_frozen_base(self) -> Self:
        small = [name for name in ("quantize_base", "streamed_blocks") if getattr(self, name)]
        if not self.lora and (small or self.export == "lora"):
            raise ValueError(f"{small[0] if small else 'export=lora'} goes with lora")
        if small and (self.activation_checkpointing == "none" or self.shard_size):
            raise ValueError(f"{small[0]} does not go with activation_checkpointing=none or shard_size")
        if self.quantize_base and self.export == "full":
            raise ValueError("a run with quantize_base exports its LoRA alone, so leave out export")
        if self.export_dtype and (self.quantize_base or self.export == "lora"):
            raise ValueError("a LoRA is exported in float32, so leave out export_dtype")
        return self

    @property
    def memory_cap(self) -> int | None:
        return None if self.max_memory is None else parse_size(self.max_memory)

    @property
    def all_data(self) -> list[Path]:
        return [*self.data, *(self.held_out.data if self.held_out else ())]

    def changed(self, **values: Any) -> Self:
        return self.parse({**self.model_dump(exclude_unset=True), **values}, "the config")

    @property
    def size(self) -> dict[str, int]:
        return {name: value for name in ("height", "width", "num_frames") if (value := getattr(self, name))}

    def training_settings(self) -> dict[str, Any]:
        """Without the roles' models, which are known by their fingerprints and may move."""
        values = self.model_dump(mode="json", include=_TRAINING, exclude={"roles": {"__all__": {"model"}}})
        usual = RoleConfig().model_dump(exclude={"model"})
        return {**values, "roles": {name: role for name, role in values["roles"].items() if role != usual}}

    def with_training_settings(self, settings: Mapping[str, Any]) -> Self:
        values = {**self.model_dump(), **settings}
        models = {name: role.model for name, role in self.roles.items() if role.model}
        values["roles"] = {
            name: {**settings["roles"].get(name, {}), "model": models.get(name)} for name in settings["roles"] | models
        }
        if ema := values["ema"]:  # The run may end before the average was to start.
            values["ema"] = {**ema, "start": min(ema["start"], self.steps - 1)}
        return self.parse(values, "the checkpoint's settings")

    def optimizer_of(self, role: str) -> Optimizer:
        own = self.roles.get(role, RoleConfig()).optimizer
        return Optimizer.parse({**self.optimizer.model_dump(), **own}, f"roles.{role}.optimizer")
