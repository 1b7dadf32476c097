import shutil

import pytest

import vcore
from tests.helpers import DEVICE


@pytest.fixture(scope="session")
def published(stepvideo):
    return stepvideo


@pytest.fixture
def folder(published, tmp_path):
    """A copy of it, to change."""
    return shutil.copytree(published, tmp_path / "stepvideo")


@pytest.fixture(scope="session")
def pipe(published):
    return vcore.load(published, device=DEVICE, dtype="float32")
