"""Keeps a worker running in a process of its own, so that a job that kills it takes nothing else along."""

import json
import os
import secrets
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa

from vcore import parallel
from vcore.commands import on_ranks, say
from vcore.errors import VcoreError
from vcore_serve.jobs import Jobs
from vcore_serve.settings import Settings

if TYPE_CHECKING:
    from vcore.parallel.groups import Group

ORDERS = "VCORE_SERVE_ORDERS"
"""Holds the name and settings of a worker's own process. Other users could read them on its command line."""
_LONGEST_PAUSE = 30


class Signals:
    """How often the operator has asked to stop. Once drains, and twice does not wait."""

    count = 0


@contextmanager
def counting_signals() -> Iterator[Signals]:
    signals = Signals()

    def count(*_: object) -> None:
        signals.count += 1

    previous = {number: signal.signal(number, count) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield signals
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


class Supervisor:
    """Its workers' names begin with `prefix`. With a `secret`, they lend their pipelines to whoever knows it."""

    def __init__(self, settings: Settings, jobs: Jobs, prefix: str, secret: str | None = None) -> None:
        self._settings, self._jobs, self._prefix, self._secret = settings, jobs, prefix, secret

    def _start(self) -> "subprocess.Popen[bytes]":
        settings = self._settings.model_dump(mode="json", exclude={"host", "api_key"})
        orders = {"settings": settings, "name": self._prefix + secrets.token_hex(4), "secret": self._secret}
        # In a session of its own, it does not get the terminal's Ctrl-C.
        command, environment = (
            [sys.executable, "-P", "-m", "vcore", "worker"],
            os.environ | {ORDERS: json.dumps(orders)},
        )
        return subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)

    def _is_ready(self) -> bool:
        with suppress(sa.exc.OperationalError):
            return any(worker.id.startswith(self._prefix) for worker in self._jobs.workers())
        return False

    def _watch(self, process: "subprocess.Popen[bytes]", signals: Signals) -> bool:
        """Until it ends. Returns whether it was ever ready."""
        ready = told = False
        while process.poll() is None and signals.count < 2:
            ready = ready or self._is_ready()
            if signals.count and not told:
                say("finishing the jobs that are running. Stop again to leave them for the next start")
                told = True
                process.terminate()
            time.sleep(0.05)
        return ready

    def run(self, signals: Signals) -> None:
        """Until a signal has come, and the worker has finished its jobs."""
        has_worked, pause = False, 0.0
        while not signals.count:
            # Leaving the block closes the worker's input, which ends it.
            with self._start() as process:
                ready = self._watch(process, signals)
            with suppress(sa.exc.OperationalError):
                ready = ready or self._is_ready()
                self._jobs.retire(self._prefix)
            if signals.count:
                return
            if not (has_worked := has_worked or ready):
                raise VcoreError(f"the worker could not start, and ended with the code {process.returncode}")
            pause = 0 if ready else min(2 * pause + 1, _LONGEST_PAUSE)
            say(f"the worker ended with the code {process.returncode}, and starts again")
            again = time.monotonic() + pause
            while time.monotonic() < again and not signals.count:
                time.sleep(0.1)


def run_worker(settings: Settings) -> None:
    if parallel.world_size() > 1:
        raise VcoreError("a worker starts its own ranks, so give --num-gpus in place of torchrun")
    jobs = Jobs(settings)
    with counting_signals() as signals:
        Supervisor(settings, jobs, f"{secrets.token_hex(8)}-").run(signals)


def _end_with_supervisor() -> None:
    os.read(0, 1)
    os._exit(1)


def obey(settings: dict[str, Any], name: str, secret: str | None) -> None:
    """Be the worker that a supervisor has started, or one of its ranks."""
    parsed = Settings.of(**settings)
    threading.Thread(target=_end_with_supervisor, daemon=True).start()

    def work(world: "Group") -> None:
        from vcore_serve.worker import Rank, Worker

        rank = Worker(parsed, name, world, secret) if world.first else Rank(parsed, name, world)
        rank.load()
        signal.signal(signal.SIGTERM, lambda *_: setattr(rank, "stopping", True))
        rank.run()

    on_ranks(work, parsed.num_gpus, parsed.values.get("device"))
