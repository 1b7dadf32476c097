import functools
import shutil

import pytest


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """diffusers' pipeline of a revision. Its `folder` holds the files."""
    from tests.ltx2.tiny import save_pipeline

    @functools.cache
    def save(revision, distilled):
        return save_pipeline(tmp_path_factory.mktemp("ltx2"), revision, distilled)

    return lambda revision="2.3", distilled=False: save(revision, distilled)


@pytest.fixture(scope="session")
def full(saved):
    return saved().folder


@pytest.fixture(scope="session")
def distilled(saved):
    return saved(distilled=True).folder


@pytest.fixture
def copy(full, tmp_path):
    return shutil.copytree(full, tmp_path / "copy")
