"""From what a client sent to a request that its model accepts."""

import base64
import binascii
import json
import mimetypes
import re
import shutil
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from starlette.datastructures import UploadFile

from vcore.errors import CheckFailed, VcoreError, suggest
from vcore.media.read import timed_frames
from vcore.request import Request
from vcore_serve.catalog import Served, located_loras
from vcore_serve.errors import Refusal, without_paths
from vcore_serve.schema import ALIASES, Schema, fields_of, is_shown, kinds
from vcore_serve.settings import Settings

MAX_FILES = 32
_MAX_SETTINGS_BYTES, _MAX_DEPTH, _MAX_NUMBER = 1 << 20, 8, 10**30
# A clip's size is only estimated before it is read, so it is refused then only if it is this far past the limit.
_LEEWAY = 2
_PATH = re.compile(r"[/\\~]|\.(?![0-9])")
_DATA_URL = re.compile(r"data:([\w.+/-]*);base64,(.*)", re.DOTALL)
_KEY = re.compile(r"([^\[\]]+)((?:\[[^\[\]]*\])*)")


def from_form(items: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """OpenAI's client writes a list as `name[]` and a mapping as `name[key]`. A repeated name is a list too."""
    values: dict[str, Any] = {}
    for key, value in items:
        if not (match := _KEY.fullmatch(key)) or key.count("[") > _MAX_DEPTH:
            raise Refusal.of(key[:80], "this is not the name of a field")
        *groups, name = [match[1], *filter(None, re.findall(r"\[(.*?)\]", match[2]))]
        place = values
        for group in groups:
            if not isinstance(place := place.setdefault(group, {}), dict):
                raise Refusal.of(match[1], "it was given both whole and in parts")
        if name in place:
            place[name] = [*place[name], value] if isinstance(place[name], list) else [place[name], value]
        else:
            place[name] = [value] if key.endswith("[]") else value
    return values


def length_of(request: Request) -> int:
    """The frames of the whole video. Each shot begins with the last frame of what came before."""
    shots = 1 + len(request.then or ())
    return (len(request.extend.frames) if request.extend else 1) + shots * (request.num_frames - 1)


def _area(file: Path, usual: Request, given: Collection[str]) -> float:
    """At least about that of a frame, once the sides that were not given follow this clip's shape."""
    if "height" in given and "width" in given:
        return usual.height * usual.width
    with closing(timed_frames(file)) as frames:
        if (first := next(frames, None)) is None:
            return 0
        width, height = first.image().size
    aspect = width * first.pixel_aspect / height
    if "height" in given or "width" in given:
        return usual.height**2 * aspect if "height" in given else usual.width**2 / aspect
    return min(height**2 * aspect, usual.height * usual.width)


def _has_more(file: Path, fps: float, count: float) -> bool:
    """Whether a clip has more frames than that at this rate. None of them is kept."""
    with closing(timed_frames(file)) as frames:
        return count < 1 or any(frame.time and (frame.time + frame.duration) * fps > count for frame in frames)


def _plain(name: str, value: Any, depth: int = 0) -> None:
    """A sampler's or a guidance method's options have no schema here, so none may look like a path."""
    if isinstance(value, UploadFile):
        raise Refusal.of(name, "it takes a value, not a file")
    if depth > _MAX_DEPTH:
        raise Refusal.of(name, "it is nested too deeply")
    if isinstance(value, int) and abs(value) > _MAX_NUMBER:
        raise Refusal.of(name, "the number is too large")
    if isinstance(value, str) and name.endswith("_options") and _PATH.search(value):
        raise Refusal.of(name, "it cannot name a file or a URL")
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _plain(name, item, depth + 1)


def _setting(name: str, value: Any, field: Schema) -> Any:
    """In a form, a list or a mapping may be written as JSON."""
    if isinstance(value, str) and value.startswith(("[", "{")) and kinds(field) & {"array", "object"}:
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    _plain(name, value)
    return value


class Intake:
    """Checks one request. Its files are saved in `folder`, and `fetch` puts a finished video there by its id."""

    def __init__(self, model: Served, limits: Settings, folder: Path, fetch: Callable[[str, str, Path], Path]) -> None:
        self._model, self._limits, self._folder, self._fetch = model, limits, folder, fetch
        self._fields = fields_of(model.pipe.request_type)
        self.settings: dict[str, Any] = {}
        self.inputs: dict[str, str | list[str]] = {}
        self.files: dict[str, Path] = {}
        self._spelt: dict[str, str] = {}
        self._origins: dict[Path, tuple[str, str]] = {}

    def _new_file(self, field: str, given_name: str) -> Path:
        """A client's name for a file gives only its suffix."""
        if len(self.files) == MAX_FILES:
            raise Refusal.of(field, f"a request may have {MAX_FILES} files")
        suffix = re.search(r"\.[A-Za-z0-9]{1,12}\Z", given_name)
        path = self._folder / f"{field}-{len(self.files) + 1}{suffix[0].lower() if suffix else ''}"
        self.files[path.name], self._origins[path] = path, (field, f"the file {given_name[-80:]!r}")
        return path

    def _save(self, field: str, value: Any) -> str:
        if isinstance(value, dict) and len(value) == 1:
            value = value.get("id") or value.get("image_url")
        if isinstance(value, UploadFile):
            with (path := self._new_file(field, value.filename or "")).open("wb") as file:
                shutil.copyfileobj(value.file, file)
        elif isinstance(value, str) and value.startswith("video_"):
            path = self._fetch(self._spelt.get(field, field), value, self._new_file(field, "video.mp4"))
        elif isinstance(value, str) and (match := _DATA_URL.fullmatch(value)):
            path = self._new_file(field, f"data{mimetypes.guess_extension(match[1]) or ''}")
            try:
                path.write_bytes(base64.b64decode(match[2]))
            except (binascii.Error, ValueError):
                raise Refusal.of(self._spelt.get(field, field), "its data is not valid base64") from None
        else:
            wanted = "upload a file, or give a data URL or a video's id. This server opens no path or address"
            raise Refusal.of(self._spelt.get(field, field), wanted)
        return path.name

    def _translated(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Without OpenAI's names. A blank is a field that was left out."""
        values = {
            name: value for name, value in given.items() if value not in (None, "", []) or name.endswith("prompt")
        }
        renamed = [(alias, name, values.pop(alias)) for alias, name in ALIASES.items() if alias in values]
        if "size" in values:
            if not (size := re.fullmatch(r"\s*([0-9]{1,6})\s*[xX*]\s*([0-9]{1,6})\s*", str(values.pop("size")))):
                raise Refusal.of("size", "it is WIDTHxHEIGHT, such as 832x480")
            renamed += [("size", "width", int(size[1])), ("size", "height", int(size[2]))]
        for alias, name, value in renamed:
            if name in values:
                raise Refusal.of(alias, f"give it or {name}, not both")
            values[name], self._spelt[name] = value, alias
        return {name: value for name, value in values.items() if value is not None}

    def _refusal(self, error: VcoreError) -> Refusal:
        """With each line of the message beside the field that it is about."""
        if isinstance(error, CheckFailed):
            found = [(x.field, f"expected {x.expected}, found {x.found}") for x in error.problems]
        else:
            found = [self._blamed(line.strip()) for line in str(error).removeprefix("request: ").splitlines()]
        fields: dict[str, str] = {}
        for field, message in found:
            name = self._spelt.get(field, field)
            message = without_paths(f"{field}: {message}" if name == "size" != field else message)
            fields[name] = f"{fields[name]}; {message}" if name in fields else message
        whole = "; ".join(f"{name}: {message}" if name else message for name, message in fields.items())
        return Refusal(400, "invalid_value", whole, {name: message for name, message in fields.items() if name})

    def _blamed(self, line: str) -> tuple[str, str]:
        for path, (field, words) in reversed(self._origins.items()):
            if str(path) in line:
                return field, line.replace(str(path), words)
        if self._limits.loras and str(self._limits.loras) in line:
            return "lora", line
        field = next((word for word in re.findall(r"\w+", line.lower()) if word in self._fields), "")
        return field, re.sub(rf"^{field}(\.\S+)?: ", "", line)

    def _too_large(self, field: str, found: str) -> Refusal:
        limit = f"this server's limit is {self._limits.max_pixels:,} (--max-pixels)"
        message = f"frames x height x width is {found}, and {limit}"
        return Refusal.of(self._spelt.get(field, field), message, code="too_large")

    def _limit(self, request: Request) -> None:
        if (pixels := length_of(request) * request.height * request.width) > self._limits.max_pixels:
            field = next(
                (name for name in ("seconds", "num_frames", "width", "height") if name in self.settings), "size"
            )
            raise self._too_large(field, f"{pixels:,}" if pixels < _MAX_NUMBER else "far too large")

    def _limit_clips(self, usual: Request, files: Mapping[str, Any], given: Collection[str]) -> None:
        """A small file can fill gigabytes at the request's size and rate. Of all but `extend`, only a part is read."""
        if not (names := [name for name in usual.inputs("fitted") if isinstance(files.get(name), Path)]):
            return
        with suppress(VcoreError):  # The request reports it, if it matters.
            most = _LEEWAY * self._limits.max_pixels / max(_area(files[names[0]], usual, given), 1)
            for name in names:
                if (name == "extend" or usual.num_frames > most) and _has_more(files[name], usual.fps, most):
                    raise self._too_large(name, "too large with this clip")

    def read(self, given: Mapping[str, Any]) -> None:
        for name, value in self._translated(given).items():
            if (field := self._fields.get(name)) is None:
                raise Refusal.of(name[:80], f"this model has no such field. {suggest(name[:80], self._fields)}")
            if "media" not in field:
                self.settings[name] = _setting(name, value, field)
            elif "array" in kinds(field):
                self.inputs[name] = [self._save(name, item) for item in (value if isinstance(value, list) else [value])]
            else:
                self.inputs[name] = self._save(name, value)
        if not isinstance(prompt := self.settings.get("prompt"), str) or not (prompt.strip() or self.inputs):
            raise Refusal.of("prompt", "describe the video, in text")
        if len(json.dumps(self.settings)) > _MAX_SETTINGS_BYTES:
            raise Refusal(413, "too_large", "the settings of a request may have 1 MiB")

    def check(self) -> Request:
        """Afterwards `settings` holds the seed and the server's defaults, so that any worker makes the same video."""
        settings, pipe = self._model.under(self.settings), self._model.pipe
        if "lora" in settings:
            settings["lora"] = located_loras(settings["lora"], self._limits.loras)
        files: dict[str, Any] = {
            field: [self.files[name] for name in names] if isinstance(names, list) else self.files[names]
            for field, names in self.inputs.items()
        }
        try:
            # Before the inputs are read at that size.
            self._limit(usual := pipe.defaults(**settings))
            self._limit_clips(usual, files, settings)
            self._limit(request := pipe.request(**settings, **files))
        except VcoreError as error:
            raise self._refusal(error) from None
        self.settings = {name: x for name, x in settings.items() if is_shown(name, self._fields)} | self.settings
        # A form sends numbers as text.
        typed = {name: x for name in self.settings if isinstance(x := getattr(request, name), int | float)}
        self.settings |= typed | {"seed": request.seed}
        return request
