import functools
import gc
import os
import shutil
import sys
import textwrap

import pytest
import torch
from hypothesis import settings

from tests import interpreter
from tests.installing import pip_install, register  # noqa: F401 (a fixture)

if not torch.cuda.is_available():
    interpreter.enable()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"
# No test may reach the real model hub; the hub's tests serve their own.
os.environ["HF_HUB_OFFLINE"] = "1"

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="module", autouse=True)
def _frozen_imports():
    """Or each collection of garbage would walk all that earlier tests have imported."""
    gc.collect()
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # Triton's bindings would report them as leaks.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("reference") and "VCORE_REFERENCE_DIR" not in os.environ:
        pytest.skip("VCORE_REFERENCE_DIR does not name the folder of golden vectors")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Wan checkpoint, by variant. Tests must not change it."""
    from tests.wan.tiny import save_pipeline

    return functools.cache(lambda variant="t2v": save_pipeline(variant, tmp_path_factory.mktemp("checkpoint")))


@pytest.fixture(scope="session")
def hunyuan(tmp_path_factory):
    """The same for HunyuanVideo."""
    from tests.hunyuan.tiny import save_pipeline

    return save_pipeline(tmp_path_factory.mktemp("hunyuan"))


@pytest.fixture(scope="session")
def stepvideo(tmp_path_factory):
    """The same for Step-Video."""
    from tests.stepvideo.tiny import save_pipeline

    return save_pipeline(tmp_path_factory.mktemp("stepvideo"))


@pytest.fixture
def checkpoint(tiny, tmp_path):
    """A copy of the tiny text-to-video checkpoint, to damage."""
    return shutil.copytree(tiny(), tmp_path / "checkpoint")


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty folder, and returns its exit code, stdout and stderr."""
    from vcore.cli import main

    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(*arguments):
        capsys.readouterr()
        try:
            main([str(argument) for argument in arguments])
            code = 0
        except SystemExit as end:
            code = end.code
        return code, *capsys.readouterr()

    return run


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Makes a one-module distribution discoverable, as pip would."""
    from vcore._engine.registry import registry

    site, names = tmp_path / "site", []
    site.mkdir()
    monkeypatch.syspath_prepend(site)

    def install(name, source, api=1):
        names.append(name)
        header = f"from vcore.plugins import *\nVCORE_API = {api}\n"
        (site / f"{name}.py").write_text(header + textwrap.dedent(source))
        register(site, name, {name: name})
        os.utime(site, ns=(len(names), len(names)))  # The import system's listings are keyed by this time.

    yield install
    registry.cache_clear()
    for name in names:
        sys.modules.pop(name, None)


@pytest.fixture
def launches(monkeypatch):
    """The names of the block-sparse kernels that ran."""
    from vcore_block_sparse import hopper_attention, triton_attention

    seen = set()

    def spy(module, function, label):
        real = getattr(module, function)
        monkeypatch.setattr(module, function, lambda *arguments: seen.add(label) or real(*arguments))

    spy(hopper_attention, "forward", "hopper")
    spy(triton_attention, "forward", "triton")
    spy(hopper_attention, "backward", "hopper backward")
    spy(triton_attention, "backward", "triton backward")
    return seen
