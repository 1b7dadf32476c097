import pytest

from tests.matdiff import tiny


@pytest.fixture(scope="session")
def sd3(tmp_path_factory):
    return tiny.save_sd3(tmp_path_factory.mktemp("sd3"))


@pytest.fixture(scope="session")
def matdiff(sd3, tmp_path_factory):
    return tiny.save_model(sd3, tmp_path_factory.mktemp("matdiff"))


@pytest.fixture(scope="session")
def torus(tmp_path_factory):
    return tiny.save_textured(tmp_path_factory.mktemp("mesh") / "torus.glb")
