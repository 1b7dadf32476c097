"""Holds the models and makes the videos. Of several ranks the first talks to the database, and all run each job."""

import gc
import logging
import pkgutil
import queue
import shutil
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch

from vcore.commands import say
from vcore.errors import Cancelled, VcoreError
from vcore.parallel.groups import ALONE, Group
from vcore.pipeline import Pipeline
from vcore.request import Request
from vcore_serve import loans
from vcore_serve.attempt import DECODING_SHARE, Attempt
from vcore_serve.catalog import Served, located_loras, open_models
from vcore_serve.errors import Refusal
from vcore_serve.jobs import Job, Jobs
from vcore_serve.preview import Previewer
from vcore_serve.settings import Settings
from vcore_serve.storage import Storage
from vcore_serve.tickets import Ticket, Tickets

log = logging.getLogger("vcore")

_REPORT_SECONDS, _BEAT_SECONDS = 0.2, 1.0
_STOP = "stop"
# PyAV leaves cycles that hold memory of its own, and with torch loaded Python seldom looks for them.
_JOBS_A_COLLECTION = 100


def _previewer(model: Served, decoder: Path | None) -> Previewer:
    tiny = decoder or model.options.get("decoder") not in (None, "none")
    return Previewer(model.pipe.previewer(decoder) if tiny else None)


class Rank:
    """What every rank of a worker does."""

    def __init__(self, settings: Settings, name: str, world: Group) -> None:
        self.settings, self.name, self.world, self.stopping = settings, name, world, False
        self.models, self._storage = open_models(settings, world.size), Storage(settings)
        # Workers of other databases may use this data folder too.
        self._scratch = settings.data / "scratch" / f"{self._storage.identity(create=False)}"[:16] / name
        self._loaded = next(iter(self.models.values())).pipe

    def load(self) -> None:
        for model in self.models.values():
            model.pipe.check_files()
        self._loaded.load_weights()

    def pipe(self, model: str) -> Pipeline:
        """One model has the device at a time."""
        if (pipe := self.models[model].pipe) is not self._loaded:
            self._loaded.close()
            self._loaded = pipe
        return pipe

    def folder(self, job: Job) -> Path:
        return self._scratch / f"{job.id}-{job.attempts}-{self.world.rank}"

    def request(self, job: Job) -> Request:
        """If it fails on one rank, it does on all."""
        failure, settings = None, dict(job.settings)
        try:
            for field, names in job.inputs.items():
                keys = [f"inputs/{name}" for name in (names if isinstance(names, list) else [names])]
                files = [self._storage.get(f"{job.id}/{key}", self.folder(job) / key) for key in keys]
                settings[field] = files if isinstance(names, list) else files[0]
            if "lora" in settings:
                settings["lora"] = located_loras(settings["lora"], self.settings.loras)
            request = self.pipe(job.model).request(**self.models[job.model].under(settings))
        except (VcoreError, Refusal, OSError) as error:
            failure = str(error)
        if failure := next(filter(None, self.world.collect(failure)), None):
            raise Refusal(400, "generation_failed", failure)
        return request

    def survives(self, error: Exception) -> bool:
        """Ranks may be out of step after an error that only one met, and a CUDA error spoils every later call."""
        if self.world.size > 1:
            return isinstance(error, Cancelled | Refusal)
        return not isinstance(error, torch.AcceleratorError) and "CUDA error" not in str(error)

    def lend(self, model: str, target: str, connection: Connection | None) -> None:
        with connection or nullcontext():
            try:
                pkgutil.resolve_name(target)(self.pipe(model), connection, self.world)
            except Exception as error:
                if not self.survives(error):
                    raise
                if not isinstance(error, EOFError | ConnectionError):
                    say(f"{target} failed: {traceback.format_exc()}")

    def run(self) -> None:
        """Follow the first rank's orders: a job, a loan, or None while there is nothing to do."""
        order: Any
        while (order := self.world.by_first(lambda: None)) != _STOP:
            if isinstance(order, tuple):
                self.lend(*order, None)  # type: ignore[call-arg]
            elif order:
                try:
                    for _ in self.pipe(order.model).stream(self.request(order)):
                        pass
                except Exception as error:
                    if not self.survives(error):
                        raise
                shutil.rmtree(self.folder(order), ignore_errors=True)


