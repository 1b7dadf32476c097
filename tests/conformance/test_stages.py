import dataclasses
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
    def output(self, format, request):
        return dataclasses.replace(format, num_frames=(format.num_frames + 1) // 2, fps=format.fps / 2)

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
    """It is right for the chunks of this decoder."""
    chunks = list(state[FRAMES])
    state[FRAMES] = iter(chunks[:1] if len(chunks) == run.request.num_frames else chunks)


BROKEN = {
    "reads 'frames'. Add it to `needs`": {"needs": ()},
    "writes 'noise', which it does not provide": {"run": lambda self, state, run: state.__setitem__(NOISE, None)},
    "that 'flip' uses it up": {"provides": (), "run": lambda self, state, run: list(state[FRAMES])},
    "expected 5, found 0": {"run": exhausting},
    "with the frames singly.*expected 5, found 1": {"run": taking_one},
    "must say so, and the new fps, in `Stage.output`": {"run": EverySecond.run},
    "has `yield` in `run`": {"run": lambda self, state, run: (yield from state[FRAMES])},
    "after a request with another prompt and size .keep nothing": {"change": masking},
    "takes the part 'dit', which is not in its `uses`": {"run": lambda self, state, run: run.part("dit")},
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


def test_a_wrapper_is_watched_as_the_copy_that_is_placed(tiny):
    with pytest.raises(AssertionError, match="'denoise' never took 'decoder'"):
        check_stage(type("Greedy", (Halve,), {"uses": ("decoder",)}), checkpoint=tiny())


@pytest.fixture
def upscaler(scaffold, cli, tiny):
    def check(*edits, varies):
        scaffold("upscaler", *edits)
        assert cli("sample-weights", "up.safetensors")[0] == 0
        check_stage("sample", {"weights": "up.safetensors"}, varies=varies, checkpoint=tiny())

    return check


DETAIL = "cast(UpscaleRequest, run.request).upscale_detail"
BROKEN_UPSCALERS = {
    "'upscaler', which is not in its `uses`": ('uses = ("upscaler",)', "uses = ()"),
    "build 'upscaler' anew": ("Upscaler(), dtype", 'vars(self).setdefault("net", Upscaler()), dtype'),
    "fit their files.*luma is .3., not .3, 1, 1.": ("luma.view(3, 1, 1)", "luma"),
    "lack the buffers luma": ('"luma": luma.view(3, 1, 1), ', ""),
    "are .64, 96., not .64, 48.. Declare their size in `output`": (", width=FACTOR * format.width", ""),
    "'upscale_detail': 3} changed nothing": (DETAIL, f'vars(self).setdefault("detail", {DETAIL})'),
    "in bfloat16": (" dtype=torch.float32,", ""),
}


@pytest.mark.parametrize("message", BROKEN_UPSCALERS)
def test_a_broken_upscaler_is_told_what_to_mend(upscaler, message):
    with pytest.raises(AssertionError, match=f"(?s)the stage sample: .*{message}"):
        upscaler(*BROKEN_UPSCALERS[message], varies={"upscale_detail": 3})


def test_each_setting_of_a_stage_must_be_tried(upscaler):
    with pytest.raises(AssertionError, match=r"pass `varies`.*upscale_detail"):
        upscaler(varies={})
