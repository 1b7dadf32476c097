"""The routes under /v1."""

import json
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel
from starlette.concurrency import run_in_threadpool
from starlette.responses import FileResponse, StreamingResponse
from starlette.types import Receive, Scope, Send

from vcore_serve.errors import Json, Refusal
from vcore_serve.events import Feed
from vcore_serve.intake import MAX_FILES, from_form
from vcore_serve.jobs import ID, Job
from vcore_serve.schema import body_schema
from vcore_serve.service import Service

_FORMS = ("multipart/form-data", "application/x-www-form-urlencoded")
_TYPES = {".mp4": "video/mp4", ".webp": "image/webp"}
_POLL_MILLISECONDS = 50, 1000


class Failure(BaseModel):
    code: str
    message: str


class Video(BaseModel):
    """OpenAI's video object. The fields from `stage` on are vcore's own."""

    id: str
    object: Literal["video"]
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int
    prompt: str
    seconds: str
    size: str
    created_at: int
    completed_at: int | None
    expires_at: int | None
    error: Failure | None
    stage: str | None
    seconds_left: float | None
    attempts: int
    settings: dict[str, Any]
    inputs: dict[str, str | list[str]]
    variants: list[str]


class Page(BaseModel):
    object: Literal["list"]
    data: list[Video]
    first_id: str | None
    last_id: str | None
    has_more: bool


class Mistake(Failure):
    type: str
    param: str | None
    fields: dict[str, str]


class Error(BaseModel):
    error: Mistake


@asynccontextmanager
async def _fields(request: Request, most: int) -> AsyncIterator[dict[str, Any]]:
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind in _FORMS:
        async with request.form(max_files=MAX_FILES, max_part_size=most) as form:
            yield from_form(form.multi_items())
        return
    if kind != "application/json":
        raise Refusal(415, "unsupported_media_type", "send multipart/form-data or application/json")
    try:
        values = json.loads(await request.body())
    except (ValueError, RecursionError) as error:
        raise Refusal(400, "invalid_json", f"the body is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise Refusal(400, "invalid_json", "the body must be a JSON object")
    yield values


class _Copy(FileResponse):
    """Removes its file however the answer ends. A background task would not run after a bad range."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await super().__call__(scope, receive, send)
        finally:
            Path(self.path).unlink()


def _file(service: Service, key: str) -> Response:
    """With ranges, so that players can seek. Only our own formats get a type, so an upload is never shown as a page."""
    storage = service.jobs.storage
    try:
        path = storage.local / key if storage.local else storage.get(key, service.scratch / secrets.token_hex(8))
        status = path.stat()
    except FileNotFoundError:
        raise Refusal(404, "not_found", "this video's file is gone") from None
    headers = {"cache-control": "private, max-age=3600", "etag": f'"{key}"'}
    kind = _TYPES.get(PurePosixPath(key).suffix, "application/octet-stream")
    return (FileResponse if storage.local else _Copy)(path, 200, headers, kind, stat_result=status)


def router(service: Service) -> APIRouter:
    api = APIRouter(prefix="/v1", responses={"4XX": {"model": Error}})
    schemas = [body_schema(name, model.pipe.request_type) for name, model in service.models.items()]
    schema = {"schema": schemas[0] if len(schemas) == 1 else {"anyOf": schemas}}
    body = {"requestBody": {"required": True, "content": dict.fromkeys((_FORMS[0], "application/json"), schema)}}

    def answer(job: Job) -> Json:
        """The client keeps the first interval that it is told, so a job with no estimate yet gets a short one."""
        least, most = _POLL_MILLISECONDS
        wait = 100 * job.seconds_left if job.seconds_left else least * service.jobs.waiting_before(job)
        return Json(service.describe(job), headers={"openai-poll-after-ms": str(int(min(max(wait, least), most)))})

    async def submit(request: Request, renamed: dict[str, str]) -> Response:
        async with _fields(request, service.settings.max_upload) as given:
            given = {renamed.get(name, name): value for name, value in given.items()}
            if missing := [name for name, field in renamed.items() if not given.get(field)]:
                raise Refusal.of(missing[0], "it is required")
            return Json(service.describe(await run_in_threadpool(service.submit, given)))

    @api.post("/videos", response_model=Video, openapi_extra=body)
    async def create(request: Request) -> Response:
        """Start a job. An input is an uploaded file, a data URL, or the id of a finished video."""
        return await submit(request, {})

    @api.post("/videos/extensions", response_model=Video)
    async def extend(request: Request) -> Response:
        """As creating a video, with `video` for `extend`."""
        return await submit(request, {"video": "extend"})

    @api.get("/videos", response_model=Page)
    def page(
        after: Annotated[str | None, Query(pattern=ID)] = None,
        limit: Annotated[int, Query(ge=0, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        jobs = service.jobs.page(after, limit + 1, order == "desc")
        ids = [job.id for job in jobs[:limit]] or [None]
        data = {"object": "list", "data": list(map(service.describe, jobs[:limit]))}
        return Json(data | {"first_id": ids[0], "last_id": ids[-1], "has_more": len(jobs) > limit})

    @api.get("/videos/{video_id}", response_model=Video)
    def retrieve(video_id: str) -> Response:
        return answer(service.find(video_id))

    @api.delete("/videos/{video_id}")
    def delete(video_id: str) -> Response:
        """Delete a video and its inputs. A job that waits or runs is stopped."""
        service.jobs.delete(service.find(video_id).id)
        return Json({"id": video_id, "deleted": True, "object": "video.deleted"})

    @api.get("/videos/{video_id}/content", response_class=FileResponse)
    def content(video_id: str, variant: str = "video") -> Response:
        """The MP4, its `thumbnail`, or another of the video's `variants`. A job that runs has a `preview`."""
        job = service.find(video_id)
        if variant == "preview" and (picture := service.jobs.preview(job.id)):
            return Response(picture, headers={"cache-control": "no-store"}, media_type=_TYPES[".webp"])
        return _file(service, service.result(job, variant))

    @api.get("/videos/{video_id}/inputs/{name}", response_class=FileResponse)
    def input_file(video_id: str, name: str) -> Response:
        """A file that the video's `inputs` name."""
        inputs = service.find(video_id).inputs.values()
        if not any(name in (names if isinstance(names, list) else [names]) for names in inputs):
            raise Refusal.of("name", "this video has no such input", 404, "not_found")
        return _file(service, f"{video_id}/inputs/{name}")

    @api.get("/videos/{video_id}/events", response_class=StreamingResponse)
    def events(video_id: str) -> Response:
        """Server-sent events, until the job ends."""
        return Feed(service, service.find(video_id).id).response()

    @api.get("/events", response_class=StreamingResponse)
    def all_events() -> Response:
        """Server-sent events of all jobs, without end."""
        return Feed(service, None).response()

    @api.get("/models")
    def models() -> Response:
        return Json({"object": "list", "data": list(map(service.describe_model, service.models.values()))})

    @api.get("/models/{model:path}")
    def model(model: str) -> Response:
        return Json(service.describe_model(service.model(model)))

    return api
