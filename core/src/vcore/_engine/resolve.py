"""Turns a pipeline's options into its components. It reads configuration files, and no weights."""

import functools
import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from vcore._engine.defaults import Defaults
from vcore._engine.options import LoadOptions
from vcore._engine.registry import describe, make, name_of, registry
from vcore._engine.stored import Stored, read_stored
from vcore.attention import AttentionBackend, Case
from vcore.checkpoint import Checkpoint
from vcore.dense import DenseOptions
from vcore.errors import CheckFailed, VcoreError, suggest
from vcore.model import Model, Preset
from vcore.parallel import world_size
from vcore.parallel.dims import ParallelDims
from vcore.request import Request
from vcore.runtime import Runtime, triton_obstacle
from vcore.sampling import StepCache
from vcore.stage import Stage, check_wiring, unwrapped
from vcore.transform import Transform
from vcore.validator import Validator

log = logging.getLogger("vcore")


@dataclass(frozen=True)
class Components:
    """`added` holds the user's stages, and `transforms` any quantiser last, both by name."""

    options: LoadOptions
    runtime: Runtime
    family: str
    model: Model
    stored: Stored
    defaults: Defaults
    attention: str
    backend: AttentionBackend
    cache: StepCache | None
    transforms: Mapping[str, Transform]
    stages: Sequence[Stage]
    added: Mapping[str, Stage]
    validators: Sequence[Validator]

    @property
    def samples(self) -> bool:
        return any(stage.samples for stage in self.stages)

    def case(self, request: Request) -> Case:
        return Case(self.model.geometry(request), self.runtime.device, self.runtime.dtype, request.num_inference_steps)

    def ranks(self, branches: bool) -> ParallelDims:
        own = self.options
        sizes = own.num_gpus or world_size(), own.dp_size, own.sp_size
        return ParallelDims.choose(*sizes, self.runtime.device.type, branches, own.tp_size or 1)

    def per_request(self, kind: str, request: Request) -> Any:
        """A fresh "sampler" or "guidance"."""
        choice = getattr(request, kind) or "cfg"
        if isinstance(choice, str) and choice[:1].isdigit() and kind == "guidance":
            raise VcoreError(f"guidance names a method, such as cfg or apg. For {choice}, use guidance_scale")
        return make(kind, choice, getattr(request, f"{kind}_options")).for_request(request, self.model)


def resolve(options: LoadOptions, checkpoint: Checkpoint, runtime: Runtime, seeds: random.Random) -> Components:
    if options.kernels == "triton" and (obstacle := triton_obstacle(runtime.device)):
        raise VcoreError(f"the Triton kernels cannot run: {obstacle}")
    transforms, validators = _transforms(options, runtime), _validators(options.validators)
    stored, own = read_stored(checkpoint, options.lora), {**checkpoint.layout.options, **(options.model_options or {})}
    family, model = _model(checkpoint, own, [*(layer.get("sampler") for layer in stored.layers), options.sampler])
    preset = Defaults.choose_preset(model, options.preset)[0]
    attention, backend = _backend(options, model, preset, stored)
    model.use_attention(backend)
    stages, added = model.stages(), dict(_named("stage", options.stages))
    decoder = [make("stage", "decoder", {"file": options.decoder})] if options.decoder is not None else []
    for stage in (*decoder, *added.values()):
        stages = stage.place(stages)
    check_wiring(stages)
    defaults = _defaults(options, model, _request_type(model, stages), stored, seeds)
    if problems := [problem for stage in decoder for problem in stage.check(defaults.typical(), model)]:
        raise CheckFailed(problems)
    cache = _cache(options, model, preset, stored)
    return Components(
        options,
        runtime,
        family,
        model,
        stored,
        defaults,
        attention,
        backend,
        cache,
        transforms,
        stages,
        added,
        validators,
    )


def _defaults(
    options: LoadOptions, model: Model, kind: type[Request], stored: Stored, seeds: random.Random
) -> Defaults:
    samplers = [(options.model_options or {}).get("sampler"), options.sampler]
    return Defaults(model, kind, stored.layers, options.preset, samplers, seeds)


def defaults_under(components: Components, stored: Stored, seeds: random.Random) -> Defaults:
    """For a request whose own LoRAs say what they were trained for. They cannot change the backend."""
    options, model, old = components.options, components.model, components.stored
    if stored == old:
        return components.defaults
    if (stored.attention, stored.attention_options) != (old.attention, old.attention_options):
        name, backend = _backend(options, model, components.defaults.preset, stored)
        if (name, backend.options) != (components.attention, components.backend.options):
            raise VcoreError(
                f"the LoRA was trained for the attention {name} with its own options, which one request cannot "
                "change. Load it with the model, or choose the attention when loading"
            )
    return _defaults(options, model, components.defaults.request_type, stored, seeds)


