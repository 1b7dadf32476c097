"""Everything about a run that can be settled and checked before any weights load."""

import dataclasses
import functools
import json
import logging
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

from vcore.errors import CheckFailed, VcoreError, listing, suggest
from vcore.files import user_path
from vcore.memory import gib, limited, overhead
from vcore.parallel.groups import ALONE, Group
from vcore.pipeline import Pipeline
from vcore.request import Request
from vcore.trainable import LATENT, STATES
from vcore.training import make_method
from vcore_train import export, logs, migration, resuming
from vcore_train.config import Config, Validation
from vcore_train.data.dataset import Dataset
from vcore_train.data.validation import validation_requests
from vcore_train.dropout import check_dropout
from vcore_train.encoders import built_parts
from vcore_train.fitting import Needs, Room
from vcore_train.notices import mention_surprises
from vcore_train.optimiser import check_optimizer
from vcore_train.order import held_out_rows, order_of
from vcore_train.output import Output
from vcore_train.ranks import Ranks, Sizes
from vcore_train.roles import role_models, task_of
from vcore_train.undistilled import undistilled_settings

log = logging.getLogger("vcore")

MEMORY_ADVICE = "try smaller clips, micro_batch_size=1, a LoRA, quantize_base=int8, optimizer.bits=8 or less max_memory"
_SIZE = {"height", "width", "num_frames"}


def _keywords(request: Request) -> dict[str, Any]:
    return {**request.model_dump(), **{name: getattr(request, name) for name in ("lora", *request.inputs())}}


