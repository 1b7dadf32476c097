"""Runs the application, its housekeeping and its worker, and ends them in order."""

import logging
import os
import shutil
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import filelock
import uvicorn

from vcore.commands import say, show
from vcore.errors import VcoreError
from vcore_serve.app import make_app
from vcore_serve.service import Service
from vcore_serve.settings import Settings
from vcore_serve.supervisor import Signals, Supervisor, counting_signals

log = logging.getLogger("vcore")

_SWEEP_SECONDS, _SECONDS_TO_CLOSE = 2, 10


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise VcoreError(f"cannot listen on {host}, port {port}: {reason}. Choose another --port or --host") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Or each answer would wait 40 ms for its body.
    return listener


def _keep_house(service: Service, ended: threading.Event) -> None:
    while not ended.wait(_SWEEP_SECONDS):
        try:
            service.jobs.recover()
            service.jobs.sweep(service.seconds_to_keep)
        except Exception as error:  # The database or the storage may come back.
            log.warning(f"cannot tidy the jobs: {getattr(error, 'orig', error)}")


@contextmanager
def serving(service: Service) -> Iterator[str]:
    """Answers requests on other threads. Yields the address."""
    settings, ended = service.settings, threading.Event()
    with ExitStack() as stack:
        stack.callback(service.jobs.close)
        try:
            stack.enter_context(filelock.FileLock(settings.data / "server.lock", timeout=0))
        except filelock.Timeout:
            raise VcoreError(f"another server is using {settings.data}. Give this one its own --data") from None
        listener = stack.enter_context(_listen(settings.host, settings.port))
        shutil.rmtree(service.scratch, ignore_errors=True)
        service.scratch.mkdir()
        service.jobs.retire(service.prefix)
        service.jobs.recover()
        config = uvicorn.Config(make_app(service), log_level="warning", timeout_graceful_shutdown=_SECONDS_TO_CLOSE)
        server = uvicorn.Server(config)
        threads = [threading.Thread(target=server.run, args=([listener],))]
        threads.append(threading.Thread(target=_keep_house, args=(service, ended)))
        for thread in threads:
            thread.start()
        try:
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            yield f"http://{host}:{listener.getsockname()[1]}"
        finally:
            service.draining = service.closing = server.should_exit = True
            ended.set()
            for thread in threads:
                thread.join()


def _drain_on(signals: Signals, service: Service) -> None:
    while not signals.count and not service.closing:
        time.sleep(0.05)
    service.draining = True


def run_server(settings: Settings) -> None:
    service = Service(settings)
    with counting_signals() as signals, serving(service) as address:
        for model in service.models.values():
            if model.pipe.checkpoint.notice:
                say(model.pipe.checkpoint.notice)
        say(f"serving {', '.join(service.models)}; the data is in {settings.data}")
        show(f"open {address}")
        (drain := threading.Thread(target=_drain_on, args=(signals, service))).start()
        if settings.worker:
            Supervisor(settings, service.jobs, service.prefix, service.secret).run(signals)
        drain.join()
