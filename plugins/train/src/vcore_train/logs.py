"""Where each step's figures go: a JSONL file, the terminal, and trackers when asked."""

import json
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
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
                    kept.write(line if json.loads(line)["step"] < first_step else b"")
    with output.metrics.open("a", buffering=1) as file:
        yield lambda step, figures: print(json.dumps({"step": step, **figures}), file=file)


@contextmanager
def _terminal(steps: int, first_step: int) -> Iterator[Record]:
    console = rich.console.Console(stderr=True)
    columns = (
        rich.progress.BarColumn(20),
        rich.progress.MofNCompleteColumn(),
        rich.progress.TimeRemainingColumn(),
        rich.progress.TextColumn("{task.description}", markup=False),
    )
    bar = rich.progress.Progress(*columns, console=console, disable=not console.is_terminal)
    task, last_line, latest = bar.add_task("", total=steps, completed=first_step - 1), 0.0, dict[str, float]()

    def record(step: int, figures: Mapping[str, float]) -> None:
        nonlocal last_line
        latest.update(figures)
        roles = [name.removesuffix("/loss") for name in latest if name.endswith("/loss")]
        words = [f"{r}: loss {latest[f'{r}/loss']:.4g}, gradient {latest[f'{r}/grad_norm']:.3g}" for r in roles]
        text = "; ".join([*words, f"{latest['step_seconds']:.3g} s, {latest['peak_memory_gib']:.3g} GiB"])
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

    with SummaryWriter(str(output.tensorboard), purge_step=first_step) as writer:
        yield record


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
def logging_to(config: Config, output: Output, first_step: int) -> Iterator[Record]:
    if parallel.rank():
        yield lambda step, figures: None
        return
    sinks = [_file(output, first_step), _terminal(config.steps, first_step)]
    sinks += [_tensorboard(output, first_step)] if config.tensorboard else []
    sinks += [_wandb(config)] if config.wandb_project else []
    with ExitStack() as stack:
        records = [stack.enter_context(sink) for sink in sinks]

        def record(step: int, figures: Mapping[str, float]) -> None:
            for sink in records:
                sink(step, figures)

        yield record
