import shutil

import pytest

import vcore
from tests.helpers import DEVICE


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """The folder of the tiny Step-Video checkpoint. Tests must not change it."""
    from tests.stepvideo.tiny import save_pipeline

    return save_pipeline(tmp_path_factory.mktemp("stepvideo"))


@pytest.fixture
def folder(published, tmp_path):
    """A copy of it, to change."""
    return shutil.copytree(published, tmp_path / "stepvideo")


@pytest.fixture(scope="session")
def pipe(published):
    return vcore.load(published, device=DEVICE, dtype="float32")
