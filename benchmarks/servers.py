"""Starts `vcore serve`, `vcore worker` and PostgreSQL on loopback, and talks to them. The tests use this too."""

import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def until(condition: Callable[[], Any], seconds: float = 180, every: float = 0.05) -> Any:
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end:
            raise TimeoutError(f"waited {seconds} s in vain")
        time.sleep(every)
    return result


class Api:
    def __init__(self, url: str) -> None:
        self.url = url

    def read(self, path: str, body: Any = None, method: str | None = None) -> bytes:
        data, headers = body and json.dumps(body).encode(), {"Content-Type": "application/json"}
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with _OPENER.open(request, timeout=120) as response:
            return response.read()

    def json(self, path: str, body: Any = None) -> Any:
        return json.loads(self.read(path, body))

    def submit(self, **settings: Any) -> str:
        return self.json("/v1/videos", {"prompt": "a swatch", **settings})["id"]

    def video(self, id: str) -> dict[str, Any]:
        return self.json(f"/v1/videos/{id}")

    def wait(self, id: str, statuses: tuple[str, ...] = ("completed", "failed"), every: float = 0.05) -> dict[str, Any]:
        return until(lambda: (video := self.video(id))["status"] in statuses and video, every=every)

    def content(self, id: str) -> bytes:
        return self.read(f"/v1/videos/{id}/content")

    def workers(self) -> int:
        return self.json("/health")["workers"]


def read_video(data: bytes) -> tuple[Any, dict[str, Any]]:
    """An MP4's frames and settings."""
    import av
    import numpy as np

    with av.open(io.BytesIO(data)) as file:
        frames = np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
        return frames, json.loads(file.metadata["comment"])


def kill(process: subprocess.Popen[str]) -> None:
    """As a power cut would: with all that it has started."""
    with suppress(psutil.NoSuchProcess):
        for victim in [parent := psutil.Process(process.pid), *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                victim.kill()
    process.wait()


@contextmanager
def running(*arguments: object, site: Path | None = None) -> Iterator[subprocess.Popen[str]]:
    """`vcore ARGUMENTS`, which finds the plugins in `site` too."""
    path = [site, Path(__file__).parents[1], os.environ.get("PYTHONPATH")]
    environment = {name: value for name, value in os.environ.items() if name not in ("VCORE_API_KEY", "VCORE_DATABASE")}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, filter(None, path)))
    command = [sys.executable, "-m", "vcore", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                kill(process)


@contextmanager
def server(*arguments: object, site: Path | None = None) -> Iterator[tuple[subprocess.Popen[str], Api]]:
    with running("serve", "--port", 0, *arguments, site=site) as process:
        if not (line := process.stdout.readline()):
            raise RuntimeError("the server did not start")
        yield process, Api(line.split()[-1])


def postgres_programs() -> Path | None:
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default=None)
    return found and Path(found).resolve().parent


@contextmanager
def postgres() -> Iterator[str]:
    """A new, empty server. Yields its URL."""
    programs, user = postgres_programs(), "nobody" if os.geteuid() == 0 else None  # It refuses to run as root.
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as free:
        port, how = free.getsockname()[1], {"user": user, "cwd": folder, "stdout": subprocess.DEVNULL}
        if user:
            shutil.chown(folder, user)
        initdb = [programs / "initdb", "-D", "data", "-U", "vcore", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(initdb, check=True, **how)
        free.close()
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL, **how) as process:
            try:
                until(lambda: not subprocess.call([programs / "pg_isready", "-qh", "127.0.0.1", "-p", str(port)]), 60)
                yield f"postgresql://vcore@127.0.0.1:{port}/postgres"
            finally:
                process.send_signal(signal.SIGQUIT)
