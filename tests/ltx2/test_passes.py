import pytest
import torch

import vcore
from tests.helpers import picture
from vcore.replay import Replay
from vcore_ltx2 import denoiser

SETTINGS = {"height": 64, "width": 96, "num_frames": 17, "max_sequence_length": 32, "num_inference_steps": 5, "seed": 0}


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"fast": True}], ids=["exact", "fast"])
def test_replayed_passes_change_no_bit(full, options, monkeypatch):
    pipe, calls, call = vcore.load(full, kernels="triton", **options), [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *given: calls.append(1) or call(*given))
    settings = SETTINGS | {"image": picture(), "spatio_temporal_guidance_blocks": [1], "refine": False}
    replayed = pipe.denoise("a ball", **settings)
    monkeypatch.setattr(denoiser, "MOST_TOKENS", 0)
    plain = pipe.denoise("a ball", **settings)
    assert len(calls) == 4 * 4 and all(torch.equal(replayed[name], plain[name]) for name in plain)
