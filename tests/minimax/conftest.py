import shutil

import pytest

import vcore


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    from tests.minimax.tiny import save_pipeline

    return save_pipeline(tmp_path_factory.mktemp("minimax"))


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


@pytest.fixture(scope="session")
def pipe(folder):
    return vcore.load(folder, device="cpu")


@pytest.fixture(scope="session")
def usual(pipe):
    """The video that other ways of loading and running the model must repeat."""
    from tests.minimax.tiny import SIZE

    return pipe.generate("a red ball", **SIZE)


@pytest.fixture(scope="session")
def oracle(folder):
    from tests.minimax.oracle import load_oracle

    return load_oracle(folder)
