"""From a folder of clips to a run: settings for want of a config, sizes that fit, and preparing the data."""

import hashlib
import importlib.util
import inspect
import json
import logging
import math
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from vcore.commands import say
from vcore.errors import VcoreError
from vcore.files import atomic_write
from vcore.parallel.groups import Group
from vcore.pipeline import Pipeline
from vcore.training import make_method
from vcore_train.config import Config
from vcore_train.config_file import load_config
from vcore_train.data.manifest import MANIFEST
from vcore_train.fitting import Needs, Room
from vcore_train.output import Output
from vcore_train.prepare import command, run
from vcore_train.prepare.layouts import list_inputs
from vcore_train.ranks import Sizes
from vcore_train.roles import RoleModel, role_models

log = logging.getLogger("vcore")

_ANY = {"method": "finetune", "steps": "2000", "checkpoints": {"every": "250"}, "validation": {"captions": "2"}}
_FOR_A_LORA = {"optimizer": {"lr": "1e-4", "warmup_steps": "20"}}
# A LoRA carries over to other sizes, and a step's time grows faster than its pixels.
_MOST_AREA, _LEAST_FRAMES, _SAMPLE_STEPS = 480 * 832, 33, 20
_SIZE = ("height", "width", "num_frames")


def load(file: Path | None, overrides: Sequence[str], flags: Mapping[str, Any]) -> tuple[Config, bool]:
    """The config, and whether its sizes are still to be picked. A run without a file resumes as it was resolved."""
    if file:
        return load_config(file, overrides, flags), False
    if not flags.keys() & {"data", "model", "output"} and not overrides:
        raise VcoreError("name a config, or give --data, -m and -o")
    config = load_config(None, overrides, flags, _ANY)
    if config.resume and (resolved := Output(config).config).is_file():
        return load_config(resolved, overrides, flags), False
    return load_config(None, overrides, flags, _ANY | (_FOR_A_LORA if config.lora else {})), True


def _is_raw(path: Path) -> bool:
    """Whether it is for `vcore prepare` to read."""
    if not path.is_dir():
        return path.suffix.lower() in (".txt", ".csv", ".json", ".jsonl", ".toml")
    return not any(name == MANIFEST or name.lower().endswith(".parquet") for name in _names_under(path))


def _names_under(folder: Path) -> Iterator[str]:
    """Linked folders count at the top, where people gather their sets."""
    for top in (folder, *(entry for entry in folder.glob("*") if entry.is_symlink())):
        yield from (name for _, _, names in os.walk(top) for name in names)


def _raw_sources(config: Config) -> list[Path]:
    raw = list(dict.fromkeys(filter(_is_raw, config.all_data)))
    for source in raw:
        if config.output.resolve().is_relative_to(source.resolve()):
            raise VcoreError(
                f"the output {config.output} is within {source}, where a later run would take its files for data. "
                "Choose an output outside the clips' folder"
            )
    return raw


def _check_output(config: Config) -> None:
    """Before any clip is encoded."""
    (output := Output(config)).recover()
    output.check([], [])


