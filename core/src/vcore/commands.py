"""What a plugin's command needs to take a model, prompts and settings as `vcore run` does. It imports no torch."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from vcore import parallel
from vcore._engine.registry import hints, registry
from vcore.cli import HELP_SETTINGS
from vcore.cli.config import VERSION as CONFIG_VERSION
from vcore.cli.config import flag, gather, read_config
from vcore.cli.ranks import on_ranks
from vcore.cli.records import read_records
from vcore.cli.spelling import setting_name
from vcore.cli.terminal import say, show
from vcore.errors import VcoreError
from vcore.files import beside

if TYPE_CHECKING:
    from vcore.pipeline import Pipeline
    from vcore.request import Request

__all__ = [
    "CONFIG_VERSION",
    "Flags",
    "beside",
    "counting",
    "denoise",
    "first_party_packages",
    "flag",
    "gather",
    "group",
    "identity",
    "on_ranks",
    "prepare",
    "provider",
    "read_config",
    "read_records",
    "requests_for",
    "say",
    "setting_name",
    "show",
]


class Flags:
    """Annotations for a command's parameters. `prepare` knows them by name: `words`, `height` and so on."""

    Words = Annotated[list[str] | None, typer.Argument(metavar="PROMPT", help="Each in quotes.", show_default=False)]
    Prompts = Annotated[str | None, flag("--prompts", metavar="FILE", help="Rows of a .txt, .csv, .json or .jsonl.")]
    Model = Annotated[str | None, flag("-m", "--model", "--model-path", help="Hub id, folder, name or a DiT's file.")]
    Image = Annotated[str | None, flag("--image", "--image-path", metavar="FILE", help="The first frame.")]
    Seed = Annotated[int | None, flag(help="0 if not given.")]
    Pixels = Annotated[int | None, flag(help="In pixels.")]
    NumFrames = Annotated[int | None, flag(help="The clip's length in frames.")]
    Steps = Annotated[int | None, flag("--steps", "--num-inference-steps", help="Denoising steps.")]
    GuidanceScale = Annotated[float | None, flag(help="How strongly to follow the prompt.")]
    FlowShift = Annotated[float | None, flag(help="Higher spends more steps at high noise.")]
    Preset = Annotated[str | None, flag(metavar="NAME", help="Which published defaults to use.")]
    Device = Annotated[str | None, flag(help="cpu, cuda or cuda:N.")]
    Dtype = Annotated[str | None, flag(help="bfloat16, float16 or float32.")]
    MaxMemory = Annotated[str | None, flag(metavar="SIZE", help="The most device memory to use, such as 16GiB.")]
    NumGpus = Annotated[int | None, flag(help="Start this many ranks; with --device cpu, CPU processes.")]
    SpSize = Annotated[int | None, flag(help="How many ranks share a video's tokens; chosen if not given.")]
    TpSize = Annotated[str | None, flag(metavar="N|auto", help="How many ranks share each layer's weights.")]
    Assignments = Annotated[list[str] | None, flag("--set", metavar="NAME=VALUE", help="Any setting of `vcore run`.")]
    Config = Annotated[list[Path] | None, flag(metavar="FILE", help="YAML, JSON, TOML, or a video to make again.")]
    Overwrite = Annotated[bool, flag("--overwrite", help="Replace existing files.")]


_SETTINGS = "prompts model image seed height width num_frames steps guidance_scale flow_shift preset device dtype"


def group(summary: str, *commands: Callable[..., None]) -> typer.Typer:
    """The target to register for `vcore NAME SUBCOMMAND`."""
    app = typer.Typer(add_completion=False, rich_markup_mode=None, no_args_is_help=True, context_settings=HELP_SETTINGS)
    app.callback(help=summary)(lambda: None)
    for command in commands:
        app.command()(command)
    return app


def prepare(given: Mapping[str, Any], **fixed: Any) -> tuple["Pipeline", list["Request"]]:
    """A pipeline without its weights and a checked request a prompt, from the parameters that `Flags` annotates.

    `fixed` holds the pipeline's keywords that the command itself decides. Seeds default to 0, so that a rerun is alike.
    """
    if parallel.world_size() > 1:
        raise VcoreError("this command runs on one GPU, so start it without torchrun")
    flags = {name: given.get(name) for name in _SETTINGS.split()}
    values = gather(given.get("config") or (), flags, given.get("assignments") or ())
    file, prompt = values.pop("prompts", None), values.pop("prompt", None)
    words = given.get("words") or ([prompt] if prompt else [])
    if not words and not file:
        raise VcoreError("give one or more prompts, each in quotes, or --prompts FILE")
    if taken := [name for name in fixed if values.get(name) or values.get(f"{name}_options")]:
        raise VcoreError(f"this command sets {taken[0]} itself, so leave it out")

    from vcore.cli.setup import make_pipeline, prompt_rows, requests_of

    pipe, settings = make_pipeline(values, **fixed)
    requests = [pipe.request(text, **{"seed": 0, **settings}) for text in words]
    rows = prompt_rows(file, pipe, settings) if file else []
    return pipe, [*requests, *(request for _, request in requests_of(pipe, rows, {"seed": 0, **settings}))]


def requests_for(
    pipe: "Pipeline",
    file: Path,
    records: Iterable[tuple[str, Any]],
    settings: Mapping[str, Any],
    adapt: Callable[[dict[str, Any]], dict[str, Any]] = dict,
) -> list["Request"]:
    """A checked request for each of a file's records, as `read_records` gives them, once `adapt` has changed it.

    A record's own settings outrank `settings`. All bad records are reported together.
    """
    from vcore.cli.prompts import rows_of
    from vcore.cli.setup import requests_of

    return [request for _, request in requests_of(pipe, rows_of(records, file, pipe.request_type, adapt), settings)]


@contextmanager
def counting(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """A progress bar on a terminal, or an occasional line in a log. Yields a function that takes the count so far."""
    from vcore.cli.progress import showing_progress
    from vcore.stage import Progress

    with showing_progress(title) as report:
        yield lambda done: report(Progress(title, done, total))


def identity(pipe: "Pipeline", requests: Iterable["Request"], ignoring: Iterable[str] = ()) -> list[str]:
    """For each request a digest of all that decides its video, by which a rerun can recognise finished work."""
    digest = pipe.digests(tuple(ignoring))
    return [digest(request)[:12] for request in requests]


def first_party_packages() -> list[str]:
    return list(hints()["packages"])


def provider(kind: str, name: str) -> str | None:
    """The installed or first-party package that has a component, such as the "sampler" euler."""
    return next((plugin.distribution for plugin, _ in registry().claims(kind).get(name, ())), hints()[kind].get(name))


def denoise(pipe: "Pipeline", request: "Request") -> None:
    """Run a request as far as its latents, with progress bars."""
    from vcore.cli.progress import showing_progress

    pipe.check_files()  # Outside the progress display, since a download draws its own.
    with showing_progress("prompt") as callback:
        pipe.denoise(request, callback=callback)
