"""Where each step's figures go: a JSONL file, the terminal, and trackers when asked."""

import datetime
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from importlib.util import find_spec
from typing import Any

import rich.console
import rich.progress

from vcore import parallel
from vcore.commands import say
from vcore.errors import VcoreError
from vcore.files import atomic_write
from vcore_train.config import Config
from vcore_train.output import Output
from vcore_train.stopping import Stops, stopping_on_error

Record = Callable[[int, Mapping[str, float]], None]
_SECONDS_BETWEEN_LINES = 10


def check_trackers(config: Config) -> None:
    for package, wanted in (("tensorboard", config.tensorboard), ("wandb", config.wandb_project)):
        if wanted and not find_spec(package):
            raise VcoreError(f"logging to {package} needs that package: pip install {package}")


@contextmanager
def _file(output: Output, first_step: int) -> Iterator[Record]:
    """Lines of steps that a resumed run will take again are dropped."""
    if output.metrics.exists():
        with (
            atomic_write(output.metrics, True) as partial,
            partial.open("wb") as kept,
            output.metrics.open("rb") as old,
        ):
            for line in old:
                with suppress(ValueError, KeyError, TypeError):
                    kept.write(line.rstrip() + b"\n" if json.loads(line)["step"] < first_step else b"")

    def record(step: int, figures: Mapping[str, float]) -> None:
        with output.metrics.open("a") as file:
            print(json.dumps({"step": step, **figures}), file=file)

    yield record


@contextmanager
def _terminal(steps: int, first_step: int) -> Iterator[Record]:
    console = rich.console.Console(stderr=True)
    columns = (
        rich.progress.BarColumn(20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    bar = rich.progress.Progress(*columns, console=console, disable=not console.is_terminal)
    task, last_line, latest = bar.add_task("", total=steps, completed=first_step - 1), 0.0, dict[str, float]()

    def record(step: int, figures: Mapping[str, float]) -> None:
        nonlocal last_line
        latest.update(figures)
        if "step_seconds" not in figures:
            return
        roles = [name.removesuffix("/loss") for name in latest if name.endswith("/loss")]
        words = [f"{r}: loss {latest[f'{r}/loss']:.4g}, gradient {latest[f'{r}/grad_norm']:.3g}" for r in roles]
        words += [f"held out {value:.4g}" for name, value in latest.items() if name.endswith("/held_out_loss")]
        words.append(f"{latest['step_seconds']:.3g} s, {latest['peak_memory_gib']:.3g} GiB")
        if left := round(latest.get("seconds_left", 0)):
            words.insert(0, f"{datetime.timedelta(seconds=left)} left")
        text = "; ".join(words)
        bar.update(task, completed=step, description=text)
        if not console.is_terminal and (step == steps or time.monotonic() - last_line > _SECONDS_BETWEEN_LINES):
            last_line = time.monotonic()
            say(f"step {step}/{steps}; {text}")

    with bar if console.is_terminal else ExitStack():
        yield record


@contextmanager
def _tensorboard(output: Output, first_step: int) -> Iterator[Record]:
    from torch.utils.tensorboard import SummaryWriter

    def record(step: int, figures: Mapping[str, float]) -> None:
        for name, value in figures.items():
            writer.add_scalar(name, value, step)

    def unless_reported(failure: threading.ExceptHookArgs) -> None:
        """The writer's thread would print a traceback for a failure that the writer's next call raises as well."""
        if not (isinstance(failure.exc_value, OSError) and type(failure.thread).__module__.startswith("tensorboard")):
            usual(failure)

    usual, threading.excepthook = threading.excepthook, unless_reported
    try:
        with SummaryWriter(str(output.tensorboard), purge_step=first_step) as writer:
            yield record
    finally:
        threading.excepthook = usual


@contextmanager
def _wandb(config: Config) -> Iterator[Record]:
    """A resumed run is a new one in the same group, since a run's steps may not go back."""
    import wandb

    settings: dict[str, Any] = config.model_dump(mode="json")
    run = wandb.init(project=config.wandb_project, group=config.output.name, config=settings, dir=config.output)
    try:
        yield lambda step, figures: run.log(dict(figures), step=step)
    finally:
        run.finish()


@contextmanager
def _writing_to(place: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VcoreError(f"cannot write {place}: {error.strerror or error}") from None


@contextmanager
def _guarded(sink: AbstractContextManager[Record], place: object, stops: Stops) -> Iterator[Record]:
    """Once the sink is open, its failure asks for a stop, so that the steps that were taken can be saved."""

    def record(step: int, figures: Mapping[str, float]) -> None:
        with stopping_on_error(stops), _writing_to(place):
            write(step, figures)

    opened = ExitStack()
    with _writing_to(place):
        write = opened.enter_context(sink)
    try:
        yield record
    finally:
        with stopping_on_error(stops), _writing_to(place):
            opened.close()


@contextmanager
def logging_to(config: Config, output: Output, first_step: int, stops: Stops) -> Iterator[Record]:
    if parallel.rank():
        yield lambda step, figures: None
        return
    kept = first_step if first_step > 1 else 0  # A run that starts again logs its step 0 again.
    sinks = [_guarded(_file(output, kept), output.metrics, stops), _terminal(config.steps, first_step)]
    if config.tensorboard:
        sinks.append(_guarded(_tensorboard(output, kept), output.tensorboard, stops))
    if config.wandb_project:
        sinks.append(_guarded(_wandb(config), output.folder / "wandb", stops))
    with ExitStack() as stack:
        records = [stack.enter_context(sink) for sink in sinks]

        def record(step: int, figures: Mapping[str, float]) -> None:
            for sink in records:
                sink(step, figures)

        yield record
