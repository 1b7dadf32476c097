"""What added stages and transforms bring, and what a pipeline reports and gives back."""

import gc
import json
import weakref
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import vcore
from tests.core import extras
from tests.helpers import SMALL, SMALL_FLAGS, error
from vcore.media.comment import read_settings
from vcore.sampling import Denoise
from vcore.stage import FRAMES, LATENTS, Stage, insert
from vcore.transform import Transform

PROMPT = "a ball"


@pytest.fixture
def load(tiny, install):
    install("extras", extras.PLUGIN)
    return lambda variant="t2v", **options: vcore.Pipeline(tiny(variant), device="cpu", **options)


@pytest.fixture(scope="module")
def plain(tiny):
    return vcore.Pipeline(tiny(), device="cpu").generate(PROMPT, **SMALL)


def test_a_stage_brings_weights_buffers_and_a_setting(load, plain, tmp_path):
    pipe = load(stages={"enlarge": {"weights": extras.save_colours(tmp_path / "colours.safetensors")}})
    video = pipe.generate(PROMPT, factor=3, **SMALL)
    assert np.array_equal(video.frames[:, ::3, ::3], plain.frames // 2 + [10, 20, 30])
    assert [video.settings[name] for name in ("factor", "height", "width")] == [3, 96, 144]
    assert video.settings["generated"]["height"] == 32
    assert video.settings["stages"]["enlarge"]["weights"]["name"] == "colours.safetensors"
    assert "colours" in pipe.memory(pipe.request(PROMPT, **SMALL))["parts"]
    assert np.array_equal(np.concatenate(list(pipe.decode(plain.latents)))[:, ::2, ::2], video.frames[:, ::3, ::3])


def test_the_digest_knows_the_stages_their_order_weights_and_settings(load, tmp_path):
    def digest(stages, **settings):
        pipe = load(stages=stages)
        return pipe.digests()(pipe.request(PROMPT, **SMALL, **settings))

    first, same, other = (
        {"enlarge": {"weights": extras.save_colours(tmp_path / name, gain)}}
        for name, gain in (("a", 0.5), ("b", 0.5), ("c", 0.25))
    )
    assert digest(first) == digest(same)
    choices = [[], ["louder"], ["louder"] * 2, {"louder": {"name": "x"}}, first, other]
    choices += [first | {"double": {}}, {"double": {}} | first]
    assert len({*map(digest, choices), digest(first, factor=3)}) == len(choices) + 1


@pytest.mark.parametrize(
    ("tensors", "message"), [({"gain": torch.ones(3)}, "lack the buffers offset"), ({"offset": torch.ones(3)}, "gain")]
)
def test_a_stages_file_must_hold_its_tensors(load, tmp_path, tensors, message):
    save_file(tensors, tmp_path / "colours")
    with pytest.raises(vcore.VcoreError, match=message):
        load(stages={"enlarge": {"weights": tmp_path / "colours"}}).load_weights()


def test_a_batch_under_a_wrapper_is_not_skipped_as_finished(cli, load, tiny):
    Path("prompts.txt").write_text(PROMPT)
    command = ["run", "--prompts", "prompts.txt", "-m", tiny(), "--seed", 0, *SMALL_FLAGS]
    skipped = ["skipping" in cli(*command, *own)[2] for own in ([], ["--stage", "louder"], ["--stage", "louder"])]
    assert skipped == [False, False, True]
    assert sorted(len(read_settings(path)["stages"]) for path in Path("outputs").iterdir()) == [0, 1]


def test_a_wrapper_in_a_second_pipeline_leaves_the_first_alone(load, plain):
    first = load(stages=[wrapper := extras.Louder()])
    before = first.denoise(PROMPT, **SMALL)
    load("t2v-experts", stages=[wrapper]).denoise(PROMPT, **SMALL)
    assert first.denoise(PROMPT, **SMALL).equal(before) and not before.equal(plain.latents)


def test_doubled_frames_play_for_as_long(load, plain, tmp_path):
    pipe = load(stages=["double"])
    for name, make in (("a.mp4", pipe.generate), ("b.mp4", pipe.stream)):
        with av.open(path := make(PROMPT, **SMALL).save(tmp_path / name)) as container:
            assert (container.streams.video[0].frames, container.streams.video[0].average_rate) == (10, 32)
        assert (read_settings(path)["num_frames"], read_settings(path)["fps"]) == (10, 32)
    assert (plain.settings["num_frames"], plain.settings["fps"]) == (5, 16)


def test_doubling_without_saying_so_is_refused(load, tmp_path):
    class Silent(extras.Double):
        output = Stage.output

    with pytest.raises(vcore.VcoreError, match=r"Stage\.output"):
        load(stages=[Silent()]).stream(PROMPT, **SMALL).save(tmp_path / "a.mp4")
    assert not (tmp_path / "a.mp4").exists()


@pytest.mark.parametrize(("field", "before"), [(LATENTS, "decode"), (LATENTS, None), (FRAMES, None)])
def test_a_stage_that_only_consumes_a_stream_fails_the_wiring_check(load, field, before):
    class Reader(Stage):
        name, needs = "reader", (field,)

        def place(self, stages):
            return insert(stages, self, before=before) if before else [*stages, self]

        def run(self, state, run):
            list(state[field])

    with pytest.raises(vcore.VcoreError, match="uses it up"):
        load(stages=[Reader()])


def test_denoise_needs_no_decoder(checkpoint, plain):
    for file in checkpoint.glob("vae/*.safetensors*"):
        file.unlink()
    assert vcore.Pipeline(checkpoint, device="cpu").denoise(PROMPT, **SMALL).equal(plain.latents)


@pytest.mark.parametrize("make", [vcore.Pipeline, vcore.load])
def test_a_misspelt_keyword_gets_a_suggestion(make):
    with pytest.raises(vcore.VcoreError, match="Did you mean 'attention'"):
        make(atention="dense")


def test_a_second_denoise_refines(load):
    class Rest(Denoise):
        name = "refine"

        def start(self, state, denoiser):
            return super().start(state, denoiser).map(lambda _: torch.cat(list(state[LATENTS]), 2))

        def sigmas(self, sampler):
            return super().sigmas(sampler)[1:]

        def place(self, stages):
            return insert(stages, self, after="denoise")

    usual, seen = next(stage for stage in load().model.stages() if stage.name == "denoise"), []
    pipe = load(stages=[Rest(usual.denoiser, (*usual.needs, LATENTS))])
    refined = pipe.denoise(PROMPT, callback=seen.append, **SMALL)
    assert [(x.stage, x.done, x.total) for x in seen[-3:]] == [("denoise", 1, 2), ("denoise", 2, 2), ("refine", 1, 1)]
    assert error(refined, seen[-2].latents) > 1e-2


def test_progress_covers_loading_and_estimates_the_clean_latents(tiny):
    seen, settings = [], SMALL | {"sampler": "euler", "sigmas": [1, 0.6]}
    pipe = vcore.load(tiny(), device="cpu", callback=seen.append)
    assert [(x.stage, x.done, x.latents) for x in seen] == [("load", n, None) for n in range(seen[0].total + 1)]
    seen.clear()
    latents = pipe.denoise(PROMPT, callback=seen.append, **settings)
    in_one_step = pipe.denoise(PROMPT, **settings | {"sigmas": [1], "num_inference_steps": 1})
    assert len(seen) == 2 and error(seen[0].latents, in_one_step) < 1e-6 and error(seen[1].latents, latents) < 1e-6


def test_loading_can_be_cancelled_and_taken_up_again(load, plain):
    pipe = load()
    with pytest.raises(vcore.VcoreError, match="cancelled in load"):
        pipe.load_weights(callback=lambda progress: progress.done < 2)
    assert pipe.denoise(PROMPT, **SMALL).equal(plain.latents)


@pytest.mark.parametrize("placement", ["resident", "streamed"])
def test_closing_frees_the_weights_and_they_load_again(load, plain, placement):
    with load(placement=placement) as pipe:
        video = pipe.generate(PROMPT, **SMALL)
        parts = [weakref.ref(pipe.part(name)) for name in ("dit", "decoder", "text_encoder")]
    gc.collect()
    assert [part() for part in parts] == [None] * 3
    pipe.close()
    assert np.array_equal(pipe.generate(PROMPT, **SMALL).frames, video.frames) and video.latents.equal(plain.latents)


class Scale(Transform):
    """Multiplies each block's last layer, and says that it takes no room."""

    def __init__(self, factor):
        super().__init__()
        self.factor, self.seen = factor, {}

    def sizes(self, block):
        return {"out.weight": 0}

    def apply(self, block, name):
        self.seen[name] = block.out.weight.clone()
        block.out.weight *= self.factor


@pytest.mark.parametrize("placement", ["resident", "streamed"])
def test_transforms_come_in_order_after_loras_and_before_streaming(load, tmp_path, placement):
    down, up, layer = torch.ones(1, 48), torch.full((48, 1), 0.01), "blocks.1.attn1.to_out.0"
    save_file({f"{layer}.lora_A.weight": down, f"{layer}.lora_B.weight": up}, lora := tmp_path / "lora.safetensors")
    base, (first, last) = load().part("dit").blocks[1].out.weight, (Scale(2), Scale(3))
    pipe = load(lora=lora, transforms=[first, last], placement=placement)
    latents = pipe.denoise(PROMPT, **SMALL)
    assert list(first.seen) == ["blocks.0", "blocks.1"] and first.seen["blocks.1"].equal(base + 0.01)
    assert last.seen["blocks.1"].equal(2 * (base + 0.01))
    by_hand = load(lora=lora)
    for block in by_hand.part("dit").blocks:
        block.out.weight.data *= 6
    assert error(latents, by_hand.denoise(PROMPT, **SMALL)) < 1e-5
    pipe.set_lora(None)
    assert error(pipe.denoise(PROMPT, **SMALL), load(transforms=[Scale(6)]).denoise(PROMPT, **SMALL)) < 1e-5


def test_a_transform_is_recorded_and_its_sizes_count(load):
    plans = [pipe.plan(pipe.request(PROMPT, **SMALL)) for pipe in (load(), load(transforms=[Scale(2)]))]
    usual, smaller = (plan.memory["parts"]["dit"]["weights_gib"] * 2**30 for plan in plans)
    assert usual - smaller == pytest.approx(2 * 48 * 48 * 4, rel=0.1)
    assert [plan.settings.get("transforms") for plan in plans] == [None, {"Scale": {}}]


def test_a_transform_that_cannot_run_says_why(load):
    class Picky(Transform):
        def unsupported(self, runtime):
            return "it needs a GPU"

    with pytest.raises(vcore.VcoreError, match="Picky cannot run: it needs a GPU"):
        load(quantize=Picky())


def test_the_dry_run_prints_what_the_video_records(cli, load, tiny):
    command = ["run", PROMPT, "-m", tiny(), *SMALL_FLAGS, "--seed", 1, "--stage", "double", "--guidance", "apg"]
    plan = json.loads(cli(*command, "--dry-run")[1])
    assert cli(*command)[0] == 0
    recorded = read_settings(Path(plan.pop("output")))
    assert plan.pop("memory") and plan.pop("runs")[-1] == "double" and recorded == {"vcore": 2, **plan}
