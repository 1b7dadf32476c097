"""The model, backend and LoRA that fill each of a method's roles, checked without loading weights."""

import copy
import dataclasses
import functools
import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import cast

import torch

from vcore.attention import AttentionBackend, Case, SelfAttention
from vcore.errors import VcoreError
from vcore.lora.changes import changes_to
from vcore.memory import packer
from vcore.parts import Weights
from vcore.pipeline import Pipeline
from vcore.request import Request
from vcore.runtime import triton_obstacle
from vcore.training import Role, StepwiseBackend, Task, TrainingMethod
from vcore.transform import Change, Transform
from vcore_train.adapter import Factors, choose_targets, starting_factors
from vcore_train.aware import Aware
from vcore_train.config import Config, RoleConfig
from vcore_train.encoders import built_parts

# Compiling takes about a minute, which a smaller model or a shorter run would not repay.
_LEAST_PARAMETERS_TO_COMPILE, _LEAST_STEPS_TO_COMPILE = 100_000_000, 50
_OF_THE_MODEL = ("preset", "model_options", "transformer", "transformer_2")


class RoleModel:
    """One DiT of a role. `part` is on the meta device, and has the backend's weights if the checkpoint does.

    `expert` counts from 1, and is None if the model has one DiT. A role's second network is named as in `student_2`.
    """

    def __init__(self, name: str, role: Role, config: Config, later: int = 0) -> None:
        """`later` is how many of the role's experts come before this one."""
        own = config.roles.get(name, RoleConfig())
        attention = own.attention or role.attention or config.attention
        # The config's own attention options are for the exported role, and for others that took its backend.
        if role.exported:
            follows = config.attention in (None, attention)
        else:
            follows = role.attention is None and attention == config.attention
        self.role, self.name = name, f"{name}_{later + 1}" if later else name
        self.trainable, self.exported = role.trainable, role.exported
        self._fixed = role.exported and role.attention is not None
        if self._fixed and not follows:
            raise VcoreError(f"the {name} of {config.method} has the attention {attention}, so leave out `attention`")
        self.pipe = Pipeline(
            own.model or config.model,
            device=config.device,
            dtype=config.dtype,
            num_gpus=1,
            attention=attention,
            attention_options={**(config.attention_options if follows else {}), **own.attention_options},
            **({} if own.model else {name: getattr(config, name) for name in _OF_THE_MODEL}),
        )
        self.attention, self.backend = self.pipe.attention
        if isinstance(self.backend, StepwiseBackend):
            self.backend = self.backend.for_training()
        self.model = self.pipe.model.trainable(config.conditioning)
        self.schedule = config.sparsity_schedule if role.exported else None
        if self.schedule and not isinstance(getattr(self.backend.options, "sparsity", None), float):
            raise VcoreError(f"sparsity_schedule needs a backend with a sparsity, such as vsa, not {self.attention}")
        if own.optimizer and not role.trainable:
            raise VcoreError(f"the {name} is not trained, so it takes no optimizer")
        self.optimizer = config.optimizer_of(name)

        parts = built_parts(self.model, self.pipe.runtime)
        if role.part and role.part not in parts:
            raise VcoreError(f"the method {config.method} trains the part {role.part}, which this model lacks")
        experts = [(role.part, (0.0, 1000.0))] if role.part else list(self.model.experts().items())
        if (number := config.expert or later + 1) > len(experts):
            raise VcoreError(f"expert must say which of the model's {len(experts)} DiTs to train, counting from 1")
        (dit, self.timesteps), self.expert = experts[number - 1], number if len(experts) > 1 else None
        self.part = cast(Weights, parts[dit])
        self.targets = choose_targets(self.part, config.lora) if config.lora and role.trainable else []
        self.in_full, self._config = role.trainable and not config.lora, config
        self._large = sum(x.numel() for x in self.part.module.parameters()) >= _LEAST_PARAMETERS_TO_COMPILE
        self.start_factors: dict[str, Factors] = {}
        self.start_changes: list[Change] = []
        if config.lora and config.lora.start and role.exported:
            self._start_from(config.lora.start, [name for name, _ in experts], dit)
        self.aware = Aware(self.part, config) if config.quantization_aware and role.exported else None

    def _start_from(self, loras: list[str], dits: list[str], own: str) -> None:
        """`start_changes` are to the weights that train in full beside the LoRA. All others must be factors."""
        parts = [cast(Weights, x) for x in map(built_parts(self.model, self.pipe.runtime).__getitem__, dits)]
        patterns = {*self.model.trained_beside_lora}
        for name, layer in (found for part in parts for found in list(part.module.named_modules())):
            if isinstance(layer, SelfAttention):
                patterns.add(f"{name}.*")
                with torch.device("meta"):
                    layer.weights = self.backend.layer_weights(layer.heads, layer.head_dim)
        factored: list[Change] = []
        for change in changes_to(parts, loras)[dits.index(own)]:
            (self.start_changes if any(fnmatchcase(change.name, x) for x in patterns) else factored).append(change)
        self.start_factors = starting_factors(self.part, factored)
        trained = {piece.stored for piece in self.targets} | self.start_factors.keys()
        pieces = self.part.names.pieces(dict(self.part.module.named_parameters()))
        self.targets = [piece for piece in pieces if piece.stored in trained]

    @property
    def compiles(self) -> bool:
        config, device = self._config, self.pipe.runtime.device
        if config.compile is not None:
            return config.compile
        long = bool(config.epochs) or config.steps >= _LEAST_STEPS_TO_COMPILE
        return device.type == "cuda" and self._large and long and not triton_obstacle(device)

    @property
    def start_digest(self) -> str | None:
        """Of the values that the LoRA starts from, wherever their files lie."""
        tensors = [*itertools.chain(*self.start_factors.values()), *(x.up for x in self.start_changes)]
        digest = hashlib.sha256()
        for tensor in tensors:
            digest.update(tensor.float().contiguous().numpy().data)
        return digest.hexdigest() if tensors else None

    @property
    def lora_alone(self) -> bool:
        """Whether the export is the LoRA without its base. Only a folder in diffusers' layout can be taken over."""
        config, checkpoint = self._config, self.pipe.checkpoint
        implied = bool(config.lora and (config.quantize_base or checkpoint.layout.configs or checkpoint.file))
        return config.export == "lora" if config.export else implied

    @functools.cached_property
    def base(self) -> tuple[object, ...]:
        """Equal for roles whose DiTs load alike, once their files have been checked."""
        checkpoint, part = self.pipe.checkpoint, self.part
        files = frozenset(tensor.path.resolve() for tensor in part.stored(checkpoint).values())
        shapes = tuple((name, x.shape) for name, x in part.module.named_parameters())
        return files, type(part.module), shapes, repr(getattr(part.module, "config", None))

    @functools.cached_property
    def packers(self) -> list[Transform]:
        """What holds a frozen DiT in low bits: those of its file, unless it is to be exported, or a quantiser's."""
        config, part, found = self._config, self.part, list[Transform]()
        whole = config.activation_checkpointing == "none" or (config.tp_size or 1) > 1 or config.shard_size
        if self.lora_alone and not whole and not part.finish and type(part).load is Weights.load:
            stored = part.stored(self.pipe.checkpoint)
            kept = (x.packing.keep(part, stored, (), self.pipe.runtime) for x in stored.values() if x.packing)
            found += itertools.islice(filter(None, kept), 1)
        return [*found, packer(config.quantize_base)] if config.quantize_base else found

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Loading fills `part` in. Afterwards it is on the meta device again, so that only a trainer holds weights."""
        blank = copy.deepcopy(self.part)
        yield
        self.part = blank
        vars(self).pop("packers", None)

    def check_files(self) -> None:
        """Fetch the DiT's files, and see that they fit."""
        checkpoint, part = self.pipe.checkpoint, self.part
        checkpoint.fetch(part.files(checkpoint))
        layers = {name: x for name, x in part.module.named_modules() if isinstance(x, SelfAttention)}
        trained_for = self.pipe.model.checkpoint_attention()
        if trained_for not in (None, self.attention):
            setting = "attention" if self.exported else f"roles.{self.role}.attention"
            advice = "Start from another model" if self._fixed else f"Set {setting} to it"
            raise VcoreError(f"{checkpoint.name} is for {trained_for}, not {self.attention}. {advice}")
        for layer in layers.values():
            layer.weights = self.backend.layer_weights(layer.heads, layer.head_dim)
            layer.to("meta")
        own = {name: p for prefix, layer in layers.items() for name, p in layer.named_parameters(prefix)}
        absent = {piece.stored for piece in part.names.pieces(own)}.isdisjoint(part.stored(checkpoint))
        for layer in layers.values() if absent and (self.trainable or self.backend.without_weights) else ():
            layer.weights = None
        part.check(checkpoint)

    def case(
        self, shape: tuple[int, ...], text_length: int | None, needs_grad: bool, segments: tuple[int, ...] = ()
    ) -> Case:
        model, runtime = self.pipe.model, self.pipe.runtime
        geometry = model.geometry(model.request_for((1, *shape), self.pipe.defaults()))
        if text_length is not None:
            geometry = dataclasses.replace(geometry, text_length=text_length, segments=segments or geometry.segments)
        return Case(geometry, runtime.device, runtime.dtype, needs_grad=needs_grad)

    def check_shapes(self, shapes: Iterable[tuple[int, ...]], sp_size: int) -> None:
        for shape in shapes:
            if math.prod((case := self.case(shape, None, self.trainable)).geometry.grid) < sp_size:
                raise VcoreError(f"latents of {list(shape)} have too few tokens for {sp_size} ranks to share")
            if why := self.backend.unsupported(case):
                raise VcoreError(f"the {self.name} cannot use {self.attention} on latents of {list(shape)}: {why}")

    @property
    def final_sparsity(self) -> float:
        return float(self.backend.options.model_dump()["sparsity"])

    def sparsity_at(self, step: int) -> float:
        assert self.schedule
        return min(round(self.schedule.rate * (step // self.schedule.interval), 9), self.final_sparsity)

    def backend_at(self, step: int) -> AttentionBackend:
        if not self.schedule:
            return self.backend
        return type(self.backend)(self.backend.options.model_copy(update={"sparsity": self.sparsity_at(step)}))


def _experts(name: str, role: Role, method: TrainingMethod, config: Config) -> list[RoleModel]:
    first = RoleModel(name, role, config)
    if first.model.stream_columns and not method.takes_streams:
        raise VcoreError(f"the method {config.method} trains video alone, and this model also makes sound")
    if (count := 1 if config.expert or role.part else len(first.model.experts())) > 1 and not method.takes_experts:
        raise VcoreError(f"expert must say which of the model's {count} DiTs to train, counting from 1")
    return [first, *(RoleModel(name, role, config, later) for later in range(1, count))]


def role_models(method: TrainingMethod, config: Config) -> dict[str, RoleModel]:
    """By the names of their networks, in the order of the method's roles."""
    roles, found = method.roles(), dict[str, list[RoleModel]]()
    for name in sorted(roles, key=lambda name: not roles[name].exported):  # So that common mistakes get plain errors.
        try:
            found[name] = _experts(name, roles[name], method, config)
        except VcoreError as error:
            if roles[name].exported:
                raise
            raise VcoreError(f"for the {name}, whose settings are under roles.{name}: {error}") from None
    return {model.name: model for name in roles for model in found[name]}


def task_of(models: Mapping[str, RoleModel], defaults: Request) -> Task:
    lead = next(model for model in models.values() if model.exported)
    roles: dict[str, dict[str, tuple[float, float]]] = {}
    for name, model in models.items():
        roles.setdefault(model.role, {})[name] = model.timesteps
    experts, causality = {role: own for role, own in roles.items() if len(own) > 1}, lead.model.causality()
    return Task(
        defaults,
        (0, 1000) if lead.role in experts else lead.timesteps,
        lead.model.timesteps_by_frame,
        causality.blocks if causality else None,
        lead.model.shifts(defaults),
        experts,
        lead.model.renoises,
    )
