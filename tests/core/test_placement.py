"""Where the weights lie never changes the video."""

import gc
import json

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vcore
from tests.helpers import DEVICE, SMALL, SMALL_FLAGS, picture
from vcore._engine import memory as _memory
from vcore._engine.offloading import BlockStream
from vcore._engine.placement import Footprint, MemoryEstimate, Placement, spread

GIB = 2**30
# Wan2.2 A14B at 480p, roughly.
DIT = Footprint(27 * GIB, (GIB * 2 // 3,) * 40, is_dit=True)
DEMAND = MemoryEstimate(
    {"text": Footprint(11 * GIB, (GIB * 3 // 8,) * 24), "dit": DIT, "dit_2": DIT, "vae": Footprint(GIB // 4)},
    [["text"], [], ["dit", "dit_2"], ["vae"]],
    {"dit": 5 * GIB, "dit_2": 5 * GIB, "vae": 4 * GIB},
)


@pytest.mark.parametrize(
    ("room", "kind", "staying", "streamed"),
    [
        (79, "resident", {"text", "dit", "dit_2", "vae"}, set()),
        (47, "turns", {"text", "vae"}, set()),
        (33, "turns", {"vae"}, set()),
        (15, "streamed", {"vae"}, {"dit", "dit_2"}),
        (7.6, "streamed", {"vae"}, {"text", "dit", "dit_2"}),
    ],
)
def test_the_fastest_placement_that_fits_is_chosen(room, kind, staying, streamed):
    placement = DEMAND.choose("auto", room * GIB, True)
    assert (DEMAND.kind(placement), placement.staying, placement.streamed.keys()) == (kind, staying, streamed)


@given(st.floats(7.4, 80), st.integers(2, 60), st.data())
def test_a_placement_fits_and_streams_no_block_more_than_it_must(room, blocks, data):
    placement = DEMAND.choose("auto", room * GIB, True)
    assert DEMAND.peak(placement) <= room * GIB
    for name, count in placement.streamed.items():
        assert DEMAND.peak(Placement(frozenset(), {**placement.streamed, name: count - 1})) > room * GIB
    chosen = spread(count := data.draw(st.integers(1, blocks - 1)), blocks)
    assert len(set(chosen)) == count and set(chosen) <= set(range(1, blocks))


@pytest.mark.parametrize("size", ["16", "16GiB", " 16 gb", "16G", "16384MiB", 16, 16.0])
def test_sizes(size):
    assert _memory.parse_size(size) == 16 * GIB


@pytest.mark.parametrize("size", ["", "lots", "-1", "0", "1,5", "16 GiBs", True, float("nan"), 16 * GIB])
def test_what_is_no_size(size):
    with pytest.raises(vcore.VcoreError, match="max_memory is a number of GiB"):
        vcore.Pipeline(max_memory=size)


@pytest.mark.parametrize("count", [1, 2, 5])
@torch.no_grad()
def test_streamed_blocks_get_their_own_weights_in_any_order(count):
    width = 2048 if DEVICE == "cuda" else 8  # Large enough for a missing wait to show.
    blocks = [torch.nn.Linear(width, width, bias=number % 2, device=DEVICE) for number in range(count)]
    x, order = torch.randn(width, width, device=DEVICE), [*range(count), *range(count), *reversed(range(count)), 0]
    expected, stream = [block(x) for block in blocks], BlockStream(x.device)
    for block in blocks:
        stream.add(block)
    for _ in range(2):
        results = [blocks[index](x) for index in order]
        assert all(torch.equal(result, expected[index]) for result, index in zip(results, order, strict=True))
        assert all(block.weight.is_cpu and block.weight.is_pinned() == x.is_cuda for block in blocks)
        stream.rest()
    with torch.enable_grad(), pytest.raises(vcore.VcoreError, match="no gradients"):
        blocks[0](x.requires_grad_())


@pytest.mark.parametrize("model", ["i2v", "t2v-experts", "hunyuan", "stepvideo"])
def test_every_placement_makes_the_same_video_again_and_again(tiny, request, model):
    folder = request.getfixturevalue(model) if model in ("hunyuan", "stepvideo") else tiny(model)
    settings = SMALL | {"i2v": {"image": picture(32, 48)}, "stepvideo": {"num_frames": 1}}.get(model, {})
    expected = vcore.load(folder).generate("a ball", **settings | {"num_inference_steps": 3})
    for placement in ("turns", "streamed"):
        pipe = vcore.load(folder, placement=placement)
        assert pipe._engine.store.held == 0
        for _ in range(2):
            video = pipe.generate("a ball", **settings | {"num_inference_steps": 3})
            assert torch.equal(video.latents, expected.latents) and np.array_equal(video.frames, expected.frames)
            assert pipe._engine.store.held == pipe._engine.store.footprints["decoder"].total
        assert bool(pipe._engine.store._offloaded) == (placement == "streamed")


def test_one_expert_is_on_the_device_at_a_time(tiny):
    pipe, held = vcore.load(tiny("t2v-experts"), placement="turns"), []

    def note(progress):
        held.extend([{*pipe._engine.store._loaded}] if progress.stage == "denoise" else [])

    pipe.denoise("a ball", **SMALL | {"num_inference_steps": 4}, callback=note)
    assert [names - {"tokenizer"} for names in (held[0], held[-1])] == [{"dit"}, {"dit_2"}]


def test_streams_and_lent_parts_survive_other_requests(tiny):
    pipe, settings = vcore.load(tiny(), placement="streamed"), {**SMALL, "num_frames": 13}
    dit, stream = pipe.part("dit"), pipe.stream("a ball", **settings)
    first, whole = next(stream), pipe.generate("a ball", **settings)
    assert np.array_equal(np.concatenate([first, *stream]), whole.frames)
    assert pipe.part("dit") is dit


@pytest.mark.parametrize("placement", ["resident", "streamed"])
@pytest.mark.parametrize("where", ["Block", "FrameAttention", "load_weights"])
def test_after_a_failure_the_pipeline_is_as_good_as_new(tiny, monkeypatch, placement, where):
    from vcore import parts, transform
    from vcore_wan import dit
    from vcore_wan.vae import decoder

    options = {"placement": placement, "teacache": {"coefficients": [0.1], "threshold": 0.15}}
    settings = SMALL | {"num_inference_steps": 4}
    pipe, calls = vcore.Pipeline(tiny(), **options), iter(range(99))
    places = {"Block": [(dit.Block, "forward")], "FrameAttention": [(decoder.FrameAttention, "forward")]}

    def failing(real):
        def call(*arguments):
            if next(calls) == 1:
                raise KeyboardInterrupt
            return real(*arguments)

        return call

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        for owner, name in places.get(where, [(transform, where), (parts, where)]):
            patch.setattr(owner, name, failing(getattr(owner, name)))
        pipe.generate("a cube", **settings)
    assert not any(loaded.holders for loaded in pipe._engine.store._loaded.values())
    assert np.array_equal(*(p.generate("a ball", **settings).frames for p in (pipe, vcore.load(tiny(), **options))))


def test_small_parts_give_way_if_that_spares_reading_a_large_one_again():
    parts = {"text": Footprint(46 * GIB), "dit": Footprint(20 * GIB, is_dit=True), "vae": Footprint(5 * GIB)}
    estimate = MemoryEstimate(parts, [["text"], ["dit"], ["vae"]], {"dit": 8 * GIB, "vae": 4 * GIB})
    assert estimate.choose("auto", 77 * GIB, True) == Placement(frozenset({"text", "dit"}))


def test_the_estimate_is_printed_and_a_cap_is_kept_or_refused(tiny, cli):
    run = "run", "a ball", "-m", tiny(), *SMALL_FLAGS
    free = json.loads(cli(*run, "--dry-run")[1])["memory"]
    assert free["placement"] == "resident" and free["parts"].keys() == {"text_encoder", "dit", "decoder"}
    cap = free["estimate_gib"] - free["parts"]["text_encoder"]["weights_gib"] / 2
    capped = json.loads(cli(*run, "--dry-run", "--max-memory", cap)[1])["memory"]
    assert capped["placement"] == "turns" and capped["estimate_gib"] <= cap * 1.005
    code, _, err = cli(*run, "--max-memory", cap)
    assert code == 0 and "placement: components in turn" in err
    code, _, err = cli(*run, "--max-memory", "100KiB")
    assert code == 1 and "needs about" in err
    assert "Did you mean 'streamed'" in cli(*run, "--placement", "stream")[2]


@pytest.mark.gpu
def test_a_gpu_enforces_the_cap_and_lifts_it_afterwards(tiny):
    pipe, before = vcore.load(tiny(), max_memory=2), torch.cuda.get_per_process_memory_fraction()
    expected = pipe.generate("a ball", **SMALL).frames
    hook = pipe.part("dit").register_forward_hook(lambda *_: torch.empty(2 * GIB, dtype=torch.uint8, device="cuda"))
    gc.collect(), torch.cuda.empty_cache()
    with pytest.raises(vcore.OutOfMemory, match="stage denoise"):
        pipe.generate("a ball", **SMALL)
    hook.remove()
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(before)
    assert np.array_equal(pipe.generate("a ball", **SMALL).frames, expected)


def test_a_part_that_must_load_again_is_built_before_the_dit_has_finished(tiny, monkeypatch):
    pipe, events = vcore.load(tiny()), []
    store, settings = pipe._engine.store, SMALL | {"num_inference_steps": 1}
    first, build = pipe.generate("a ball", **settings), store._build
    monkeypatch.setattr(store, "_build", lambda: events.append("build") or build())
    pipe.generate("a ball", **settings)
    assert not events
    store._drop("decoder")
    again = pipe.generate("a ball", **settings, callback=lambda progress: events.append(progress.stage))
    assert events[:3] == ["denoise", "build", "load"] and np.array_equal(first.frames, again.frames)
