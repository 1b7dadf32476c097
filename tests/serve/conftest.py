"""Servers in this process. DBOS allows it one worker at a time, so a module uses either `served` or `start`'s."""

import shutil
import sys
import threading
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec

import pytest

from benchmarks import swatch
from benchmarks.servers import Api, until
from vcore._engine.registry import registry
from vcore_serve.server import serving
from vcore_serve.service import Service
from vcore_serve.settings import Settings
from vcore_serve.worker import Worker

# Without these, Chromium looks for its makers' hosts.
QUIET = "disable-gpu disable-quic no-first-run disable-background-networking disable-component-update disable-sync"
ONLY_LOOPBACK = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
# `pytest -m gpu` can run on a machine without the clients.
collect_ignore_glob = [] if find_spec("openai") else ["test_[!g]*.py"]


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.filterwarnings("ignore:The Sora API"))  # The client's notice about OpenAI's own.


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder of a stranger's model, whose plugin is installed beside it."""
    with pytest.MonkeyPatch.context() as patch:
        folder = swatch.install(tmp_path_factory.mktemp("site"))
        patch.syspath_prepend(folder.parent)
        registry.cache_clear()
        yield folder
    registry.cache_clear()
    sys.modules.pop("swatch_plugin", None)


@contextmanager
def _working(service):
    worker = Worker(service.settings, f"{service.prefix}0", secret=service.secret)
    worker.load()
    (thread := threading.Thread(target=worker.run)).start()
    try:
        until(service.jobs.workers)
        yield
    finally:
        worker.stopping = True
        thread.join()


@contextmanager
def _serving(models, values=(), **settings):
    import httpx2
    import openai

    settings = Settings(models=tuple(map(str, models)), values={"device": "cpu", **dict(values)}, port=0, **settings)
    with ExitStack() as stack:
        api = Api(stack.enter_context(serving(service := Service(settings))))
        if settings.worker:
            stack.enter_context(_working(service))
        api.service, api.http = service, stack.enter_context(httpx2.Client(base_url=api.url, trust_env=False))
        client = openai.OpenAI(base_url=f"{api.url}/v1", api_key=settings.api_key or "none", max_retries=0)
        api.openai = stack.enter_context(client)
        yield api


@pytest.fixture(scope="module")
def served(model, tmp_path_factory):
    with _serving([model], data=tmp_path_factory.mktemp("data")) as api:
        yield api


@pytest.fixture
def start(model, tmp_path):
    """Starts a server, in place of the one that it started before. It takes the fields of `Settings`."""
    with ExitStack() as stack:

        def start(models=(model,), **settings):
            stack.close()
            return stack.enter_context(_serving(models, **{"data": tmp_path / "data", **settings}))

        yield start


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        flags = [*(f"--{flag}" for flag in QUIET.split()), ONLY_LOOPBACK]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture
def page(browser):
    """A test fails if a script does, or if the page's own policy has to block something."""
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    with browser.new_context(viewport={"width": 1280, "height": 800}, reduced_motion="reduce") as context:
        page, errors = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", errors.append)
        page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
        yield page
    assert not errors
