"""What `vcore run` does: check every video that was asked for, load the model once, and make them."""

import functools
import json
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic

from vcore import parallel
from vcore._engine.loading import COMPILING_SECONDS, seconds_saved
from vcore._engine.options import TensorRanks
from vcore._engine.plan import describe_output, output_names, stages_for
from vcore._engine.replicas import replicas_for
from vcore.cli import naming
from vcore.cli.preview import Preview, is_preview
from vcore.cli.progress import SECONDS_BETWEEN_LINES, showing_progress, time_left
from vcore.cli.prompts import Row, about
from vcore.cli.ranks import on_ranks
from vcore.cli.setup import among, make_pipeline, prompt_rows, requests_of
from vcore.cli.startup import importing, wake
from vcore.cli.terminal import say, show
from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.media.write import Encoding, check_output
from vcore.options import Options
from vcore.parallel.groups import Group
from vcore.pipeline import Pipeline
from vcore.request import Request


class RunOptions(Options):
    output: str | None = None
    prompts: str | None = None
    format: Literal["mp4", "webm", "mov", "gif", "webp", "png"] | None = None
    crf: int | None = None
    as_json: bool = pydantic.Field(False, alias="json")
    overwrite: bool = False
    dry_run: bool = False
    preview: str | None = None
    preview_decoder: str | None = None
    num_gpus: pydantic.PositiveInt | None = None
    sp_size: pydantic.PositiveInt | None = None
    tp_size: TensorRanks = None
    seed: list[int] | None = pydantic.Field(None, min_length=1)

    @pydantic.field_validator("seed", mode="before")
    @classmethod
    def _one_or_more(cls, seed: Any) -> Any:
        return seed if isinstance(seed, list) else [seed]

    @property
    def seeds(self) -> list[dict[str, int]]:
        """What to add to a prompt's settings for each of its videos."""
        return [{"seed": seed} for seed in dict.fromkeys(self.seed)] if self.seed else [{}]

    def suffix(self, pipe: Pipeline, request: Request) -> str:
        """Empty for a folder of PNGs."""
        if (product := pipe.model.product_type) and not self.format:
            return product.suffix
        single = _output(pipe, request)["num_frames"] == 1
        return "" if self.format == "png" and not single else f".{self.format or ('png' if single else 'mp4')}"

    @property
    def encoding(self) -> Encoding:
        return Encoding(self.format, self.crf)


_OWN = [field.alias or name for name, field in RunOptions.model_fields.items()]


def _output(pipe: Pipeline, request: Request) -> dict[str, Any]:
    return {**describe_output(request, stages_for(request, pipe._engine.components)), "bit_depth": request.bit_depth}


def _check_output(path: Path, pipe: Pipeline, request: Request, overwrite: bool, encoding: Encoding) -> None:
    if (product := pipe.model.product_type) and product.wanted(path, encoding):
        return product.check_output(path, overwrite, encoding)
    outputs = output_names(stages_for(request, pipe._engine.components))
    return check_output(path, _output(pipe, request), overwrite, outputs, encoding)


@dataclass(frozen=True)
class Job:
    """Holds settings and not a request, so that a long list does not keep all its images in memory."""

    where: str
    settings: Mapping[str, Any]
    path: Path
    seconds_saved: float
    pixels: int
    overwrite: bool
    finished: bool = False
    digest: str | None = None
    """Recorded in a file that a row names, since its name does not tell what it holds."""


def _cost(pipe: Pipeline, request: Request) -> tuple[float, int]:
    saved = seconds_saved(request, pipe.model.geometry(request)) * (1 + len(request.then or ()))
    return saved, request.num_frames * request.height * request.width


def _one_job(pipe: Pipeline, settings: Mapping[str, Any], options: RunOptions) -> Job:
    request = pipe.request(**settings)
    output, suffix = options.output or "./", options.suffix(pipe, request)
    # A folder of PNGs or of a product's files takes the name itself, unless a slash asks for a place inside it.
    as_folder = not suffix or (pipe.model.product_type and not options.format and user_path(output).name)
    if naming.is_folder(output) and (not as_folder or output.endswith(("/", os.sep))):
        path = naming.free_name(user_path(output), f"{naming.slug(request.prompt)}-{request.seed}", suffix)
    else:
        path = naming.with_seed(user_path(output), request.seed if len(options.seeds) > 1 else None, pipe)
    _check_output(path, pipe, request, options.overwrite, options.encoding)
    return Job("", {**settings, "seed": request.seed}, path, *_cost(pipe, request), options.overwrite)