class Job:
    """`exported` are that role's DiTs, and `lead` is the first. `shapes` holds each row's latent shape in training.

    `base_timesteps` are the lead's, if it starts as a few-step student. If it does not end as one, `undistilled`
    holds the settings that take the place of the student's.
    """

    def __init__(self, config: Config, world: Group = ALONE, ranks: int | None = None) -> None:
        """`ranks` is how many the plan is for, if they have not been started."""
        self.output, self.world = Output(config), world
        world.by_first(self.output.recover)
        self.resumed = world.by_first(lambda: self.output.resumed)
        self._settle(config, ranks or world.size)
        if config.epochs:  # Only now are its steps known, and so whether a resumed run has any left.
            config = self.config
            if resuming.as_trained(config, self.resumed) != config:
                self._settle(config, ranks or world.size)
        self._check(config := self.config)
        folders = [role_model.pipe.checkpoint.folder for role_model in self.models.values()]
        if any(folder.resolve() == config.output.resolve() for folder in folders):
            raise VcoreError(f"{config.output} is the model's own folder. Choose another output")
        files = [*self.pipe.checkpoint.single_files.values(), *map(user_path, config.lora.start if config.lora else ())]
        world.by_first(lambda: self.output.check([*folders, *files, *config.all_data], self.export_names))

    def _settle(self, config: Config, ranks: int) -> None:
        """The method, the models and the data."""
        self.config = config = resuming.as_trained(config, self.resumed)
        self.sizes = Sizes.choose(config, ranks)
        self.method = make_method(config.method, config.method_options)
        roles = self.method.roles()
        if unknown := min(config.roles.keys() - roles.keys(), default=None):
            raise VcoreError(f"the method {config.method} has no role named {unknown!r}. {suggest(unknown, roles)}")
        if [role.trainable for role in roles.values() if role.exported] != [True]:
            raise VcoreError(f"the method {config.method} must export exactly one role, which it trains")
        logs.check_trackers(config)
        self.models = role_models(self.method, config)
        self.exported = [role_model for role_model in self.models.values() if role_model.exported]
        self.lead = self.exported[0]
        self.pipe, self.trainable, self.runtime = self.lead.pipe, self.lead.model, self.lead.pipe.runtime
        # A student that is distilled already has lost the guidance and shift at which its teacher works.
        source = next((role_model for role_model in self.models.values() if not role_model.trainable), self.lead)
        self._causality = self.trainable.causality()
        self.base_timesteps = getattr(self.pipe.defaults(), "timesteps", None) or ()
        undistilled = {}
        if self.base_timesteps and "sampler" not in config.model_options:  # One that the user names is kept.
            undistilled = undistilled_settings(self.lead, self.base_timesteps)
        usual = source.pipe.defaults()
        if source is self.lead:
            usual = usual.model_copy(update=undistilled)
        self.method.prepare(task_of(self.models, usual))
        with suppress(CheckFailed):
            source.pipe.request("")  # It tells the user if the preset is a guess, which training builds on.
        self._sampling = self.trainable.exported_settings(self.method.few_steps)
        self.undistilled = {} if self.method.few_steps else undistilled
        self._attention_files = self._read_attention_files()

        self.dataset = Dataset(config.all_data, self.trainable, self.runtime)
        check_dropout(config, self.trainable, self.dataset.columns)
        self.shapes = self._shapes()
        sets = [rows for _, rows in self.dataset.sets]
        self.held_out = held_out_rows(config, sets)
        self.order = order_of(config, self.shapes, sets, self.held_out)
        if config.epochs:
            self.config = config.changed(steps=math.ceil(config.epochs * self.order.steps_an_epoch), epochs=None)

    def _check(self, config: Config) -> None:
        """The rows, the validation, the files and the memory."""
        self._check_rows()
        self._check_trigger()
        if config.held_out and len({role_model.role for role_model in self.models.values()}) > 1:
            raise VcoreError(
                f"the losses of {config.method} depend on other networks than the student, so leave out held_out"
            )
        self.defaults = self._defaults()
        mention_surprises(self)
        self.validation = self._validation()
        for role_model in self.models.values():
            role_model.check_shapes(set(self.shapes), self.sizes.tokens)
            self.sizes.check(role_model.part)
            role_model.check_files()
            check_optimizer(role_model.optimizer, self.sizes, role_model.in_full and self._sharded)
            if role_model.pipe.checkpoint.folder != self.pipe.checkpoint.folder:
                Dataset(config.all_data, role_model.model, self.runtime)  # Its encoders must be those of the data too.
        self.files = self._base_files()
        self.export_names = [*(self.files or ()), *map(Path, self.description(config.steps).files)]
        rooms = self.world.collect(Room.of(self.runtime.device, config))
        self.room = Room(min(x.device for x in rooms), min(x.host for x in rooms))
        self.fit = Needs(list(self.models.values()), config, self.sizes).fit(set(self.shapes), self.room)
        if not self.room.holds(self.fit):
            log.warning(
                f"training may take {gib(self.fit.device_bytes)} of the {gib(max(self.room.device, 0))} at hand. "
                f"If it runs out, {MEMORY_ADVICE}"
            )

    @property
    def _sharded(self) -> bool:
        return self.sizes.copies * self.sizes.shards * self.sizes.tensor > 1 or bool(self.config.shard_size)

    @functools.cached_property
    def ranks(self) -> Ranks:
        if any(identity != self.identity for identity in self.world.collect(self.identity)):
            raise VcoreError("the ranks do not all see the same config, model and data")
        return Ranks(self.world, self.sizes, self.runtime.device.type, self._sharded)

    def _check_trigger(self) -> None:
        """One set is enough, since others may be there to keep what the model knows."""
        word, sets = self.config.trigger, self.dataset.sets
        if word and not any(word.casefold() in self.dataset.row(rows[0]).caption.casefold() for _, rows in sets):
            raise VcoreError(f"the data's captions lack the trigger {word!r}. `vcore prepare --trigger` adds it")

    def _prompts(self, wanted: Validation) -> list[str]:
        """Captions of held-out rows come first. The trigger joins a prompt as it does a caption."""
        count = len(self.dataset)
        rows = [*self.held_out, *(number * count // wanted.captions for number in range(wanted.captions))]
        captions = list(dict.fromkeys(self.dataset.row(index).caption for index in rows[: 2 * wanted.captions]))
        word = self.config.trigger or ""
        prompts = [*wanted.prompts, *captions[: wanted.captions]]
        return [prompt if word.casefold() in prompt.casefold() else f"{word}, {prompt}" for prompt in prompts]

    def _shapes(self) -> Sequence[tuple[int, ...]]:
        config, model, stored = self.config, self.pipe.model, self.dataset.shapes
        if self.method.needs_clips and LATENT not in self.dataset.columns:
            raise VcoreError(f"the method {config.method} needs clips here, and the data has prompts without any")
        if absent := [name for name in self.method.columns if name not in self.dataset.columns]:
            advice = ". `vcore prepare --trajectories` makes them" if STATES in absent else ""
            raise VcoreError(f"the method {config.method} needs {listing(absent)} in every row of the data{advice}")
        sized = self.method.needs_clips or STATES in self.method.columns
        # Another causal model's first frame is just a block.
        first_frames = self.trainable.takes_actions or (model.takes_image != "never" and not self._causality)
        if config.size and (sized or (first_frames and any(stored))):
            raise VcoreError(f"leave out {', '.join(config.size)}: the clips have the sizes that `vcore prepare` gave")
        request = self.pipe.defaults(**config.size)
        if problems := list(model.size_rule.check(request)):
            raise CheckFailed(problems)
        usual = model.latent_shape(request)[1:]
        return [usual if config.size else shape or usual for shape in stored]

    def _check_rows(self) -> None:
        for path, rows in self.dataset.sets:
            for shape, index in {self.shapes[index]: index for index in rows}.items():
                row = self.dataset.row(index).tensors if self.method.columns else {}
                try:
                    self.method.check(shape, {name: row[name] for name in self.method.columns})
                except VcoreError as error:
                    raise VcoreError(f"{path}: {error}") from None

    def _defaults(self) -> Request:
        """The export's default request: the base model's, at the commonest size of the clips, if not all are stills."""
        counts = Counter(shape for shape in self.shapes if shape[1] > 1)
        usual = self.pipe.defaults(
            **self.config.size, fps=self.dataset.fps if counts and self.method.needs_clips else None
        )
        usual = usual.model_copy(update={**self.undistilled, **self.trainable.exported_settings(None)})
        return self.pipe.model.request_for((1, *counts.most_common(1)[0][0]), usual) if counts else usual

    def _validation(self) -> list[dict[str, Any]]:
        """The keywords of `generate` for each video. A few-step student samples as it was trained to."""
        if not (wanted := self.config.validation):
            return []
        fixed = self._sampling
        if given := sorted(wanted.settings.keys() & fixed.keys()):
            raise VcoreError(f"validation.settings: the export's {given[0]} is set by its training")
        own = self.defaults.model_dump(include={*_SIZE, "fps", *self.trainable.exported_settings(None)})
        settings = {**own, "seed": self.config.seed, **wanted.settings}
        # A student's own pipeline would refuse the many steps that its export takes.
        as_exported = export.without_weights(self.pipe, description=self.description(self.config.steps))
        with as_exported if self.undistilled else nullcontext(self.pipe) as pipe:
            requests = [pipe.request(**{**settings, "prompt": prompt}) for prompt in self._prompts(wanted)]
            requests += validation_requests(wanted.file, pipe, settings) if wanted.file else []
        usual, videos = self.defaults.model_dump(), [_keywords(request) for request in requests]
        if lost := [name for name in fixed if any(video[name] != usual[name] for video in videos)]:
            log.warning(
                f"{wanted.file}: the rows' {listing(lost)} are not used, since the student's training sets them"
            )
        # The export has these itself, and warns of those that are given to no effect.
        quiet = {name: usual[name] for name in ("negative_prompt", "flow_shift")}.items()
        return [
            {name: x for name, x in video.items() if name not in fixed and (name, x) not in quiet} for video in videos
        ]

    def _base_files(self) -> list[Path] | None:
        """A full export holds every part, so all are fetched and checked now."""
        if self.lead.lora_alone:
            return None
        parts, checkpoint = built_parts(self.trainable, self.runtime), self.pipe.checkpoint
        checkpoint.fetch(patterns := [pattern for part in parts.values() for pattern in part.files(checkpoint)])
        for name in parts.keys() - self.trainable.experts().keys():
            parts[name].check(checkpoint)
        folders = {pattern.split("/")[0] for pattern in patterns if "/" in pattern}
        return export.base_files(checkpoint, folders, *(x.part.folder for x in self.exported))

    def _read_attention_files(self) -> dict[str, tuple[str, bytes]]:
        """For each of the backend's options that names a file, that file's name in the export and its contents."""
        paths = {name: user_path(value) for name, value in self.lead.backend.options if isinstance(value, Path)}
        try:
            return {name: (f"attention-{name}{path.suffix}", path.read_bytes()) for name, path in paths.items()}
        except OSError as error:
            raise VcoreError(f"cannot read {error.filename} for the export: {error.strerror}") from None

    def description(self, step: int) -> export.Description:
        """How to sample what has been trained up to a step."""
        settings = self.defaults.model_dump(mode="json", exclude={"prompt", "seed"}, exclude_none=True)
        options = self.lead.backend_at(step).options.model_dump(mode="json", exclude={"kernel"}, exclude_none=True)
        options |= {option: name for option, (name, _) in self._attention_files.items()}
        attention = {"attention": self.lead.attention, "attention_options": options}
        settings = {"version": 1, **settings, **attention, **self.undistilled, **self._sampling}
        if self.method.block_wise and self._causality:
            settings |= self._causality.exported_settings(max(shape[1] for shape in self.shapes))
        base = {**self._base_settings, "version": None}
        changed = {name: value for name, value in settings.items() if value != base.get(name)}
        if "sampler" in changed:  # It may bring another preset, and so other defaults for anything.
            changed |= {name: value for name, value in settings.items() if name not in attention}
        # These are read together: a sampler with its steps, and a backend with its options.
        for group in (
            {"sampler", "timesteps", "sigmas", "num_inference_steps", "switch_step"}
            | {"guidance_scale", "guidance_scale_2", "flow_shift", "audio_flow_shift"},
            attention,
        ):
            changed |= {name: settings[name] for name in group if name in settings and changed.keys() & group}
        files = {**dict(self._attention_files.values()), **self.trainable.exported_files(settings)}
        return export.Description(settings, files, self.lead.expert, dict(sorted(changed.items())), self.config.trigger)

    @functools.cached_property
    def _base_settings(self) -> dict[str, Any]:
        """Those of the checkpoint alone, without the config's preset, options or backend."""
        files, runtime = self.config.model_dump(include={"transformer", "transformer_2"}), self.runtime
        base = Pipeline(self.pipe.checkpoint.source, device=runtime.device, dtype=runtime.dtype, num_gpus=1, **files)
        options = base.attention[1].options.model_dump(mode="json", exclude={"kernel"}, exclude_none=True)
        return {**base.defaults().model_dump(mode="json"), "attention": base.attention[0], "attention_options": options}

    @functools.cached_property
    def identity(self) -> dict[str, Any]:
        """What a run must share with the one whose checkpoint it resumes."""
        config = self.config
        return {
            **config.model_dump(mode="json", include={"method", "seed", "batch_size", "expert", "quantize_base"}),
            "lora": config.lora and config.lora.model_dump(mode="json", exclude={"start"}),
            "lora.start": self.lead.start_digest,
            "held_out": self.held_out or None,
            "optimizer.bits": [name for name, x in self.models.items() if x.optimizer.bits == 8] or None,
            "ema": bool(config.ema),
            "data": self.dataset.fingerprint,
            "model": {name: role_model.pipe.checkpoint.fingerprint() for name, role_model in self.models.items()},
            "attention": {
                name: role_model.attention for name, role_model in self.models.items() if role_model.trainable
            },
        }

    def within_cap(self) -> AbstractContextManager[None]:
        """The allocator then refuses to go past `max_memory`."""
        device, cap = self.runtime.device, self.config.memory_cap
        return limited(device, cap and cap - overhead(device))

    def first_step(self) -> int:
        if not (resumed := self.resumed):
            return 1
        run = resumed.run
        if resumed.version == 1:
            models = {name: role_model.pipe.checkpoint for name, role_model in self.models.items()}
            run = migration.upgraded_identity(run, self.dataset, models)
        resuming.check_same_run(resumed.path, run, self.identity)
        if resumed.step > self.config.steps:
            raise VcoreError(f"{resumed.path} is past the last step, {self.config.steps}")
        return resumed.step + 1

    def summary(self) -> str:
        roles = {
            name: {
                "model": role_model.pipe.checkpoint.name,
                "attention": role_model.attention,
                "trained": role_model.trainable,
            }
            for name, role_model in self.models.items()
        }
        buckets = {" x ".join(map(str, shape)): count for shape, count in Counter(self.shapes).most_common()}
        found = {"first_step": self.first_step(), "roles": roles, "rows_by_latent_shape": buckets}
        found |= {"steps_an_epoch": self.order.steps_an_epoch, "held_out_rows": len(self.held_out)}
        found |= {"ranks": dataclasses.asdict(self.sizes), "memory": dataclasses.asdict(self.fit)}
        return json.dumps({"config": self.config.model_dump(mode="json"), **found}, indent=2)
