import pytest
import torch

from vcore.errors import Problem
from vcore.stage import NOISE
from vcore.testing import check_validator
from vcore.validator import Validator

PROBLEM = Problem("prompt", "no cats", "one")


def test_limits(tiny):
    check_validator(
        "limits", {"max_side": 48, "max_frames": 5}, refuses=[{"width": 64}, {"num_frames": 9}], checkpoint=tiny()
    )


def test_finite(tiny):
    refuses = [{"latents": torch.full((1, 4, 2, 4, 6), torch.nan)}, {"guidance_scale": 1e300}]
    check_validator("finite", refuses=refuses, checkpoint=tiny())


class NoCats(Validator):
    def check_request(self, request, model):
        return [PROBLEM] if "cat" in request.prompt else []


def test_a_validator_may_keep_a_constant_and_know_the_latents(tiny):
    class Bounded(NoCats):
        def check_step(self, field, value):
            limit = vars(self).setdefault("limit", torch.full((1,), 1e6, device=value.device))
            return ((value.view(4, 2, 4, 6) if field == "latents" else value) < limit).all(), PROBLEM

    check_validator(Bounded, refuses=[{"prompt": "a cat"}], checkpoint=tiny())


def halving(self, stage, field, value, request):
    if field == NOISE:
        value /= 2
    return ()


BROKEN = {
    "did not refuse {'prompt': 'a cat'}": {"check_request": lambda *_: []},
    "on an ordinary request: .*expected no cats": {"check_request": lambda *_: [PROBLEM]},
    "`check_request` must return or yield Problems.*returned None": {"check_request": lambda *_: None},
    "`check_input` must return or yield Problems.*'no'": {"check_input": lambda *_: ["no"]},
    "`check_output` must .* not raise: ZeroDivisionError": {"check_output": lambda *_: 1 / 0},
    "`check_outputs` is never called. Name it `check_output`": {"check_outputs": lambda *_: []},
    "it checks nothing": {"check_request": Validator.check_request},
    "it changed the video": {"check_output": halving},
    "must not wait for the device": {
        "check_step": lambda self, field, value: None if value.sum() else (value.any(), PROBLEM)
    },
    "a boolean tensor of one element": {"check_step": lambda self, field, value: (value.isfinite(), PROBLEM)},
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_validator_is_told_what_to_mend(tiny, message):
    with pytest.raises(AssertionError, match=f"the validator Broken: .*{message}"):
        check_validator(type("Broken", (NoCats,), BROKEN[message]), refuses=[{"prompt": "a cat"}], checkpoint=tiny())


def test_the_models_own_refusal_does_not_count(tiny):
    with pytest.raises(AssertionError, match="requests that the model itself takes"):
        check_validator(NoCats, refuses=[{"width": 17}], checkpoint=tiny())
