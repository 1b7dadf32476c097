"""The jobs, and the workers that are alive.

A job's row says what state it is in. DBOS queues a ticket for it, written in the same transaction, and hands that to
one worker. A ticket for a job that no longer waits does nothing, and only a job's latest attempt can write to its row,
so a job has one result however often it is started.
"""

import secrets
import time
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import sqlalchemy as sa
from dbos import DBOS, DBOSClient, DBOSPortableJSONSerializer, EnqueueOptions

from vcore.errors import VcoreError
from vcore_serve.settings import Settings
from vcore_serve.storage import Storage

VERSION = 1
APPLICATION, TICKET = "vcore", "ticket"
MAX_ATTEMPTS = 3
QUEUED, RUNNING, COMPLETED, FAILED = VISIBLE = "queued", "in_progress", "completed", "failed"
UNFINISHED = QUEUED, RUNNING
# Clients see neither of these. They mark files to remove, should the server die while it writes or removes them.
RECEIVING, DELETED = "receiving", "deleted"
_SECONDS_TO_RECEIVE = 3600
ID = r"^video_[0-9a-f]{32}$"
_SET_UP_LOCK = 0x76636F7265

Job = sa.Row[*tuple[Any, ...]]
_schema = sa.MetaData()
_about = sa.Table("vcore_about", _schema, sa.Column("version", sa.Integer), sa.Column("storage", sa.Text))
jobs = sa.Table(
    "vcore_jobs",
    _schema,
    sa.Column("number", sa.Integer, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("model", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("bytes", sa.BigInteger, nullable=False, default=0),
    sa.Column("created_at", sa.Double, nullable=False, default=time.time),
    sa.Column("completed_at", sa.Double, index=True),
    sa.Column("attempts", sa.Integer, nullable=False, default=0),
    sa.Column("worker", sa.Text),
    sa.Column("progress", sa.Integer, nullable=False, default=0),
    sa.Column("stage", sa.Text),
    sa.Column("seconds_left", sa.Double),
    sa.Column("previews", sa.Integer, nullable=False, default=0),
    sa.Column("format", sa.JSON, nullable=False),  # num_frames, height, width and fps.
    sa.Column("inputs", sa.JSON, nullable=False),  # The names of each input's files.
    sa.Column("outputs", sa.JSON),  # The name of each variant's file.
    sa.Column("error", sa.JSON),
    sa.Column("settings", sa.JSON, nullable=False),
    sa.Column("preview", sa.LargeBinary),
    sa.Index("vcore_jobs_by_status", "status", "bytes"),
    sqlite_autoincrement=True,
)
_workers = sa.Table(
    "vcore_workers",
    _schema,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("until", sa.Double, nullable=False),
    sa.Column("models", sa.JSON, nullable=False),
    sa.Column("port", sa.Integer),
)
_COLUMNS = [column for column in jobs.c if column.name != "preview"]
_IDLE: dict[str, Any] = {"stage": None, "seconds_left": None, "preview": None}


def new_id() -> str:
    """Ids sort by time, so that a page's cursor still works once its video is deleted."""
    return f"video_{time.time_ns():016x}{secrets.token_hex(8)}"


def queue_of(model: str) -> str:
    return f"vcore:{model}"


class Jobs:
    def __init__(self, settings: Settings) -> None:
        try:
            settings.data.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise VcoreError(f"cannot use {settings.data} for data: {error.strerror}") from None
        self.storage = Storage(settings)
        # The database's clock, since those of the machines may differ.
        if settings.database:
            url = sa.make_url(settings.database).set(drivername="postgresql+psycopg")
            self._now = sa.literal_column("extract(epoch from now())", sa.Double)
            self.engine = sa.create_engine(url, pool_pre_ping=True, connect_args={"connect_timeout": 10})
            self._quick = self.engine
        else:
            url = sa.URL.create("sqlite", database=str(settings.data / "jobs.sqlite"))
            self._now = sa.literal_column("((julianday('now') - 2440587.5) * 86400)", sa.Double)
            options = {"timeout": 30, "isolation_level": "IMMEDIATE"}
            self.engine, self._quick = (sa.create_engine(url, connect_args=options) for _ in range(2))
            # Claims and progress do not wait for the disk. If a power cut loses them, the job is simply still queued.
            sa.event.listen(self._quick, "connect", lambda db, _: db.execute("PRAGMA synchronous=NORMAL"))
        self.url = url.render_as_string(hide_password=False)
        try:
            self._set_up(url)
        except sa.exc.DBAPIError as error:
            raise VcoreError(f"cannot use the database {url}: {str(error.orig).strip()}") from None
        self._queue = DBOSClient(
            system_database_engine=self.engine,
            serializer=DBOSPortableJSONSerializer(),  # Its default is pickle.
            application_name=APPLICATION,
            retry_connection_errors=False,
        )

    def _set_up(self, url: sa.URL) -> None:
        with self.engine.begin() as db:
            if db.dialect.name == "sqlite":
                db.exec_driver_sql("PRAGMA journal_mode=WAL")
                db.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                db.execute(sa.select(sa.func.pg_advisory_xact_lock(_SET_UP_LOCK)))
            _schema.create_all(db)
            about = db.execute(_about.select()).first()
            identity = self.storage.identity(create=about is None)
            if about is None:
                db.execute(_about.insert().values(version=VERSION, storage=identity))
            elif about.version != VERSION:
                raise VcoreError(f"the database {url} is of version {about.version}, and this vcore reads {VERSION}")
            elif about.storage != identity:
                raise VcoreError(f"the videos of the database {url} lie in another storage. Give the same --storage")
        DBOS.migrate(self.url)

    def close(self) -> None:
        self._queue.destroy()
        self.engine.dispose()
        self._quick.dispose()

    def _rows(self, statement: sa.Executable) -> Sequence[Job]:
        with self.engine.begin() as db:
            return db.execute(statement).all()

    def _change(self, *where: sa.ColumnElement[bool], durable: bool = True, **values: Any) -> Job | None:
        with (self.engine if durable else self._quick).begin() as db:
            return db.execute(jobs.update().where(*where).values(values).returning(*_COLUMNS)).one_or_none()

    def _enqueue(self, db: sa.Connection, job: Job) -> None:
        """A job that starts again keeps its place."""
        options: EnqueueOptions = {"workflow_name": TICKET, "queue_name": queue_of(job.model), "priority": job.number}
        self._queue.enqueue_in_transaction(db, options | {"app_version": str(VERSION)}, job.id)

    # What a server does.

    def add(self, id: str, status: str, **values: Any) -> Job:
        """`QUEUED`, or `RECEIVING` until `enqueue` if it has files to store."""
        with self.engine.begin() as db:
            job = db.execute(jobs.insert().values(id=id, status=status, **values).returning(*_COLUMNS)).one()
            if status == QUEUED:
                self._enqueue(db, job)
        return job

    def enqueue(self, id: str) -> Job | None:
        """Give a job that waits a new ticket."""
        waiting = jobs.update().where(jobs.c.id == id, jobs.c.status.in_((RECEIVING, QUEUED)))
        with self.engine.begin() as db:
            if job := db.execute(waiting.values(status=QUEUED).returning(*_COLUMNS)).first():
                self._enqueue(db, job)
        return job

    def some(self, ids: Collection[str]) -> Sequence[Job]:
        found = self._rows(sa.select(*_COLUMNS).where(jobs.c.id.in_(ids)).order_by(jobs.c.number))
        return [job for job in found if job.status in VISIBLE]

    def page(self, after: str | None, limit: int, descending: bool) -> Sequence[Job]:
        query = sa.select(*_COLUMNS).where(jobs.c.status.not_in((RECEIVING, DELETED))).limit(limit)
        if after:
            query = query.where(jobs.c.id < after if descending else jobs.c.id > after)
        return self._rows(query.order_by(jobs.c.id.desc() if descending else jobs.c.id))

    def newest(self) -> int:
        return self._rows(sa.select(sa.func.max(jobs.c.number)))[0][0] or 0

    def waiting_before(self, job: Job) -> int:
        return self._rows(sa.select(sa.func.count()).where(jobs.c.status == QUEUED, jobs.c.number < job.number))[0][0]

    def states(self, after: int) -> Sequence[Job]:
        """A little about each job that is unfinished, or newer than that number: enough to see what has changed."""
        query = sa.select(*jobs.c["id", "number", "status", "progress", "stage", "seconds_left", "previews"])
        return self._rows(sa.union(query.where(jobs.c.status.in_(UNFINISHED)), query.where(jobs.c.number > after)))

    def preview(self, id: str) -> bytes | None:
        return next((row.preview for row in self._rows(sa.select(jobs.c.preview).where(jobs.c.id == id))), None)

    def totals(self) -> tuple[dict[str, int], int]:
        """How many jobs have each status, and the bytes of all their files."""
        rows = self._rows(sa.select(jobs.c.status, sa.func.count(), sa.func.sum(jobs.c.bytes)).group_by(jobs.c.status))
        counts = {status: count for status, count, _ in rows}
        return {status: counts.get(status, 0) for status in VISIBLE}, sum(int(size) for *_, size in rows)

    def delete(self, id: str) -> None:
        """Its worker stops when it next reports."""
        self._change(jobs.c.id == id, status=DELETED)
        with suppress(OSError):  # `sweep` tries again.
            self.storage.remove(id)
            self._rows(jobs.delete().where(jobs.c.id == id).returning(jobs.c.id))

    def sweep(self, seconds_to_keep: float | None) -> None:
        """Remove what has expired or was left half done, and the tickets that are used."""
        rules = [jobs.c.status == DELETED]
        rules.append((jobs.c.status == RECEIVING) & (jobs.c.created_at < time.time() - _SECONDS_TO_RECEIVE))
        rules += [jobs.c.completed_at < time.time() - seconds_to_keep] if seconds_to_keep else []
        for job in self._rows(sa.union(*(sa.select(jobs.c.id).where(rule) for rule in rules))):
            self.delete(job.id)
        self._queue.delete_workflows([ticket.workflow_id for ticket in self.tickets("SUCCESS")])

    # What a worker does.

    def open_queue(self, model: str, polling_seconds: float) -> None:
        self._queue.register_queue(queue_of(model), worker_concurrency=1, polling_interval_sec=polling_seconds)

    def tickets(self, status: str) -> Sequence[Any]:
        return self._queue.list_workflows(name=TICKET, status=status, limit=500, load_input=False, load_output=False)

    def claim(self, id: str, worker: str) -> Job | None:
        values = {"status": RUNNING, "worker": worker, "attempts": jobs.c.attempts + 1}
        return self._change(jobs.c.id == id, jobs.c.status == QUEUED, durable=False, **values)

    def report(self, job: Job, **values: Any) -> bool:
        """False if the job was deleted, or given to another worker."""
        own = jobs.c.id == job.id, jobs.c.attempts == job.attempts, jobs.c.status == RUNNING
        return self._change(*own, durable=False, **values) is not None

    def end(self, job: Job, status: str, **values: Any) -> bool:
        """As `report`. It may be repeated, when the database's answer was lost."""
        own = jobs.c.id == job.id, jobs.c.attempts == job.attempts, jobs.c.status.in_((RUNNING, status))
        return self._change(*own, status=status, completed_at=time.time(), **_IDLE, **values) is not None

    def beat(self, worker: str, seconds: float, about: Mapping[str, Any]) -> None:
        """Promise to be heard from again within that time."""
        values = {"until": self._now + seconds, **about}
        with self.engine.begin() as db:
            if not db.execute(_workers.update().where(_workers.c.id == worker).values(values)).rowcount:
                db.execute(_workers.insert().values(id=worker, **values))

    def workers(self) -> Sequence[Job]:
        return self._rows(_workers.select().where(_workers.c.until > self._now))

    def retire(self, prefix: str) -> None:
        """Say that the workers whose names begin so are gone, so that nobody waits for their time to run out."""
        self._rows(_workers.delete().where(_workers.c.id.startswith(prefix)).returning(_workers.c.id))

    def recover(self) -> None:
        """Queue the jobs of lost workers again, unless they have been tried too often."""
        alive = sa.select(_workers.c.id).where(_workers.c.until > self._now)
        lost = (jobs.c.status == RUNNING) & jobs.c.worker.not_in(alive)
        for job in self._rows(sa.select(*_COLUMNS).where(lost)):
            if job.attempts >= MAX_ATTEMPTS:
                message = f"its worker was lost {job.attempts} times while making it, perhaps for lack of memory"
                self.end(job, FAILED, error={"code": "worker_lost", "message": message})
                continue
            same = jobs.update().where(lost, jobs.c.id == job.id, jobs.c.attempts == job.attempts)
            with self.engine.begin() as db:
                if db.execute(same.values(status=QUEUED, progress=0, **_IDLE)).rowcount:
                    self._enqueue(db, job)
