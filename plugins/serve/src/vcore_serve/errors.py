"""Errors as clients get them."""

import json
import re
from collections.abc import Mapping
from typing import Any

from starlette.responses import JSONResponse

# The folders of an absolute path, on any system, or the start of a URL.
_FOLDERS = re.compile(r"""(?<![\w.)>])(?:\w+://|[A-Za-z]:\\|/(?=\S))(?:[^/\\\n'":,;]*[/\\])+""")


def without_paths(message: str) -> str:
    return _FOLDERS.sub("", message)


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return json.dumps(content).encode()  # As ASCII, since a client's text may hold half a surrogate pair.


class Refusal(Exception):
    """`fields` holds a message for each field that is at fault. The first is OpenAI's `param`."""

    def __init__(self, status: int, code: str, message: str, fields: Mapping[str, str] = {}) -> None:
        super().__init__(message)
        self.status, self.code, self.message, self.fields = status, code, message, fields

    @classmethod
    def of(cls, field: str, message: str, status: int = 400, code: str = "invalid_value") -> "Refusal":
        return cls(status, code, f"{field}: {message}", {field: message})

    def response(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        error = {"message": self.message, "type": kind, "param": next(iter(self.fields), None), "code": self.code}
        # OpenAI's client repeats these statuses unless it is told not to.
        headers = {"x-should-retry": "false"} if self.status == 409 or self.code == "storage_full" else {}
        headers |= {"www-authenticate": "Bearer"} if self.status == 401 else {}
        return Json({"error": {**error, "fields": dict(self.fields)}}, self.status, headers)
