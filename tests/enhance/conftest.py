import pytest

from vcore_enhance.taehv.files import write_random
from vcore_enhance.taehv.layout import Layout


@pytest.fixture(scope="session")
def tae(tmp_path_factory):
    """A narrow random decoder's file, by default for the tiny Wans."""

    def write(name="tiny.safetensors", seed=0, **sizes):
        layout = Layout(**{"channels": 4, "widths": (16, 8, 8, 8), **sizes})
        return write_random(tmp_path_factory.mktemp("decoder") / name, layout, seed)

    return write
