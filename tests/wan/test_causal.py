import itertools
import json
import math
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vcore
import vcore_demo
from tests.helpers import edit_json, error, picture
from tests.wan.masked import Masked, handle
from vcore._engine.execute import Execution
from vcore.attention import Call
from vcore.dense import Dense
from vcore.replay import Replay
from vcore.stage import Stage, insert
from vcore_wan.causal import history
from vcore_wan.causal.attention import CLIP_FRAMES, ROLLOUT, Causal, CausalOptions
from vcore_wan.dit import WanDiT

SIZE = {"height": 32, "width": 48, "num_frames": 29, "seed": 0}
LAYOUTS = [
    {},
    {"window": 4},
    {"window": 5, "sink": 1},
    {"first_block": 1, "window": 4, "sink": 2, "frames_per_block": 2},
]


def as_published(folder, target, shift):
    shutil.copytree(folder, target)
    edit_json(target / "model_index.json", _class_name="WanCausalDMDPipeline")
    scheduler = {"_class_name": "SelfForcingFlowMatchScheduler", "shift": shift, "extra_one_step": True}
    (target / "scheduler/scheduler_config.json").write_text(json.dumps(scheduler))
    for config in target.glob("transformer*/config.json"):
        edit_json(config, _class_name="CausalWanTransformer3DModel", local_attn_size=5, sink_size=1)
    return target


@given(st.integers(1, 12), st.integers(1, 3), st.integers(1, 3), st.integers(0, 3), st.integers(0, 4), st.booleans())
def test_the_cache_and_the_whole_clip_follow_the_mask(frames, block, first, sink, spare, rolls):
    layout = {"frames_per_block": block, "first_block": first}
    layout |= {"window": sink + max(block, first) + spare, "sink": sink} if rolls else {}
    backend, state = Causal(CausalOptions(**layout)), {CLIP_FRAMES: frames}
    q, k, v = torch.randn(3, 2, 2 * frames, 3, 4, generator=torch.Generator().manual_seed(frames))

    def attend(backend, run, state):
        plan = handle(backend, len(run), run.start, size=(1, 2)).plan
        return backend.attend(
            *(x[:, 2 * run.start : 2 * run.stop] for x in (q, k, v)), Call(plan, 0, 0, None, None, 0, state)
        )

    expected = attend(Masked(**layout), range(frames), {})
    assert error(attend(backend, range(frames), {}), expected) < 1e-5
    assert error(torch.cat([attend(backend, run, state) for run in backend.options.blocks(frames)], 1), expected) < 1e-5
    with torch.no_grad():
        rollout = {ROLLOUT: True}
        parts = [attend(backend, run, rollout) for run in backend.options.blocks(frames)]
    again = [attend(backend, run, rollout) for run in backend.options.blocks(frames)]
    assert error(torch.cat(parts, 1), expected) < 1e-5 and all(map(torch.equal, parts, again))
    assert state[0].shape[2] == min(frames, layout.get("window", frames))


