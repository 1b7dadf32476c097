"""Stands before every route, WebSockets too: who may ask, from which page, and with how many bytes."""

import hmac
import re

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from vcore_serve.errors import Refusal
from vcore_serve.settings import Settings, is_loopback

COOKIE = "vcore_session"
_OPEN = re.compile(r"/|/health|/static/[\w.-]+")
_HOST = re.compile(r"(?:\[([^\]]+)\]|([^:]+))(?::\d+)?")
_HEADERS = {
    "content-security-policy": (
        "default-src 'self'; img-src 'self' data: blob:; media-src 'self' blob:; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


def session_of(key: str) -> str:
    """The page's cookie, which it needs since a <video> sends no headers."""
    return hmac.new(key.encode(), b"vcore session", "sha256").hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


class Guard:
    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app, self._key, self._most = app, settings.api_key, settings.max_upload

    def _too_large(self) -> Refusal:
        return Refusal(
            413, "too_large", f"a request may have {self._most.human_readable()} with its files (--max-upload)"
        )

    def _check(self, request: HTTPConnection) -> None:
        headers, path = request.headers, request.scope["path"]
        host, origin = headers.get("host", ""), headers.get("origin")
        # Another site can point its own name at this machine, but cannot know the key.
        if not self._key and not ((match := _HOST.fullmatch(host)) and is_loopback(match[1] or match[2])):
            raise Refusal(403, "bad_host", "without an API key, this server answers only as localhost")
        foreign = origin is not None and origin.lower() not in (f"http://{host.lower()}", f"https://{host.lower()}")
        # A picture or a video on another site's page is fetched without an Origin. A link to our page is harmless.
        if foreign or (headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and path != "/"):
            raise Refusal(403, "bad_origin", "other sites' pages may not use this server")
        if self._key and not _OPEN.fullmatch(path):
            scheme, _, token = headers.get("authorization", "").partition(" ")
            has_key = scheme.lower() == "bearer" and _same(token, self._key)
            if not has_key and not _same(request.cookies.get(COOKIE, ""), session_of(self._key)):
                raise Refusal(401, "invalid_api_key", "send this server's API key, as in: Authorization: Bearer KEY")
        if (length := headers.get("content-length", "")).isdecimal() and int(length) > self._most:
            raise self._too_large()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        received = 0

        async def counted() -> Message:
            nonlocal received
            message = await receive()
            if (received := received + len(message.get("body", b""))) > self._most:
                raise self._too_large()
            return message

        async def marked(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        try:
            self._check(HTTPConnection(scope))
        except Refusal as refusal:
            if scope["type"] == "websocket":
                return await send({"type": "websocket.close", "code": 1008})
            return await refusal.response()(scope, receive, marked)
        return await self._app(scope, counted, marked)
