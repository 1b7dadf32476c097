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

from vcore._loading import COMPILING_SECONDS, seconds_saved
from vcore.cli import naming
from vcore.cli.progress import showing_progress
from vcore.cli.prompts import Row
from vcore.cli.setup import among, make_pipeline, prompt_rows, requests_of
from vcore.cli.terminal import say, show
from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.media.write import SUFFIXES, check_output
from vcore.options import Options
from vcore.pipeline import Pipeline
from vcore.request import Request


class RunOptions(Options):
    output: str | None = None
    prompts: str | None = None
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
    seconds_saved: float
    pixels: int
    finished: bool = False


@contextmanager
def _about(where: str) -> Iterator[None]:
    try:
        yield
    except VcoreError as error:
        if not where:
            raise
        raise VcoreError(f"{where}: {error}") from error


def _cost(pipe: Pipeline, request: Request) -> tuple[float, int]:
    return seconds_saved(request, pipe.model.geometry(request)), request.num_frames * request.height * request.width


def _one_job(pipe: Pipeline, settings: Mapping[str, Any], options: RunOptions) -> Job:
    request = pipe.request(**settings)
    path = user_path(options.output or ".")
    if not options.output or naming.is_folder(options.output):
        path = naming.free_name(path, request, options.suffix(request))
    elif options.format and path.suffix.lower() != f".{options.format}":
        raise VcoreError(f"--format {options.format} disagrees with the name {path}")
    check_output(path, request.num_frames, request.fps, options.overwrite)
    return Job("", {**settings, "seed": request.seed}, path, *_cost(pipe, request))


def _row_jobs(pipe: Pipeline, rows: list[Row], settings: Mapping[str, Any], options: RunOptions) -> list[Job]:
    folder = user_path(options.output or "outputs")
    if folder.suffix.lower() in SUFFIXES and not naming.is_folder(options.output or ""):
        raise VcoreError(f"with --prompts, the output is a folder, not {folder}")
    names, jobs = naming.RowNames(folder, pipe), []
    for number, (row, request) in enumerate(requests_of(pipe, rows, settings), 1):
        own = {**settings, **row.settings}
        path = names.name(number, request, "seed" in own, options.suffix(request))
        finished = os.path.lexists(path) and not options.overwrite
        if not finished:
            with _about(row.where):
                check_output(path, request.num_frames, request.fps, options.overwrite)
        jobs.append(Job(row.where, {**own, "seed": request.seed}, path, *_cost(pipe, request), finished))
    return jobs


def _print_plan(pipe: Pipeline, jobs: list[Job]) -> None:
    if not pipe.checkpoint.hub_id:
        pipe.check_files()
    plans = []
    for job in jobs:
        image = {"image": str(job.settings["image"])} if "image" in job.settings else {}
        request = pipe.request(**job.settings)
        plan = {**pipe.describe(request), "memory": pipe.memory(request)}
        plans.append({**plan, **image, "output": str(job.path), **({"finished": job.finished} if job.where else {})})
    show(json.dumps(plans if jobs[0].where else plans[0], indent=2, ensure_ascii=False))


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
    options = RunOptions.parse(among(values, RunOptions.model_fields), "vcore run")
    pipe, settings = make_pipeline(values, RunOptions.model_fields)
    if options.prompts:
        jobs = _row_jobs(pipe, prompt_rows(options.prompts, pipe, settings), settings, options)
    else:
        jobs = [_one_job(pipe, settings, options)]
    # Decided by the work alone and not by what is cached, so that a command always makes the same video.
    brief = sum(job.seconds_saved for job in jobs) < COMPILING_SECONDS
    if brief and pipe.runtime.device.type == "cuda" and values.get("kernels") in (None, "auto"):
        pipe, _ = make_pipeline({**values, "kernels": "torch"}, RunOptions.model_fields)
    if pipe.checkpoint.notice:
        say(pipe.checkpoint.notice)
    if options.dry_run:
        return _print_plan(pipe, jobs)

    waiting = [job for job in jobs if not job.finished]
    if len(waiting) < len(jobs):
        say(f"skipping {len(jobs) - len(waiting)} of {len(jobs)} rows, which are finished")
    if waiting:
        # The largest video is the one that a cap would refuse, and that should come before any work.
        pipe.memory(pipe.request(**max(waiting, key=lambda job: job.pixels).settings))
        _say_placement(pipe.memory(first := pipe.request(**waiting[0].settings)))
        if pipe.checkpoint.hub_id:
            pipe.check_files()  # Outside the progress display, since a download draws its own.
        with showing_progress("load"):
            pipe.load_weights(first)
    for job in waiting:
        _make(pipe, job, options.overwrite, {"load": time.perf_counter() - started} if job is waiting[0] else {})
    return None