@given(st.integers(1, 40), st.integers(1, 4), st.integers(1, 7), st.integers(0, 5), st.integers(0, 7), st.booleans())
def test_each_run_of_slots_comes_from_one_block_and_a_phase_has_the_same_runs(frames, size, first, sink, spare, rolls):
    window = {"window": sink + max(size, first) + spare, "sink": sink} if rolls else {}
    options, writers = CausalOptions(frames_per_block=size, first_block=first, **window), {}
    by_phase = {}
    for block in options.blocks(frames):
        writers |= dict.fromkeys(map(options.slot, block), block)
        runs = options.written_together(block)
        assert [slot for run in runs for slot in run] == sorted(writers)
        assert all(len({writers[slot] for slot in run}) == 1 for run in runs)
        assert by_phase.setdefault(options.phase(block), runs) == runs
        assert len(runs) <= len(set(writers.values())) + 2 + 2 * (first // size)


@pytest.mark.parametrize("layout", LAYOUTS)
@torch.no_grad()
def test_the_dit_block_by_block_equals_one_masked_forward(tiny, layout):
    dit, backend = vcore.load(tiny(), device="cpu").part("dit"), Causal(CausalOptions(**layout))
    latents, context, state = torch.randn(1, 4, 11, 4, 6), dit.context(torch.randn(1, 3, 24)), {CLIP_FRAMES: 11}
    blocks = backend.options.blocks(11)
    timesteps = torch.tensor([[90.0 * number for number, block in enumerate(blocks) for _ in block]])
    parts = [
        dit(
            latents[:, :, run.start : run.stop],
            timesteps[:, run.start],
            context,
            handle(backend, len(run), run.start, state),
        )
        for run in blocks
    ]
    assert error(torch.cat(parts, 2), dit(latents, timesteps, context, handle(Masked(**layout), 11))) < 1e-5
    one_block = handle(Causal(CausalOptions(frames_per_block=11)), 11, state={CLIP_FRAMES: 11})
    assert error(*(dit(latents, timesteps, context, x) for x in (one_block, handle(Dense(), 11)))) < 1e-5


@torch.no_grad()
def sampled_without_a_cache(pipe, timesteps, shift, image, **layout):
    """Each pass is over all frames so far, with the finished ones at timestep 0."""
    generator, text = torch.Generator().manual_seed(0), torch.tensor([pipe.part("tokenizer").encode("a ball").ids])
    noise, text = torch.randn(1, 4, 8, 4, 6, generator=generator), pipe.part("text_encoder")(text)
    sigmas, boundary = [shift * t / (1000 + (shift - 1) * t) for t in timesteps], pipe.model.spec.boundary_ratio or 0
    edge = min((shift * j / (1000 + (shift - 1) * j) for j in range(1, 1001)), key=lambda x: abs(x - boundary))
    done = noise[:, :, :0] if image is None else image
    for start, end in itertools.pairwise([1, 4, 7, 8] if image is not None else [0, 3, 6, 8]):
        x = noise[:, :, start:end]
        for sigma, following in zip(sigmas, [*sigmas[1:], 0], strict=True):
            dit = pipe.part("dit" if sigma >= boundary else "dit_2")
            times = torch.tensor([[0.0] * start + [1000 * sigma] * (end - start)])
            v = dit(torch.cat([done, x], 2), times, dit.context(text), handle(Masked(**layout), end))[:, :, start:]
            e = torch.randn(1, end - start, 4, 4, 6, generator=generator).transpose(1, 2) if following else 0
            if boundary and sigma >= boundary:
                y, a = x - (sigma - edge) * v, (1 - following) / (1 - edge)
                x = a * y + math.sqrt(following**2 - (a * edge) ** 2) * e if following >= boundary else y
            else:
                x = (1 - following) * (x - sigma * v) + following * e
        done = torch.cat([done, x], 2)
    return done


def test_a_causal_checkpoint_needs_no_flags_and_streams_its_blocks(tiny, tmp_path, cli):
    pipe, seen = vcore.load(folder := as_published(tiny(), tmp_path / "model", 5), device="cpu"), []
    video = pipe.generate("a ball", **SIZE)
    expected = sampled_without_a_cache(pipe, [1000, 750, 500, 250], 5, None, window=5, sink=1)
    assert video.frames.shape == (29, 32, 48, 3) and error(video.latents, expected) < 1e-5
    stream = pipe.stream("a ball", **SIZE, callback=seen.append)
    assert np.array_equal(next(stream), video.frames[:1])
    assert [(x.done, x.total) for x in seen if x.stage == "denoise"] == [(step, 12) for step in (1, 2, 3, 4)]
    assert vcore.Pipeline(folder, kernels="torch").attention[1].options.kernel == "torch"
    assert "only with the attention causal" in cli("run", "a ball", "-m", folder, "--attention", "dense")[2]
    assert "must hold the sink and a block" in cli("run", "a ball", "-m", folder, "--set", "attention.window=3")[2]
    with pytest.raises(vcore.VcoreError, match="from text alone"):
        pipe.request("a ball", image=picture())


def test_two_experts_go_on_from_an_image_with_caches_of_their_own(tiny, tmp_path):
    folder = as_published(tiny("t2v-experts"), tmp_path / "model", 12)
    edit_json(folder / "model_index.json", boundary_ratio=0.875)
    pipe = vcore.load(folder, device="cpu")
    latents, timesteps = pipe.denoise("a ball", **SIZE, image=picture()), [1000, 850, 700, 550, 350, 275, 200, 125]
    assert (
        error(latents, sampled_without_a_cache(pipe, timesteps, 12, latents[:, :, :1], first_block=1, window=5, sink=1))
        < 1e-5
    )
    taking_turns = vcore.load(folder, device="cpu", placement="turns")
    assert torch.equal(taking_turns.generate("a ball", **SIZE, image=picture()).latents, latents)
    assert not torch.equal(pipe.denoise("a ball", **SIZE)[:, :, :1], latents[:, :, :1])


def test_later_noise_never_changes_earlier_frames(tiny):
    pipe, noise = vcore.load(tiny(), device="cpu", model_options={"sampler": "causal"}), torch.randn(1, 4, 8, 4, 6)
    other = torch.cat([noise[:, :, :3], torch.randn(1, 4, 5, 4, 6)], 2)
    first, second = (pipe.generate("a ball", **SIZE, latents=x, guidance_scale=2).frames for x in (noise, other))
    assert np.array_equal(first[:9], second[:9]) and not np.array_equal(first[9], second[9])


@pytest.mark.gpu
def test_on_a_gpu_the_cache_follows_the_mask_on_the_fastest_kernel():
    backend, state = Causal(CausalOptions(window=5, sink=1)), {CLIP_FRAMES: 11}
    qkv = torch.randn(3, 1, 11 * 70, 2, 128, generator=torch.Generator().manual_seed(0)).bfloat16()

    def call(backend, run):
        return Call(handle(backend, len(run), run.start, size=(7, 10)).plan, 0, 0, None, None, 0, state)

    expected = Masked(window=5, sink=1).attend(*qkv.float(), call(backend, range(11)))
    runs = backend.options.blocks(11)
    parts = [backend.attend(*qkv[:, :, 70 * run.start : 70 * run.stop].cuda(), call(backend, run)) for run in runs]
    assert error(torch.cat(parts, 1).cpu(), expected) < 4e-3


@pytest.mark.gpu
def test_on_a_gpu_a_longer_stream_takes_no_more_memory(tiny):
    options = {"model_options": {"sampler": "causal"}, "attention_options": {"window": 6}, "dtype": "float32"}
    pipe, peaks = vcore.load(tiny(), device="cuda", **options), []
    for frames in (81, 81, 321):
        torch.cuda.reset_peak_memory_stats()
        streamed = np.concatenate(list(pipe.stream("a ball", **SIZE | {"num_frames": frames})))
        peaks.append(torch.cuda.max_memory_allocated())
    expected = vcore.load(tiny(), device="cpu", **options).generate("a ball", **SIZE | {"num_frames": 321}).frames
    assert peaks[2] <= peaks[1] and np.abs(streamed.astype(int) - expected).max() <= 2


@pytest.mark.parametrize(("layout", "recordings"), list(zip(LAYOUTS, (12, 6, 6, 4), strict=True)))
def test_blocks_of_one_phase_share_a_recording(tiny, layout, recordings, monkeypatch):
    pipe = vcore.load(tiny(), device="cpu", model_options={"sampler": "causal"}, attention_options=layout)
    settings = SIZE | {"num_frames": 4 * 36 - 3 - 4 * ("first_block" in layout), "timesteps": [1000]}
    expected, made = pipe.denoise("a ball", **settings), []
    # Like a graph, the closure keeps the slots and the length of the cache that it was made with.
    monkeypatch.setattr(history, "Replay", lambda dit, work, *buffers: made.append(1) or work)
    monkeypatch.setattr(Execution, "can_replay", lambda *_: True)
    assert torch.equal(pipe.denoise("a ball", **settings), expected) and len(made) == recordings


@pytest.mark.gpu
@pytest.mark.parametrize("case", ["plain", "guided", "fp8", "PyTorch's attention", "int8", "Triton's int8"])
def test_recorded_passes_give_the_same_frames_with_two_streams_at_once(tmp_path, case, monkeypatch):
    from benchmarks import full_size

    folder = shutil.copytree(vcore_demo.FOLDER, tmp_path / "model")
    head_dim, kernel = 64 if "Triton" in case else 128, "torch" if "PyTorch" in case else "auto"
    full_size.enlarge(folder, {"transformer": {"attention_head_dim": head_dim, "num_attention_heads": 2}})
    layout = {"window": 7, "sink": 1, "kernel": kernel, "precision": "int8" if "int8" in case else "exact"}
    options = {"attention_options": layout, "kernels": "triton", "quantize": "fp8" if case == "fp8" else None}
    forward = WanDiT.forward
    pipe, replays, real = vcore.load(folder, model_options={"sampler": "causal"}, **options), [], Replay.__call__
    monkeypatch.setattr(Replay, "__call__", lambda *inputs: replays.append(1) or real(*inputs))

    def frames():
        settings = SIZE | {"num_frames": 65, "guidance_scale": 1 + (case == "guided")}
        streams = [pipe.stream(prompt, **settings) for prompt in ("a red ball", "a blue cube bouncing in the snow")]
        return np.concatenate([np.stack(pair) for pair in zip(*streams, strict=True)], 1)

    first, second = frames(), frames()
    assert len(replays) == 2 * 2 * (1 + (case == "guided")) * (6 * 5 - 1 - 2)
    replays.clear()

    def short_of_memory(*inputs, **keywords):
        velocity = forward(*inputs, **keywords)
        if torch.cuda.is_current_stream_capturing():
            raise torch.OutOfMemoryError
        return velocity

    with monkeypatch.context() as patch:
        patch.setattr(WanDiT, "forward", short_of_memory)
        assert np.array_equal(first, frames()) and not replays
    assert np.array_equal(first, frames()) and replays
    pipe.part("dit"), replays.clear()  # The user may have added hooks, so it is no longer recorded.
    assert np.array_equal(first, second) and np.array_equal(first, frames()) and not replays


def test_a_stage_that_draws_before_the_noise_does_not_share_its_numbers(tiny):
    class Early(Stage):
        name = "early"

        def run(self, state, run):
            torch.randn(3, generator=run.generator)

        def place(self, stages):
            return insert(stages, self, before="noise")

    options = {"device": "cpu", "model_options": {"sampler": "causal"}}
    settings, generator = SIZE | {"timesteps": [1000]}, torch.Generator().manual_seed(0)
    _, noise = torch.randn(3, generator=generator), torch.randn(1, 4, 8, 4, 6, generator=generator)
    expected = vcore.load(tiny(), **options).denoise("a ball", **settings, latents=noise)
    assert torch.equal(vcore.load(tiny(), stages=[Early()], **options).denoise("a ball", **settings), expected)


def test_a_window_runs_past_the_rope_table_in_the_same_memory(tiny):
    options = {"model_options": {"sampler": "causal"}, "attention_options": {"frames_per_block": 100, "window": 200}}
    pipe = vcore.load(tiny(), device="cpu", validators={"limits": {"max_frames": 5000}}, **options)
    short, long = (pipe.request("a ball", height=16, width=16, num_frames=n, timesteps=[1000]) for n in (801, 4401))
    assert pipe.memory(short) == pipe.memory(long)
    assert (latents := pipe.denoise(long)).shape[2] == 1101 and latents.isfinite().all()


def test_an_endless_stream_outlasts_its_window_and_takes_a_new_prompt_at_the_next_block(tiny):
    options = {"model_options": {"sampler": "causal"}, "attention_options": {"window": 4}}
    pipe, size = (
        vcore.load(tiny(), device="cpu", **options),
        {"height": 16, "width": 16, "seed": 0, "timesteps": [1000]},
    )

    def frames(first, second=None, after=4):
        stream = pipe.stream(first, **size, endless=True)
        chunks = list(itertools.islice(stream, after))
        if second:
            stream.send(prompt=second)
        return np.concatenate([*chunks, *itertools.islice(stream, 9 - after)])

    usual, changed = frames("a red ball"), frames("a red ball", "a blue cube at night")
    assert len(usual) == 33 and np.array_equal(usual, frames("a red ball", "a red ball"))
    assert np.array_equal(usual[:21], changed[:21]) and not np.array_equal(usual[21:25], changed[21:25])
    assert np.array_equal(usual, frames("a blue cube at night", "a red ball", after=0))
    with pytest.raises(vcore.VcoreError, match="cannot be saved"):
        pipe.stream("a", **size, endless=True).save("never.mp4")
    with pytest.raises(vcore.VcoreError, match="in one piece"):
        vcore.Pipeline(tiny(), device="cpu").stream("a", **size | {"timesteps": None}).send(prompt="b")
