"""The Wan2.2 Lightning command does what its page says."""

import pytest

from tests.docs.pages import ROOT, snippets
from tests.docs.reader import Reader
from vcore_wan.denoiser import WanDenoiser


def test_each_expert_takes_its_lora_and_two_steps(hub, tiny, cli, commands, pip_install, monkeypatch, caplog):
    passes, real = [], WanDenoiser.__call__

    def watched(self, x, sigmas, step, branch):
        passes.append((1000 * sigmas["video"], self.request.expert(step, sigmas["video"]), branch.negative))
        return real(self, x, sigmas, step, branch)

    monkeypatch.setattr(WanDenoiser, "__call__", watched)
    [recipe] = [x for x in snippets(ROOT / "docs/sampling.md") if "high_noise_model" in x.code]
    Reader(ROOT, tiny(), cli, commands, pip_install).follow(recipe)
    timesteps, experts, negatives = zip(*passes, strict=True)
    assert timesteps == pytest.approx([1000, 937.5, 833.3, 625], abs=0.05)
    assert experts == (0, 0, 1, 1) and not any(negatives)
    assert "high_noise_model.safetensors goes to expert 1" in caplog.text
    assert "low_noise_model.safetensors goes to expert 2" in caplog.text