def _named(kind: str, choices: Sequence[Any] | Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """A name that comes again gets a number, as in `blur#2`, and may be given with it."""
    names = [name_of(kind, choice).partition("#")[0] for choice in choices]
    for place, (name, choice) in enumerate(zip(names, choices, strict=True)):
        count = names[: place + 1].count(name)
        options = choices[choice] if isinstance(choices, Mapping) else None
        component = make(kind, name if isinstance(choice, str) else choice, options)
        yield (f"{name}#{count}" if count > 1 else name), component


def _transforms(options: LoadOptions, runtime: Runtime) -> dict[str, Transform]:
    transforms = dict(_named("transform", options.transforms))
    if options.quantiser:
        name = name_of("transform", options.quantize)
        transforms[name] = make("transform", options.quantize, options.quantize_options)
    for name, transform in transforms.items():
        if options.placement == "sharded" and not transform.shardable:
            raise VcoreError(f"weights under {name} cannot be sharded. Choose another placement")
        if (options.tp_size or 1) > 1 and not transform.shardable:
            raise VcoreError(f"weights under {name} cannot be split over ranks, so leave out tp_size")
        if why := transform.unsupported(runtime):
            raise VcoreError(f"{name} cannot run: {why}")
    return transforms


def _model(checkpoint: Checkpoint, options: Mapping[str, Any], samplers: Sequence[Any]) -> tuple[str, Model]:
    """The one installed model that recognises a checkpoint. It is told the last of `samplers` that it has."""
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
        installed = [f"{name} ({claims[0][1].summary})" for name, claims in registry().claims("model").items()]
        advice.append(f"Installed models: {', '.join(installed)}." if installed else "")
        message = f"no installed plugin recognises {checkpoint.name}, a {pipeline}. {' '.join(filter(None, advice))}"
        raise VcoreError(message.strip())
    [(name, kind)] = found.items()
    if field := kind.options_type.model_fields.get("sampler"):
        kinds = {name for part in (field.annotation, *get_args(field.annotation)) for name in get_args(part)}
        if known := [name for name in samplers if isinstance(name, str) and name in kinds]:
            options = {"sampler": known[-1], **options}
    return name, kind(checkpoint, kind.options_type.parse(options, f"the model {name}"))


def _backend(options: LoadOptions, model: Model, preset: Preset, stored: Stored) -> tuple[str, AttentionBackend]:
    """The options given outrank those of vcore.json, and those the preset's."""
    needed = model.required_attention()
    choice = options.attention or needed or stored.attention or model.checkpoint_attention() or "dense"
    if not isinstance(choice, str):
        return name_of("attention backend", choice), make("attention backend", choice, options.attention_options)
    own = stored.attention_options if choice == stored.attention else {}
    kind = registry().load("attention backend", choice)
    if options.kernels == "torch" and issubclass(kind.options_type, DenseOptions):
        own = {**own, "kernel": "torch"}
    values = {**preset.attention_options.get(choice, {}), **own, **(options.attention_options or {})}
    return choice, make("attention backend", choice, values)


def _cache(options: LoadOptions, model: Model, preset: Preset, stored: Stored) -> StepCache | None:
    choice, given = options.cache, options.cache_options
    if options.teacache not in (False, None):
        choice, given = "teacache", options.teacache if isinstance(options.teacache, dict) else None
    if not isinstance(choice, str):
        return make("step cache", choice, given)
    published = (
        [stored.cache_options[choice]] if choice in stored.cache_options else preset.cache_options.get(choice, ())
    )
    return registry().load("step cache", choice).configure(given or {}, published, model.cache_signals)


def _request_type(model: Model, stages: Sequence[Stage]) -> type[Request]:
    kinds = dict.fromkeys([model.request_type, *(stage.request_type for stage in unwrapped(stages))])
    return _joined(*(kind for kind in kinds if not any(kind in other.__mro__[1:] for other in kinds)))


@functools.cache
def _joined(*kinds: type[Request]) -> type[Request]:
    names = [name for kind in kinds for name in kind.model_fields.keys() - Request.model_fields.keys()]
    if twice := sorted({name for name in names if names.count(name) > 1}):
        raise VcoreError(f"two of this pipeline's stages, or one and the model, both have a setting {twice[0]!r}")
    return kinds[0] if len(kinds) == 1 else type(kinds[0].__name__, kinds, {"__module__": __name__})


def _validators(choice: bool | Mapping[str, bool | Mapping[str, Any]]) -> list[Validator]:
    """Every installed validator that is not switched off."""
    if choice is False:
        return []
    chosen, installed = {} if choice is True else choice, registry().claims("validator")
    if absent := sorted(chosen.keys() - installed):
        raise VcoreError(f"no validator named {absent[0]!r} is installed. {suggest(absent[0], installed)}")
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
