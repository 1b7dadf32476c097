import contextlib
import warnings

import pytest
import torch

import vcore
from tests.sampling.cases import NEGATIVE, PROMPT, guided

pytestmark = pytest.mark.gpu


def waits_in_the_middle_steps(pipe, **settings):
    """How often the host waits for the device between the ends of the first step and of the last."""

    def watch(progress):
        if progress.stage == "denoise":
            torch.cuda.set_sync_debug_mode("warn" if progress.done < 4 else "default")

    pipe.denoise(PROMPT, **settings)
    with warnings.catch_warnings(record=True) as caught, contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.set_sync_debug_mode, "default")
        warnings.simplefilter("always")
        pipe.denoise(PROMPT, callback=watch, **settings)
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("kind", ["t2v", "ti2v", "causal", "hunyuan", "stepvideo"])
def test_no_guidance_or_sampler_makes_a_step_wait(model, kind):
    pipe = vcore.load(**model(kind).options | {"device": "cuda"})
    usual = model(kind).settings | guided(kind, 3) | {"negative_prompt": NEGATIVE, "sigmas": [1, 0.8, 0.5, 0.2]}
    cases = [{"sampler": name} for name in ("euler", "lcm", "dmd", "dpm++", "unipc")]
    cases += [
        {"sampler": "euler", "guidance": name, "guidance_options": options}
        for name, options in {
            "cfg-zero-star": {},
            "apg": {"norm_threshold": 1, "momentum": -0.5},
            "skip-layer": {"stop": 1},
            **({} if kind == "hunyuan" else {"nag": {}}),
        }.items()
    ]
    assert [case for case in cases if waits_in_the_middle_steps(pipe, **usual, **case)] == []


@pytest.mark.parametrize(("kind", "placement"), [("t2v-experts", "resident"), ("t2v", "streamed"), ("causal", "auto")])
def test_closing_gives_the_memory_back(model, kind, placement):
    def use():
        with vcore.load(**model(kind).options | {"device": "cuda", "placement": placement}) as pipe:
            pipe.generate(PROMPT, **model(kind).settings)
            used = torch.cuda.memory_allocated()
        return pipe, used

    use()  # The first run fills caches that all pipelines share.
    torch._C._cuda_clearCublasWorkspaces()
    before = torch.cuda.memory_allocated()
    _pipe, used = use()
    torch._C._cuda_clearCublasWorkspaces()
    assert torch.cuda.memory_allocated() <= before < used