class Worker(Rank):
    """The first rank. `secret` lets its server borrow the pipelines."""

    def __init__(self, settings: Settings, name: str, world: Group = ALONE, secret: str | None = None) -> None:
        super().__init__(settings, name, world)
        self._jobs, self._inbox = Jobs(settings), queue.SimpleQueue[Ticket | loans.Loan]()
        self._previewers = {name: _previewer(model, settings.preview_decoder) for name, model in self.models.items()}
        self._decoding_shares = dict.fromkeys(self.models, DECODING_SHARE)
        self._port = loans.listen(secret, self._inbox) if secret else None
        self._attempts: dict[Future[None], Attempt] = {}
        self._encoders, self._ended = ThreadPoolExecutor(2, "encoder"), threading.Event()
        self._tickets: Tickets | None = None
        self._taken = 0

    def _beat(self) -> None:
        about = {"models": list(self.models), "port": self._port}
        self._jobs.beat(self.name, self.settings.worker_timeout, about)

    def _report(self) -> None:
        for attempt in self._attempts.copy().values():
            attempt.report()

    def _recover(self) -> None:
        self._beat()  # After a suspension, this worker would otherwise take itself for lost.
        self._jobs.recover()
        if self._tickets and not self.stopping:
            self._tickets.recover()
        folders = set(self._scratch.parent.glob("*"))
        for folder in folders - {self._scratch.with_name(worker.id) for worker in self._jobs.workers()}:
            shutil.rmtree(folder, ignore_errors=True)

    def _every(self, seconds: float, work: Callable[[], None]) -> threading.Thread:
        def repeat() -> None:
            while not self._ended.wait(seconds):
                try:
                    work()
                except Exception as error:  # The database may come back.
                    log.warning(f"the worker cannot reach its jobs: {getattr(error, 'orig', error)}")

        (thread := threading.Thread(target=repeat, daemon=True)).start()
        return thread

    def _settle(self, most: int) -> None:
        """Wait until no more than that many videos are still being encoded."""
        for number, future in enumerate(futures := list(self._attempts)):
            if future.done() or number < len(futures) - most:
                if error := future.exception():
                    log.warning(f"files of {self._attempts[future].job.id} were left behind: {error}")
                del self._attempts[future]

    def _make(self, job: Job, ticket: Ticket) -> None:
        previewer, share = self._previewers[job.model], self._decoding_shares[job.model]
        # The next job is fetched near the end, and not sooner, since an idle worker might be better for it.
        attempt, stream = Attempt(job, self._jobs, self.folder(job), previewer, share, ticket.used.set), None
        started, starting = time.monotonic(), Future[Any]()
        self._attempts[self._encoders.submit(lambda: attempt.store(starting.result()))] = attempt
        try:
            starting.set_result(stream := self.pipe(job.model).stream(self.request(job), callback=attempt.watch))
            attempt.make(stream)
            self._decoding_shares[job.model] = attempt.decoding_share
            say(f"{job.id}: made in {time.monotonic() - started:.1f} s")
        except BaseException as error:
            say(f"{job.id}: {error if isinstance(error, VcoreError | Refusal) else traceback.format_exc()}")
            attempt.abandon(error)
            if not isinstance(error, Exception) or not self.survives(error):
                raise
        finally:
            if stream is None:
                starting.set_result(None)

    def _take(self, ticket: Ticket) -> None:
        # A job that has lost a worker runs alone, so that if it kills this one too, no other is blamed twice.
        alone = any(job.attempts for job in self._jobs.some([ticket.job]))
        self._settle(0 if alone else 1)
        if job := self._jobs.claim(ticket.job, self.name):
            self.world.by_first(lambda: job)
            self._make(job, ticket)
        ticket.used.set()
        self._settle(0 if alone else 2)
        self._taken += 1
        if self._taken % _JOBS_A_COLLECTION == 0:
            gc.collect()

    def _work(self) -> None:
        while not self.stopping:
            try:
                item = self._inbox.get(timeout=_REPORT_SECONDS)
            except queue.Empty:
                self.world.by_first(lambda: None)  # The other ranks would not wait for ever.
                self._settle(2)
                continue
            if isinstance(item, Ticket):
                self._take(item)
            else:
                self.lend(*self.world.by_first(lambda: (item.model, item.target)), item.connection)  # noqa: B023
        self.world.by_first(lambda: _STOP)

    def run(self) -> None:
        """Until `stopping` is set, and the jobs in hand are finished."""
        self._beat()
        threads = [self._every(min(_BEAT_SECONDS, self.settings.worker_timeout / 4), self._beat)]
        threads += [self._every(_REPORT_SECONDS, self._report), self._every(_BEAT_SECONDS, self._recover)]
        try:
            self._tickets = Tickets(self._jobs, self.name, self.models, self._inbox)
            self._recover()
            say(f"the worker is ready, with {', '.join(self.models)} on {self._loaded.runtime.device}")
            self._work()
        finally:
            self.stopping = True
            self._settle(0)
            if self._tickets:
                self._tickets.close()
            self._ended.set()
            for thread in threads:
                thread.join()
            self._jobs.retire(self.name)
            self._jobs.close()
            shutil.rmtree(self._scratch, ignore_errors=True)