def _row_jobs(pipe: Pipeline, rows: list[Row], settings: Mapping[str, Any], options: RunOptions) -> list[Job]:
    folder = user_path(options.output or "outputs")
    if folder.suffix.lower() in naming.suffixes(pipe) and not naming.is_folder(options.output or ""):
        raise VcoreError(f"with --prompts, the output is a folder, not {folder}")
    seeded = [
        (Row(row.where, {**seed, **row.settings}), seed.get("seed") if len(options.seeds) > 1 else None)
        for row in rows
        for seed in ([{}] if "seed" in row.settings else options.seeds)
    ]
    given = [(row.settings.pop("output", None), seed) for row, seed in seeded]
    names, jobs = naming.RowNames(folder, pipe, options.overwrite, options.crf), []
    for number, (row, request) in enumerate(requests_of(pipe, (row for row, _ in seeded), settings), 1):
        (name, seed), suffix, digest = given[number - 1], options.suffix(pipe, request), None
        with about(row.where):
            if name in (None, ""):
                path, finished = names.name(number, request, "seed" in row.settings, suffix)
            else:
                path, finished, digest = names.given(name, seed, request, "seed" in row.settings, suffix)
            overwrite = options.overwrite or naming.is_empty(path)
            if not finished:
                _check_output(path, pipe, request, overwrite, options.encoding)
        own = {**settings, **row.settings, "seed": request.seed}
        jobs.append(Job(row.where, own, path, *_cost(pipe, request), overwrite, finished, digest))
    return jobs


def _print_plan(pipe: Pipeline, jobs: list[Job]) -> None:
    if not pipe.checkpoint.hub_id:
        pipe.check_files()
    plans = []
    for job in jobs:
        plan, finished = pipe.plan(pipe.request(**job.settings)), {"finished": job.finished} if job.where else {}
        stages = [stage.name for stage in plan.stages]
        plans.append({**plan.settings, "runs": stages, "memory": plan.memory, "output": str(job.path), **finished})
    show(json.dumps(plans if jobs[0].where or len(jobs) > 1 else plans[0], indent=2, ensure_ascii=False))


def _say_placement(memory: Mapping[str, Any]) -> None:
    parts, kind = memory["parts"], memory["placement"]
    if memory["available_gib"] is None and kind == "resident":
        return
    streamed = [f"{part['streamed_blocks']} blocks of {n}" for n, part in parts.items() if "streamed_blocks" in part]
    words = {
        "resident": "everything resident",
        "turns": "components in turn",
        "streamed": f"{' and '.join(streamed)} streamed from {memory['pinned_host_gib']:g} GiB of host memory",
    }
    available = "" if memory["available_gib"] is None else f" of {memory['available_gib']:g}"
    say(f"placement: {words[kind]}; about {memory['estimate_gib']:g}{available} GiB")


def _say_split(memory: Mapping[str, Any], request: Request) -> None:
    words = {
        "dp_size": "make different videos",
        "cfg_size": "take a CFG branch each" if request.guided else "repeat each other's work, as there is no guidance",
        "sp_size": "share the tokens",
        "tp_size": "share each layer",
    }
    if found := [f"{memory[name]} {word}" for name, word in words.items() if memory.get(name, 1) > 1]:
        shards = "; the DiT's weights are sharded" if "shards" in memory else ""
        say(f"ranks: {' x '.join(found)}{shards}")


def _input_files(job: Job, pipe: Pipeline) -> set[Path]:
    given = among(job.settings, pipe.request_type.inputs()).values()
    files = (file for value in given for file in (value if isinstance(value, list | tuple) else [value]))
    return {user_path(file).resolve() for file in files if isinstance(file, str | Path)}


def _preview(pipe: Pipeline, jobs: list[Job], options: RunOptions) -> Preview | None:
    if options.preview is None:
        if options.preview_decoder:
            raise VcoreError("--preview-decoder goes with --preview FILE")
        return None
    place = (path := user_path(options.preview)).resolve()
    overwrite = options.overwrite or is_preview(path)
    for job in jobs:
        if place == job.path.resolve():
            raise VcoreError(f"{path} cannot be both the video and its preview")
        if place.is_relative_to(job.path.resolve()):
            raise VcoreError(f"the preview {path} must lie outside {job.path}, which is to hold only the frames")
        if place in _input_files(job, pipe):
            raise VcoreError(f"{path} is an input, and the preview would replace it. Choose another name")
        check_output(path, {"num_frames": 1, "fps": pipe.request(**job.settings).fps}, overwrite)
    return None if parallel.rank() else Preview(path, pipe.previewer(options.preview_decoder))


def _as_json(job: Job, settings: Any, timings: Mapping[str, float]) -> str:
    return json.dumps({"output": str(job.path), "skipped": job.finished, "settings": settings, "timings": timings})