def _sizes(pipe: Pipeline, given: Mapping[str, int]) -> Iterator[dict[str, int]]:
    """The largest first: clips get shorter, then smaller, and then shorter again."""
    usual, rule = pipe.defaults(**given), pipe.model.size_rule
    area, length = min(usual.height * usual.width, _MOST_AREA), min(usual.num_frames, _LEAST_FRAMES)
    shorter = [(area, frames) for frames in range(usual.num_frames, length, -16)]
    smaller = [(area * tenths // 10, length) for tenths in (10, 7, 5, 3)]
    for pixels, frames in (*shorter, *smaller, (smaller[-1][0], length // 2)):
        sides = dict(zip(_SIZE, rule.fit(pixels, usual.width / usual.height), strict=False))
        sides = {name: getattr(usual, name) for name in sides} if given.keys() & sides else sides
        yield {**sides, "num_frames": given.get("num_frames") or rule.nearest_frames(frames)}


def _roles(config: Config) -> list[RoleModel]:
    roles = list(role_models(make_method(config.method, config.method_options), config).values())
    for role in roles:
        role.check_files()
    return roles


def _fitting(config: Config, lead: RoleModel, ranks: int) -> Config:
    """The largest clips that fit. Where the host cannot hold the exact base, shorter clips come before low bits."""
    pipe, sizes = lead.pipe, Sizes.choose(config, ranks)
    room, configs = Room.of(pipe.runtime.device, config), [config]
    fixed = config.model_fields_set & {"quantize_base", "export_dtype", "tp_size", "shard_size"}
    if config.export == "lora" and config.activation_checkpointing != "none" and not fixed and _has_int8():
        configs.append(config.changed(quantize_base="int8"))
    needs = [Needs(_roles(own), own, sizes) for own in configs]
    tried = [(size, pipe.model.latent_shape(pipe.defaults(**size))[1:]) for size in _sizes(pipe, config.size)]
    for size, shape in tried:
        if size["height"] == tried[0][0]["height"] and needs[0].fits(shape, room):
            return config.changed(**size)
    for size, shape in tried:
        for own, need in zip(configs, needs, strict=True):
            if need.fits(shape, room) and needs[0].fits(shape, Room(room.device, math.inf)):
                return own.changed(**size)
    return configs[-1].changed(**tried[-1][0])


def _has_int8() -> bool:
    return importlib.util.find_spec("vcore_quant") is not None


def fitted(config: Config, ranks: int) -> Config:
    """With what the command line leaves open."""
    raw = _raw_sources(config)
    if not config.resume:
        _check_output(config)
    given, picks = config.model_fields_set, dict[str, Any]()
    lead = next(role for role in _roles(config) if role.exported)
    usual = lead.pipe.defaults()
    if config.lora and not given & {"export", "export_dtype"}:
        picks["export"] = "lora"
    if "held_out" not in given and config.method == "finetune":
        picks["held_out"] = {}
    few_steps = getattr(usual, "timesteps", None) or usual.sigmas
    if (videos := config.validation) and config.method == "finetune" and not few_steps:
        settings = {"num_inference_steps": min(usual.num_inference_steps, _SAMPLE_STEPS), **videos.settings}
        picks["validation"] = {**videos.model_dump(), "settings": settings}
    config = config.changed(**picks)
    if raw and not lead.model.asset_suffixes:
        config = _fitting(config, lead, ranks)
        low_bits = f", on a base in {config.quantize_base}" if config.quantize_base else ""
        say(f"training on clips of up to {config.num_frames} x {config.height} x {config.width}{low_bits}")
    return config


def unprepared(config: Config) -> str | None:
    """What a dry run can tell, if some of the data has yet to be prepared."""
    if not (raw := _raw_sources(config)):
        return None
    counts = {str(path): sum(not x.problem for x in list_inputs(path, config.trigger or "")) for path in raw}
    return json.dumps({"config": config.model_dump(mode="json"), "inputs_to_prepare": counts}, indent=2)


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:6]


def _prepare(config: Config, source: Path, world: Group) -> Path:
    """Other settings make another set, so that a run which is to be replaced keeps its own."""
    name, resolved = f"{source.stem[:40]}-{_digest(str(source))}", Output(config).config
    for earlier in load_config(resolved).all_data if config.resume and resolved.is_file() else ():
        if earlier.name.startswith(name):
            return earlier
    settings = config.model_dump(include={"model", "preset", "dtype", "trigger", *_SIZE})
    settings["model_option"] = [f"{option}={value}" for option, value in config.model_options.items()]
    folder = config.output / "data" / f"{name}-{_digest(settings)}"
    given = {name: x.default for name, x in inspect.signature(command.prepare).parameters.items()}
    given |= {**settings, "source": source, "output": folder, "device": config.device, "overwrite": True}
    # The size is that of a clip in the usual aspect, and others keep their own.
    given |= {"buckets": True} if config.height else {}
    with redirect_stdout(sys.stderr):  # The command prints the export's name alone.
        run.run(given, world)
    world.collect(None)
    return folder


def _with_pictures(config: Config, raw: Sequence[Path]) -> Any:
    """A model that needs a picture gets its samples' from the clips."""
    assert config.validation
    inputs = [x for path in raw for x in list_inputs(path, config.trigger or "") if x.file and not x.problem]
    rows = [{"caption": x.caption, "video_path": str(x.file)} for x in inputs[: config.validation.captions]]
    if not rows or config.validation.file:
        log.warning("this model needs a picture for each sample, so only those of a validation.file are made")
        return config.validation.file and {**config.validation.model_dump(), "captions": 0}
    with atomic_write(file := config.output / f"data/samples-{_digest(rows)}.json", overwrite=True) as partial:
        partial.write_text(json.dumps({"data": rows}, indent=2))
    return {**config.validation.model_dump(), "captions": 0, "file": file}


def prepared(config: Config, world: Group) -> Config:
    """Any clips are encoded into the output's folder, at the config's size."""
    raw, changes = _raw_sources(config), dict[str, Any]()
    if raw and not config.resume:
        world.by_first(lambda: _check_output(config))
    if sets := {path: _prepare(config, path, world) for path in raw}:
        changes["data"] = [sets.get(path, path) for path in config.data]
        changes |= dict.fromkeys(_SIZE) if make_method(config.method, config.method_options).needs_clips else {}
        if held := config.held_out:
            changes["held_out"] = {**held.model_dump(), "data": [sets.get(path, path) for path in held.data]}
    if config.validation and config.validation.captions:
        base = Pipeline(config.model, preset=config.preset, device=config.device, num_gpus=1)
        if base.model.takes_image == "always":
            changes["validation"] = world.by_first(lambda: _with_pictures(config, raw))
    return config.changed(**changes) if changes else config
