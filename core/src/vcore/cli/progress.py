"""Progress bars on a terminal, and an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import rich.console
import rich.progress

from vcore import parallel
from vcore.cli.terminal import try_to_say
from vcore.stage import Progress

_SECONDS_BETWEEN_LINES = 10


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
    waiting = bars.add_task(title, total=None)
    tasks: dict[str, rich.progress.TaskID] = {}
    last_line = time.monotonic()

    def update(progress: Progress) -> None:
        nonlocal last_line
        if progress.stage not in tasks:
            bars.update(waiting, visible=False)
            tasks[progress.stage] = bars.add_task(progress.stage, total=progress.total)
        bars.update(tasks[progress.stage], completed=progress.done, total=progress.total)
        if not console.is_terminal and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            try_to_say(f"{progress.stage} {progress.done}/{progress.total}")

    bars.start()
    try:
        yield update
    finally:
        with suppress(OSError):  # The terminal may have closed.
            bars.stop()
