"""Progress and previews as server-sent events: `video`, `preview` and `deleted`."""

import asyncio
import base64
import json
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.responses import StreamingResponse

from vcore_serve.jobs import UNFINISHED, VISIBLE
from vcore_serve.service import Service

_TICK_SECONDS, _QUIET_TICKS = 0.1, 100


def _event(name: str, data: Any) -> str:
    return f"event: {name}\ndata: {json.dumps(data)}\n\n"


class Feed:
    """What has changed in one job, or in all. A slow client gets the newest state, and nothing piles up for it."""

    def __init__(self, service: Service, id: str | None) -> None:
        self._service, self._id = service, id
        self._newest = service.jobs.newest()
        self._seen: dict[str, Any] = {id: None} if id else {}
        self._previews: dict[str, int] = {}

    def _changes(self) -> Iterator[str]:
        jobs = self._service.jobs
        rows = jobs.some([self._id]) if self._id else [x for x in jobs.states(self._newest) if x.status in VISIBLE]
        states, self._newest = {row.id: row for row in rows}, max([self._newest, *(row.number for row in rows)])
        changed = {id for id in {*states, *self._seen} if id not in states or states[id] != self._seen.get(id)}
        found = jobs.some(changed) if changed else ()
        for job in found:
            yield _event("video", self._service.describe(job))
            if job.previews > self._previews.get(job.id, 0) and (picture := jobs.preview(job.id)):
                self._previews[job.id], text = job.previews, base64.b64encode(picture).decode()
                yield _event("preview", {"id": job.id, "image_url": f"data:image/webp;base64,{text}"})
        for id in (gone := changed - {job.id for job in found}):
            yield _event("deleted", {"id": id})
        gone |= {job.id for job in found if job.status not in UNFINISHED}
        self._seen = {id: state for id, state in states.items() if id not in gone}
        self._previews = {id: count for id, count in self._previews.items() if id in self._seen}

    async def _events(self) -> AsyncIterator[str]:
        quiet = _QUIET_TICKS
        while not self._service.closing and (self._seen or not self._id):
            text = await run_in_threadpool(lambda: "".join(self._changes()))
            if text or (quiet := quiet + 1) > _QUIET_TICKS:
                quiet = 0
                yield text or ":\n\n"  # A comment keeps proxies from hanging up.
            await asyncio.sleep(_TICK_SECONDS)

    def response(self) -> StreamingResponse:
        headers = {"cache-control": "no-store", "x-accel-buffering": "no"}
        return StreamingResponse(self._events(), headers=headers, media_type="text/event-stream")
