import threading
from types import SimpleNamespace

import pytest
import torch

import vcore
from tests.helpers import SMALL
from vcore.runtime import Runtime
from vcore.sampling import Noise, draw_noise, noise
from vcore.stage import NOISE, Stage, insert, replace

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def assert_draws_as_torch(shape, dtype, device="cpu"):
    ours, theirs = (torch.Generator().manual_seed(7) for _ in range(2))
    run = SimpleNamespace(generator=ours, runtime=Runtime.choose(device))
    for _ in range(2):
        assert draw_noise(shape, run, dtype).cpu().equal(torch.randn(shape, generator=theirs, dtype=dtype))
        assert ours.get_state().equal(theirs.get_state())


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("shape", [(7,), (2, 1 << 17), (3 * (1 << 17) + 5,), (1, 16, 5, 61, 103)])
def test_noise_and_generator_are_torchs(shape, dtype, device, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    assert_draws_as_torch(shape, dtype, device)


@pytest.mark.parametrize("device", DEVICES)
def test_large_16_bit_noise_is_drawn_once_and_in_pieces(device, monkeypatch):
    sizes, normal = [], torch.Tensor.normal_
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(torch.Tensor, "normal_", lambda x, **own: sizes.append(x.numel()) or normal(x, **own))
    draw_noise((500_000,), SimpleNamespace(generator=torch.Generator(), runtime=Runtime.choose(device)), torch.bfloat16)
    assert len(sizes) > 1 and sum(sizes) == 500_000


def test_pieces_can_be_drawn_in_inference_mode(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    with torch.inference_mode():
        assert_draws_as_torch((300_000,), torch.bfloat16)


def test_pieces_that_do_not_join_up_are_drawn_again_whole(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    monkeypatch.setattr(noise, "_PIECE", 1001)
    assert_draws_as_torch((5000,), torch.bfloat16)


class Before(Stage):
    name = "before"

    def __init__(self, work):
        super().__init__()
        self.work = work

    def place(self, stages):
        return insert(stages, self, before="text")

    def run(self, state, run):
        self.work(run)


class After(Stage):
    name, needs = "after", (NOISE,)

    def place(self, stages):
        return insert(stages, self, after="noise")

    def run(self, state, run):
        self.seen = state[NOISE].cpu(), run.generator.get_state()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("taken", [0, 20])
def test_the_first_noise_follows_whatever_earlier_stages_drew(tiny, taken, device):
    after, before = After(), Before(lambda run: torch.randn(taken, generator=run.generator))
    latents = vcore.load(tiny(), device=device, stages=[before, after]).denoise("a", **SMALL)
    generator = torch.Generator().manual_seed(SMALL["seed"])
    torch.randn(taken, generator=generator)
    assert after.seen[0].equal(torch.randn(latents.shape, generator=generator))
    assert after.seen[1].equal(generator.get_state())


def test_the_first_noise_is_drawn_while_earlier_stages_run(tiny):
    drawn, seen = threading.Event(), []
    stage = Noise(draw=lambda shape, run: drawn.set() or draw_noise(shape, run))
    stage.place = lambda stages: replace(stages, "noise", stage)
    vcore.load(tiny(), stages=[stage, Before(lambda run: seen.append(drawn.wait(60)))]).denoise("a", **SMALL)
    assert seen == [True]
