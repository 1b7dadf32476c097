"""A worker's side of the queue: it takes tickets from DBOS, one for each model at a time."""

import queue
import threading
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from dbos import DBOS, DBOSPortableJSONSerializer

from vcore_serve.jobs import APPLICATION, TICKET, VERSION, Jobs, queue_of

_POLLING_SECONDS = 0.05


@dataclass
class Ticket:
    """Once it is `used`, DBOS brings the next."""

    job: str
    used: threading.Event = field(default_factory=threading.Event)


class Tickets:
    """Puts them in `inbox`. DBOS allows one of these in a process."""

    def __init__(self, jobs: Jobs, worker: str, models: Collection[str], inbox: "queue.SimpleQueue[Any]") -> None:
        self._jobs, self._inbox, self._lock, self._open = jobs, inbox, threading.Lock(), True
        self._held: dict[int, Ticket] = {}
        DBOS(
            config={
                "name": APPLICATION,
                "system_database_url": jobs.url,
                "application_version": str(VERSION),
                "executor_id": worker,
                "serializer": DBOSPortableJSONSerializer(),
                "run_migrations": False,
                "log_level": "ERROR",
            }
        )

        # The jobs count their own attempts, since a worker can die with a ticket that it has not started on.
        @DBOS.workflow(name=TICKET, max_recovery_attempts=None)
        def ticket(job: str) -> None:
            self._hold(Ticket(job))

        DBOS.listen_queues([queue_of(model) for model in models])
        for model in models:
            jobs.open_queue(model, _POLLING_SECONDS)
        DBOS.launch()

    def _hold(self, ticket: Ticket) -> None:
        with self._lock:
            if not self._open:
                self._jobs.enqueue(ticket.job)
                return
            self._held[id(ticket)] = ticket
        self._inbox.put(ticket)
        ticket.used.wait()
        with self._lock:
            del self._held[id(ticket)]

    def recover(self) -> None:
        """Put back the tickets that lost workers held."""
        holders = {ticket.executor_id for ticket in self._jobs.tickets("PENDING")}
        if lost := holders - {worker.id for worker in self._jobs.workers()}:
            DBOS.recover_workflows(sorted(lost))

    def close(self) -> None:
        """Take no more, and leave those that wait here to other workers."""
        DBOS.destroy(destroy_registry=True)
        with self._lock:
            self._open = False
            for ticket in self._held.values():
                self._jobs.enqueue(ticket.job)
                ticket.used.set()
