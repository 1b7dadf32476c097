"""What `vcore run` does: check every video that was asked for, load the model once, and make them."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import pydantic

from vcore.cli import naming
from vcore.cli.progress import showing_progress
from vcore.cli.prompts import Row, read_prompts
from vcore.cli.terminal import say, show
from vcore.errors import VcoreError, suggest
from vcore.media.write import check_output
from vcore.options import Options
from vcore.pipeline import Pipeline
from vcore.request import Request


class PipelineOptions(Options):
    model: str | None = None
    device: str | None = None
    dtype: str | None = None
    attention: str | None = None
    attention_options: dict[str, Any] = {}
    preset: str | None = None
    model_options: dict[str, Any] = {}
    kernels: str = "auto"
    quantize: str | None = None
    teacache: bool | dict[str, Any] = False
    stages: list[str] | dict[str, dict[str, Any]] = []
    validators: bool | dict[str, bool | dict[str, Any]] = True


class RunOptions(Options):
    output: str | None = None
    prompts: Path | None = None
    format: Literal["mp4", "gif", "png"] | None = None
    overwrite: bool = False
    dry_run: bool = False
    num_gpus: int = 1

    @pydantic.field_validator("num_gpus")
    @classmethod
    def _one(cls, value: int) -> int:
        if value != 1:
            raise ValueError("vcore runs on one GPU, so this must be 1")
        return value

    def suffix(self, request: Request) -> str:
        return f".{self.format or ('png' if request.num_frames == 1 else 'mp4')}"


@dataclass(frozen=True)
class Job:
    """Holds settings and not a request, so that a long list does not keep all its images in memory."""

    where: str
    settings: Mapping[str, Any]
    path: Path
    finished: bool = False


@contextmanager
def _about(where: str) -> Iterator[None]:
    try:
        yield
    except VcoreError as error:
        if not where:
            raise
        raise VcoreError(f"{where}: {error}") from error


def _one_job(pipe: Pipeline, settings: Mapping[str, Any], options: RunOptions) -> Job:
    request = pipe.request(**settings)
    path = Path(options.output or ".").expanduser()
    if not options.output or naming.is_folder(options.output):
        path = naming.free_name(path, request, options.suffix(request))
    elif options.format and path.suffix.lower() != f".{options.format}":
        raise VcoreError(f"--format {options.format} disagrees with the name {path}")
    check_output(path, request.num_frames, request.fps, options.overwrite)
    return Job("", {**settings, "seed": request.seed}, path)


def _row_jobs(pipe: Pipeline, rows: list[Row], settings: Mapping[str, Any], options: RunOptions) -> list[Job]:
    output = options.output or "outputs"
    if not naming.is_folder(output):
        raise VcoreError(f"with --prompts, the output is a folder, not {output}")
    names, jobs, mistakes = naming.RowNames(Path(output).expanduser()), [], []
    for number, row in enumerate(rows, 1):
        own = {**settings, **row.settings}
        try:
            request = pipe.request(**own)
        except VcoreError as error:
            mistakes.append(f"{row.where}: {error}")
            continue
        if not mistakes:
            path = names.name(number, request, pipe.describe(request), "seed" in own, options.suffix(request))
            finished = os.path.lexists(path) and not options.overwrite
            if not finished:
                with _about(row.where):
                    check_output(path, request.num_frames, request.fps, options.overwrite)
            jobs.append(Job(row.where, {**own, "seed": request.seed}, path, finished))
    if mistakes:
        more = [f"and {len(mistakes) - 10} more rows"] if len(mistakes) > 10 else []
        raise VcoreError("\n".join(mistakes[:10] + more))
    return jobs


def _print_plan(pipe: Pipeline, jobs: list[Job]) -> None:
    if not pipe.checkpoint.hub_id:
        pipe.check_files()
    plans = []
    for job in jobs:
        image = {"image": str(job.settings["image"])} if "image" in job.settings else {}
        plan = pipe.describe(pipe.request(**job.settings))
        plans.append({**plan, **image, "output": str(job.path), **({"finished": job.finished} if job.where else {})})
    show(json.dumps(plans if jobs[0].where else plans[0], indent=2, ensure_ascii=False))


def _make(pipe: Pipeline, job: Job, overwrite: bool, timings: dict[str, float]) -> None:
    started = time.perf_counter()
    with _about(job.where), showing_progress("prompt") as callback:
        stream = pipe.stream(**job.settings, callback=callback)
        stream.save(job.path, overwrite=overwrite)
    timings |= {**stream.timings, "write": time.perf_counter() - started - sum(stream.timings.values())}
    plan, times = stream.settings, ", ".join(f"{name} {seconds:.1f} s" for name, seconds in timings.items())
    kernel = f"{plan['attention']} attention on {plan['attention_kernel']}, {plan['kernels']} layers"
    show(f"{times} | {kernel} | seed {plan['seed']} | {job.path}")


def run_jobs(values: Mapping[str, Any]) -> None:
    started = time.perf_counter()
    options, pipeline = (
        kind.parse({name: value for name, value in values.items() if name in kind.model_fields}, "vcore run")
        for kind in (RunOptions, PipelineOptions)
    )
    assert isinstance(options, RunOptions)
    pipe = Pipeline(**pipeline.model_dump())
    known = pipe.model.request_type.model_fields.keys() - {"latents"}
    ours = {*RunOptions.model_fields, *PipelineOptions.model_fields}
    for name in values.keys() - known - ours:
        raise VcoreError(f"unknown option {name!r}. {suggest(name, known | ours)}")
    settings = {name: value for name, value in values.items() if name in known}

    if options.prompts:
        jobs = _row_jobs(pipe, read_prompts(options.prompts.expanduser(), known), settings, options)
    else:
        jobs = [_one_job(pipe, settings, options)]
    if pipe.checkpoint.notice:
        say(pipe.checkpoint.notice)
    if options.dry_run:
        return _print_plan(pipe, jobs)

    waiting = [job for job in jobs if not job.finished]
    if len(waiting) < len(jobs):
        say(f"skipping {len(jobs) - len(waiting)} of {len(jobs)} rows, which are finished")
    if waiting:
        pipe.check_files()  # Outside the progress display, since a download draws its own.
        with showing_progress("load"):
            pipe.load_weights()
    for job in waiting:
        _make(pipe, job, options.overwrite, {"load": time.perf_counter() - started} if job is waiting[0] else {})
    return None
