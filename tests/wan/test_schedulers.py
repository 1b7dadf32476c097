"""Schedulers that ask for more than one velocity in a step."""

import pytest
import torch
from diffusers import FlowMatchHeunDiscreteScheduler, WanPipeline

import vcore
from tests.helpers import SMALL, error


@pytest.fixture
def heun(checkpoint):
    FlowMatchHeunDiscreteScheduler(shift=2.0).save_pretrained(checkpoint / "scheduler")
    return checkpoint


def test_a_second_order_scheduler_counts_its_steps_and_matches_diffusers(heun):
    seen, size = [], {**SMALL, "num_inference_steps": 4, "guidance_scale": 1}
    pipe = vcore.load(heun, device="cpu")
    latents = pipe.denoise("a ball", callback=lambda progress: seen.append((progress.done, progress.total)), **size)
    assert seen == [(1, 4), (2, 4), (3, 4), (4, 4)]
    generator = torch.Generator().manual_seed(size.pop("seed"))
    oracle = WanPipeline.from_pretrained(heun, scheduler=FlowMatchHeunDiscreteScheduler(shift=2.0))
    assert error(latents, oracle("a ball", **size, generator=generator, output_type="latent").frames) < 1e-4


def test_sta_takes_its_steps(heun):
    pipe = vcore.load(heun, device="cpu", attention="sta")
    assert pipe.denoise("a ball", **{**SMALL, "num_inference_steps": 4}).isfinite().all()
