import functools

import pytest

from tests.sampling.cases import Tiny, case


@pytest.fixture(scope="session")
def model(tiny, hunyuan, stepvideo):
    """A `Tiny` by kind."""
    return functools.cache(lambda kind="t2v": Tiny(kind, *case(kind, tiny, hunyuan, stepvideo)))
