from importlib.util import find_spec

import pytest

from tests.matdiff import tiny

# The package is an extra.
collect_ignore_glob = [] if all(map(find_spec, ("vcore_matdiff", "embreex", "trimesh", "xatlas"))) else ["test_*.py"]


@pytest.fixture(scope="session")
def sd3(tmp_path_factory):
    return tiny.save_sd3(tmp_path_factory.mktemp("sd3"))


@pytest.fixture(scope="session")
def matdiff(sd3, tmp_path_factory):
    return tiny.save_model(sd3, tmp_path_factory.mktemp("matdiff"))


@pytest.fixture(scope="session")
def torus(tmp_path_factory):
    from tests.matdiff.meshes import save_textured

    return save_textured(tmp_path_factory.mktemp("mesh") / "torus.glb")
