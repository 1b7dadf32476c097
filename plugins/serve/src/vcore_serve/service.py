"""What the routes do, apart from HTTP."""

import hashlib
import re
import secrets
import socket
import tempfile
import threading
from collections.abc import Mapping
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from vcore.errors import suggest
from vcore_serve import loans
from vcore_serve.attempt import FORMAT
from vcore_serve.catalog import Served, lora_files, open_models
from vcore_serve.errors import Refusal, without_paths
from vcore_serve.game import is_playable
from vcore_serve.intake import Intake, length_of
from vcore_serve.jobs import COMPLETED, ID, QUEUED, RECEIVING, UNFINISHED, Job, Jobs, new_id
from vcore_serve.schema import body_schema, is_shown
from vcore_serve.settings import Settings


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings, self.models, self.jobs = settings, open_models(settings), Jobs(settings)
        self.scratch, self.secret = settings.data / "uploads", secrets.token_hex()
        self.draining = self.closing = False
        """First it takes no new jobs. When those that run are finished, it ends its streams too."""
        self.prefix = hashlib.sha256(repr((socket.gethostname(), settings.data)).encode()).hexdigest()[:16] + "-"
        """Begins the name of this server's own worker, also after a restart."""
        self.seconds_to_keep = settings.expire_hours and 3600 * settings.expire_hours
        # A pipeline serves one thread at a time, and so only one request's inputs are in memory.
        self._checking, self._admitting = threading.Lock(), threading.Lock()
        self._arriving: set[str] = set()

    def model(self, name: Any) -> Served:
        if name in (None, ""):
            return next(iter(self.models.values()))
        if not isinstance(name, str) or name not in self.models:
            message = f"this server has none named {name!r:.80}. {suggest(str(name)[:80], self.models)}"
            raise Refusal.of("model", message, 404, "model_not_found")
        return self.models[name]

    def find(self, id: str, field: str = "video_id") -> Job:
        for job in self.jobs.some([id]) if re.fullmatch(ID, id) else ():
            return job
        raise Refusal.of(field, f"there is no video {id!r:.80}", 404, "not_found")

    def result(self, job: Job, variant: str, field: str = "video_id") -> str:
        """Its key in the storage."""
        if job.status != COMPLETED:
            raise Refusal.of(field, f"the video's status is {job.status}, so it has no content", 409, "not_completed")
        if variant not in job.outputs:
            raise Refusal.of("variant", f"this video has no {variant!r:.40}. {suggest(variant[:40], job.outputs)}")
        return f"{job.id}/{job.attempts}/{job.outputs[variant]}"

    def _fetch(self, field: str, id: str, file: Path) -> Path:
        try:
            return self.jobs.storage.get(self.result(self.find(id, field), "video", field), file)
        except FileNotFoundError:
            raise Refusal.of(field, "that video's file is gone", 404, "not_found") from None

    def _admit(self, size: int) -> None:
        arriving = len(self._arriving)  # First, or one that is queued meanwhile would be in neither count.
        (counts, stored), limits = self.jobs.totals(), self.settings
        if sum(counts[status] for status in UNFINISHED) + arriving >= limits.max_queue:
            raise Refusal(429, "queue_full", f"{limits.max_queue} jobs are waiting, the limit (--max-queue). Try later")
        if stored + size >= limits.max_disk:
            message = f"videos may take {limits.max_disk.human_readable()} here (--max-disk). Delete some"
            raise Refusal(429, "storage_full", message)

    def submit(self, given: Mapping[str, Any]) -> Job:
        """Takes the fields of `POST /v1/videos`. Once it returns, the job outlives any crash."""
        if self.draining:
            raise Refusal(503, "draining", "the server is stopping, and takes no new jobs")
        model, id = self.model(given.get("model")), new_id()
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            intake = Intake(model, self.settings, Path(folder), self._fetch)
            intake.read({name: value for name, value in given.items() if name != "model"})
            with self._checking:
                request = intake.check()
            format = request.model_dump(include=set(FORMAT)) | {"num_frames": length_of(request)}
            size = sum(file.stat().st_size for file in intake.files.values())
            values = {"model": model.name, "settings": intake.settings, "inputs": intake.inputs, "format": format}
            with self._admitting:
                self._admit(size)
                job = self.jobs.add(id, RECEIVING if intake.files else QUEUED, bytes=size, **values)
                if not intake.files:
                    return job
                self._arriving.add(id)
            try:
                for name, file in intake.files.items():
                    self.jobs.storage.put(file, f"{id}/inputs/{name}")
                return self.jobs.enqueue(id) or job
            except Exception:
                self.jobs.delete(id)
                raise
            finally:
                self._arriving.discard(id)

    def borrow(self, model: str, target: str) -> Connection:
        """A connection to `target` in this server's own worker, as `vcore_serve.loans` describes."""
        name = self.model(model).name
        for worker in () if self.draining else self.jobs.workers():
            if worker.id.startswith(self.prefix) and worker.port:
                with suppress(OSError, EOFError):
                    return loans.ask(worker.port, self.secret, name, target)
        raise Refusal(409, "no_worker", "this needs the server's own worker, which is not running")

    def describe(self, job: Job) -> dict[str, Any]:
        """OpenAI's video object, and more."""
        format, ended = job.format, job.completed_at
        return {
            "id": job.id,
            "object": "video",
            "model": job.model,
            "status": job.status,
            "progress": job.progress,
            "prompt": job.settings["prompt"],
            "seconds": f"{round(format['num_frames'] / format['fps'], 2):g}",
            "size": f"{format['width']}x{format['height']}",
            "created_at": int(job.created_at),
            "completed_at": ended and int(ended),
            "expires_at": int(ended + self.seconds_to_keep) if ended and self.seconds_to_keep else None,
            "error": job.error,
            "stage": job.stage,
            "seconds_left": job.seconds_left,
            "attempts": job.attempts,
            "settings": job.settings,
            "inputs": job.inputs,
            "variants": list(job.outputs or ()),
        }

    def describe_model(self, model: Served) -> dict[str, Any]:
        """OpenAI's model object, with what a form needs."""
        pipe, schema = model.pipe, body_schema(model.name, model.pipe.request_type)
        with self._checking:
            usual = pipe.defaults(**model.defaults)
        shown = {name for name in schema["properties"] if is_shown(name, schema["properties"])} - {"prompt", "seed"}
        return {
            "id": model.name,
            "object": "model",
            "created": 0,
            "owned_by": "vcore",
            "notice": without_paths(pipe.checkpoint.notice or ""),
            "schema": schema,
            "defaults": usual.model_dump(mode="json", include=shown, exclude_none=True),
            "size_rule": {name: getattr(pipe.model.size_rule, name) for name in ("side", "frames", "first_frames")},
            "takes_image": pipe.model.takes_image,
            "playable": is_playable(pipe),
            "loras": list(lora_files(self.settings.loras)),
            "workers": sum(model.name in worker.models for worker in self.jobs.workers()),
        }
