"""The web application. Every route that is added here stands behind the guard."""

import logging
from importlib.metadata import version
from pathlib import Path

import sqlalchemy as sa
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import FileResponse

from vcore_serve import api, metrics, play
from vcore_serve.errors import Json, Refusal
from vcore_serve.guard import COOKIE, Guard, session_of
from vcore_serve.service import Service

log = logging.getLogger("vcore")

STATIC = Path(__file__).with_name("static")
# Windows' registry may hold other types for these, and browsers would then refuse the files.
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}


def _refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case RequestValidationError():
            return Refusal.of(str(error.errors()[0]["loc"][-1]), error.errors()[0]["msg"])
        case HTTPException():
            return Refusal(error.status_code, "invalid_request", error.detail)
        case ClientDisconnect():
            return Refusal(400, "invalid_request", "the request was cut short")
        case sa.exc.OperationalError():
            log.warning(f"cannot reach the database: {error.orig}")
            return Refusal(503, "database_unavailable", "the server cannot reach its database")
    return Refusal(500, "internal_error", "the server failed. Its log has the details")


def make_app(service: Service) -> FastAPI:
    # FastAPI's own pages of documentation load their scripts from other hosts.
    app = FastAPI(title="vcore", version=version("vcore-serve"), docs_url=None, redoc_url=None)
    registry, files = metrics.registry_of(service), {file.name: file for file in STATIC.iterdir()}
    app.add_middleware(Guard, settings=service.settings)
    app.add_middleware(metrics.Timed, registry=registry)
    for kind in (Refusal, RequestValidationError, HTTPException, ClientDisconnect, sa.exc.OperationalError, Exception):
        app.add_exception_handler(kind, lambda request, error: _refusal(error).response())
    app.include_router(api.router(service))
    app.include_router(play.router(service))

    @app.get("/static/{name}", include_in_schema=False)
    def static(name: str) -> Response:
        if name not in files:
            raise HTTPException(404)
        return FileResponse(files[name], headers={"cache-control": "no-cache"}, media_type=_TYPES[files[name].suffix])

    @app.get("/", include_in_schema=False)
    def studio() -> Response:
        return static("index.html")

    @app.post("/session", include_in_schema=False)
    def session(request: Request) -> Response:
        """Trade the API key for a cookie."""
        response, secure = Response(status_code=204), request.headers.get("origin", "").startswith("https:")
        if key := service.settings.api_key:
            response.set_cookie(COOKIE, session_of(key), secure=secure, httponly=True, samesite="strict")
        return response

    @app.get("/health")
    def health() -> Response:
        """200 while jobs are accepted, which they are without a worker too."""
        status = {"status": "draining" if service.draining else "ok", "workers": len(service.jobs.workers())}
        return Json(status, 503 if service.draining else 200)

    @app.get("/metrics", response_class=Response)
    def prometheus() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    return app
