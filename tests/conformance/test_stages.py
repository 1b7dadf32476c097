import itertools

import numpy as np
import pytest
import torch

from vcore.decoding import Decode
from vcore.stage import FRAMES, LATENTS, NOISE, Stage, Wrapper, replace
from vcore.testing import check_stage


class Flip(Stage):
    name, needs, provides = "flip", (FRAMES,), (FRAMES,)

    def run(self, state, run):
        state[FRAMES] = (self.change(chunk) for chunk in state[FRAMES])

    def change(self, chunk):
        return chunk[:, ::-1]


class Halve(Wrapper):
    wraps = "denoise"

    def run(self, state, run):
        self.inner.run(state, run)
        state[LATENTS] = (chunk / 2 for chunk in state[LATENTS])


class EverySecond(Flip):
    def run(self, state, run):
        frames = (frame for chunk in state[FRAMES] for frame in chunk)
        state[FRAMES] = (frame[None] for frame in itertools.islice(frames, 0, None, 2))


class OwnDecode(Decode):
    def place(self, stages):
        return replace(stages, "decode", self)


@pytest.mark.parametrize("stage", [Flip, EverySecond, Halve, OwnDecode])
def test_stages_that_follow_wrap_or_replace_another_pass(tiny, stage):
    check_stage(stage, checkpoint=tiny())


@pytest.mark.parametrize("settings", [{"height": 32, "width": 48}, {"latents": torch.ones(1, 4, 2, 4, 6)}])
def test_settings_can_fix_the_size(tiny, settings):
    check_stage(type("OneSize", (Flip,), {"change": masking}), checkpoint=tiny(), settings=settings)


def counting(self, chunk):
    self.count = getattr(self, "count", 0) + 1
    return chunk + np.uint8(self.count)


def masking(self, chunk):
    return chunk * vars(self).setdefault("mask", np.ones(chunk.shape[1:], np.uint8))


def exhausting(self, state, run):
    list(chunks := state[FRAMES])
    state[FRAMES] = chunks


def taking_one(self, state, run):
    state[FRAMES] = iter(list(state[FRAMES])[:1])


BROKEN = {
    "reads 'frames'. Add it to `needs`": {"needs": ()},
    "sets 'noise'. Add it to `provides`": {"run": lambda self, state, run: state.__setitem__(NOISE, None)},
    "uses up the stream 'frames'": {"provides": (), "run": lambda self, state, run: list(state[FRAMES])},
    "gave no chunks of 'frames'": {"run": exhausting},
    "gave 5 frames from one chunk, and 1 when they came singly": {"run": taking_one},
    "has `yield` in `run`": {"run": lambda self, state, run: (yield from state[FRAMES])},
    "after a request with another prompt and size .keep nothing": {"change": masking},
    "takes the part 'dit'. Add it to `uses`": {"run": lambda self, state, run: run.part("dit")},
    "never read 'noise'. Remove it from `needs`": {"needs": (FRAMES, NOISE)},
    "never set 'noise'. Remove it from `provides`": {"provides": (FRAMES, NOISE)},
    "never took 'dit'. Remove it from `uses`": {"uses": ("dit",)},
    "expected an earlier stage to provide it": {"place": lambda self, stages: [self, *stages]},
    "`place` must return the stages with this one": {"place": lambda self, stages: stages},
    "chunks of uint8.*float64": {"change": lambda self, chunk: chunk / 2},
    "keep nothing from one request to the next": {"change": counting},
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_stage_is_told_what_to_mend(tiny, message):
    with pytest.raises(AssertionError, match=f"the stage Broken: .*{message}"):
        check_stage(type("Broken", (Flip,), BROKEN[message]), checkpoint=tiny())
