"""The server's API, with the standard library alone."""

import json
import os
import urllib.error
import urllib.request
from typing import Any

_SECONDS_TO_ANSWER = 120


class ServerError(Exception):
    """`status` is None if the server did not answer."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(f"vcore: {message}")
        self.status = status


def _base(url: str) -> str:
    return url.strip().rstrip("/").removesuffix("/v1")


class Client:
    """Workflows are shared, and saved inside videos. So the key is not in one, and goes to no server that one names."""

    def __init__(self, url: str) -> None:
        own = _base(os.environ.get("VCORE_URL") or "http://127.0.0.1:8000")
        self._url = _base(url) or own
        self._key = os.environ.get("VCORE_API_KEY") if self._url == own else None
        if not self._url.startswith(("http://", "https://")):
            raise ServerError(f"a server's address begins with http:// or https://, unlike {self._url!r}")

    def read(self, path: str, method: str = "GET", body: Any = None) -> bytes:
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(f"{self._url}/v1/{path}", data, headers, method=method)
        if self._key:
            request.add_unredirected_header("Authorization", f"Bearer {self._key}")
        try:
            with urllib.request.urlopen(request, timeout=_SECONDS_TO_ANSWER) as response:
                return bytes(response.read())
        except urllib.error.HTTPError as error:
            with error:
                is_ours = error.headers.get_content_type() == "application/json"
                message = json.load(error)["error"]["message"] if is_ours else f"{self._url} answered {error.code}"
            advice = "start ComfyUI with this server's address in VCORE_URL, and its key in VCORE_API_KEY"
            raise ServerError(advice if error.code == 401 else message, error.code) from None
        except OSError as error:
            raise ServerError(
                f"cannot reach {self._url}: {getattr(error, 'reason', error)}. Start `vcore serve`"
            ) from None

    def json(self, path: str, method: str = "GET", body: Any = None) -> Any:
        return json.loads(self.read(path, method, body))
