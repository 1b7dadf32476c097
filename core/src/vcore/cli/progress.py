"""Progress bars on a terminal, and an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import rich.console
import rich.progress

from vcore import parallel
from vcore.cli.terminal import try_to_say
from vcore.stage import Progress

SECONDS_BETWEEN_LINES = 10


def time_left(seconds: float) -> str:
    return f"{timedelta(seconds=round(seconds))} left"


@contextmanager
def showing_progress(title: str) -> Iterator[Callable[[Progress], None]]:
    """Shows `title` until a stage reports, and yields the callback for those reports."""
    console = rich.console.Console(stderr=True, quiet=bool(parallel.rank()))
    columns = (
        rich.progress.TextColumn("{task.description:<8}", markup=False),
        rich.progress.BarColumn(),
        rich.progress.TaskProgressColumn("{task.completed}/{task.total}"),
        rich.progress.TimeElapsedColumn(),
        rich.progress.TimeRemainingColumn(),
    )
    bars = rich.progress.Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    bars.speed_estimate_period = 3600  # A large model's step outlasts the usual half minute.
    waiting = bars.add_task(title, total=None)
    tasks: dict[str, rich.progress.TaskID] = {}
    last_line = time.monotonic()

    def update(progress: Progress) -> None:
        nonlocal last_line
        if progress.stage not in tasks:
            bars.update(waiting, visible=False)
            tasks[progress.stage] = bars.add_task(progress.stage, total=progress.total)
        if progress.done < bars.tasks[tasks[progress.stage]].completed:  # A further shot, with its own time left.
            bars.reset(tasks[progress.stage])
        bars.update(tasks[progress.stage], completed=progress.done, total=progress.total)
        if not console.is_terminal and time.monotonic() - last_line > SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            left = bars.tasks[tasks[progress.stage]].time_remaining
            try_to_say(f"{progress.stage} {progress.done}/{progress.total}" + (f", {time_left(left)}" if left else ""))

    bars.start()
    try:
        yield update
    finally:
        with suppress(OSError):  # The terminal may have closed.
            bars.stop()
