from types import SimpleNamespace

import pytest
import torch

from vcore.stage import Progress
from vcore_serve import attempt
from vcore_serve.preview import Previewer


@pytest.mark.parametrize(("seconds_a_step", "first"), [(0.1, 1), (0.45, 3), (5, None)])
def test_the_next_job_is_fetched_in_the_last_second_and_no_sooner(seconds_a_step, first, tmp_path, monkeypatch):
    """Decoding is taken to be as long as one of the four steps."""
    step, asked = 0, []
    monkeypatch.setattr(attempt, "time", SimpleNamespace(monotonic=lambda: step * seconds_a_step))
    job = SimpleNamespace(previews=0)
    watched = attempt.Attempt(job, None, tmp_path, Previewer(None), 0.2, lambda: asked.append(step))
    for step in range(1, 5):
        watched.watch(Progress("denoise", step, 4, torch.zeros(1, 4, 1, 2, 2)))
    assert next(iter(asked), None) == first
