import gc
import weakref
from unittest import mock

import torch

from vcore import replay


def test_no_garbage_is_collected_while_recording():
    def work(x):
        cycle = torch.nn.Identity()
        cycle.itself = [cycle]
        left = weakref.ref(cycle)
        del cycle
        assert len([[] for _ in range(100_000)]) and left() is not None
        return x

    with mock.patch("torch.cuda.CUDAGraph"), mock.patch("torch.cuda.stream"), mock.patch.object(replay, "_stream"):
        assert replay.Replay(torch.nn.Identity(), work, torch.zeros(1))(torch.ones(1)) == 1
    assert gc.isenabled()
