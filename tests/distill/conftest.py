import functools

import pytest


@pytest.fixture(scope="session")
def sounding(tmp_path_factory):
    """For each family with sound, a tiny checkpoint and a set of two clips, the second of which is silent."""
    from tests.distill.sound import prepared

    return functools.cache(lambda family: prepared(family, tmp_path_factory.mktemp(family)))