def _make(
    pipe: Pipeline,
    jobs: list[Job],
    timings: dict[str, float],
    replicas: int,
    preview: Preview | None,
    options: RunOptions,
) -> None:
    """As many videos at a time as there are replicas."""
    started, lines = time.perf_counter(), []
    with about("; ".join(job.where for job in jobs if job.where)), showing_progress("prompt") as callback:
        callback = preview.after(callback, pipe.request(**jobs[0].settings).fps) if preview else callback
        for job, stream in zip(jobs, pipe.streams([job.settings for job in jobs], callback=callback), strict=True):
            started = time.perf_counter() - sum(stream.timings.values()) if replicas > 1 else started
            stream.settings |= {"digest": job.digest} if job.digest else {}
            stream.save(job.path, overwrite=job.overwrite, format=options.format, crf=options.crf)
            timings |= {**stream.timings, "write": time.perf_counter() - started - sum(stream.timings.values())}
            if stream.writes:
                plan, times = stream.settings, ", ".join(f"{name} {seconds:.1f} s" for name, seconds in timings.items())
                kernel = f"{plan['attention']} attention on {plan['attention_kernel']}, {plan['kernels']} layers"
                line = f"{times} | {kernel} | seed {plan['seed']} | {job.path}"
                lines.append(_as_json(job, plan, timings) if options.as_json else line)
            timings = {}
    for line in lines:
        show(line)


def _run(values: Mapping[str, Any], options: RunOptions, ranks: int, world: Group) -> None:
    started = time.perf_counter()
    with importing():
        pipe, settings = make_pipeline(values, _OWN, num_gpus=1)
    if not options.dry_run:
        wake(pipe.runtime)

    def plan() -> list[Job]:
        if options.prompts:  # Its rows may read many clips, whose garbage must be collected as usual.
            return _row_jobs(pipe, prompt_rows(options.prompts, pipe, settings, ["output"]), settings, options)
        with importing():
            return [_one_job(pipe, {**settings, **seed}, options) for seed in options.seeds]

    jobs = world.by_first(plan)
    waiting, sp_size, tp_size = [job for job in jobs if not job.finished], options.sp_size, options.tp_size
    # Decided by the work alone and not by what is cached, so that a command always makes the same video.
    brief = sum(job.seconds_saved for job in jobs) < COMPILING_SECONDS
    unfused = brief and pipe.runtime.device.type == "cuda" and values.get("kernels") in (None, "auto") and not pipe.fast
    # Each replica needs the whole model, so there are none if it would not fit a card.
    whole = ranks == 1 or sp_size or not pipe._engine.needs_shards(ranks, tp_size or 1)
    replicas = replicas_for(len(waiting), max(ranks // (sp_size or 1) // (tp_size or 1), 1)) if whole else 1
    if unfused or ranks > 1 or sp_size or tp_size:
        values = {**values, "kernels": "torch"} if unfused else values
        pipe, _ = make_pipeline(values, _OWN, num_gpus=ranks, sp_size=sp_size, tp_size=tp_size, dp_size=replicas)
    if pipe.checkpoint.notice:
        say(pipe.checkpoint.notice)
    if pipe.fast:
        say(f"fast: {', '.join(f'{name}={value}' for name, value in pipe.fast.items())}")
    preview = _preview(pipe, jobs, options)
    if options.dry_run:
        return _print_plan(pipe, jobs)

    if len(waiting) < len(jobs):
        say(f"skipping {len(jobs) - len(waiting)} of {len(jobs)} videos, which are finished")
    for job in jobs:
        if job.finished and options.as_json:
            show(_as_json(job, naming.stored_settings(job.path, pipe), {}))
    if waiting:
        # The largest video is the one that a cap would refuse, and that should come before any work.
        with importing():
            pipe.memory(pipe.request(**max(waiting, key=lambda job: job.pixels).settings))
        _say_split(memory := pipe.memory(first := pipe.request(**waiting[0].settings)), first)
        _say_placement(memory)
        if pipe.checkpoint.hub_id:
            pipe.check_files()  # Outside the progress display, since a download draws its own.
        with showing_progress("load") as callback:
            pipe.load_weights(first, callback=callback)
    loaded = time.perf_counter()
    for at in range(0, len(waiting), replicas):
        if at and (left := (time.perf_counter() - loaded) / at * (len(waiting) - at)) > SECONDS_BETWEEN_LINES:
            say(f"video {at + 1} of {len(waiting)}, {time_left(left)}")
        _make(pipe, waiting[at : at + replicas], {} if at else {"load": loaded - started}, replicas, preview, options)
    return None


def run_jobs(values: Mapping[str, Any]) -> None:
    options = RunOptions.parse(among(values, _OWN), "vcore run")
    # As in FastVideo, --sp-size and --tp-size alone ask for that many ranks.
    sizes = (options.sp_size or 1) * (options.tp_size or 1)
    asked = options.num_gpus or (sizes if parallel.world_size() == 1 else None)
    ranks = asked or parallel.world_size()
    work = functools.partial(_run, values, options, ranks)
    on_ranks(work, None if options.dry_run else asked, values.get("device"))
