"""A LoRA on a frozen base that is shared, streamed or held in low bits."""

import itertools
import weakref
from importlib.util import find_spec

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import vcore
from tests.helpers import DEVICE, error
from tests.parallel.ranks import on_ranks
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, write_rows
from vcore.errors import VcoreError
from vcore_train import checkpoints, copies
from vcore_train.adapter import Beside
from vcore_train.config import Config
from vcore_train.fitting import Needs, Room
from vcore_train.held_out import held_out_losses
from vcore_train.job import Job
from vcore_train.recomputation import Recomputation

LORA = {"lora": {"rank": 2}, "optimizer": {"lr": 0.02}}
SMALLEST = {"streamed_blocks": 2, "activation_checkpointing": "offload"}
DMD2 = {"method": "dmd2", "attention": "vsa", "method_options": {"student_interval": 1, "timesteps": [1000, 600]}}


def take(trainer, first, last):
    return [trainer.step(parts) for parts in trainer.batches.of(range(first, last + 1))]


def job_of(model, folder, **changes):
    return Job(Config.parse(runs.settings(model, folder, **changes), "test"))


@pytest.mark.parametrize("model", ["wan", "hunyuan"])
def test_thin_products_give_the_gradients_of_merged_weights(tiny, hunyuan, tmp_path, monkeypatch, model):
    if model == "hunyuan":
        write_rows(tmp_path / "set/rows.parquet", [fastvideo_row(text_embedding=floats(4, 32))])
    trainer = runs.trainer_of(hunyuan if model == "hunyuan" else tiny(), tmp_path, lora={"rank": 3, "alpha": 5})
    take(trainer, 1, 1)
    network, found = trainer.networks["student"], []
    for merging in (False, True):
        if merging:
            monkeypatch.setattr(
                Beside, "forward", lambda self, x: torch.nn.functional.linear(x, self.weight, self.bias)
            )
        next(trainer.job.method.losses(trainer.networks, runs.first_batch(trainer))).value.backward()
        found.append(torch.cat([x.grad.flatten() for x in network.trained.values() if x.grad is not None]))
        trainer.optimisers["student"].discard_gradients()
    assert 0 < error(*found) < 1e-4 and all(x.grad is None for x in network.dit.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=pytest.mark.gpu, id="gpu")])
@pytest.mark.parametrize("base", [None, "int8"])
def test_streaming_and_offloading_change_nothing(tiny, tmp_path, monkeypatch, base, device):
    monkeypatch.setattr(copies, "_PIECE_BYTES", 1024)
    options = LORA | {"quantize_base": base, "batch_size": 2, "micro_batch_size": 1, "device": device}
    plain, small = (runs.trainer_of(tiny(), tmp_path, **options, **own) for own in ({}, SMALLEST))
    expected = [pytest.approx(step, rel=0 if device == "cpu" else 1e-2, abs=0) for step in take(plain, 1, 3)]
    assert take(small, 1, 3) == expected
    assert all(x.is_cpu for x in small.networks["student"].dit.blocks.parameters())


@pytest.mark.parametrize(("base", "tolerance"), [("int8", 0.01), ("fp8", 0.05), ("nvfp4", 0.2)])
def test_a_low_bit_base_is_smaller_and_trains_alike(tiny, tmp_path, base, tolerance):
    exact, low = (runs.trainer_of(tiny(), tmp_path, **LORA, quantize_base=x) for x in (None, base))
    sizes = [sum(x.nbytes for x in own.networks["student"].dit.blocks.parameters()) for own in (exact, low)]
    ours, theirs = take(low, 1, 3), take(exact, 1, 3)
    assert sizes[1] < 0.5 * sizes[0] and ours != theirs
    assert ours == [pytest.approx(step, rel=tolerance) for step in theirs]


def test_roles_share_their_base_and_nothing_that_they_train(tiny, tmp_path):
    trainer = runs.trainer_of(tiny("t2v-experts"), tmp_path, **LORA, **DMD2, quantize_base="int8", streamed_blocks=1)
    frozen = {
        name: {x.data_ptr() for x in own.dit.parameters() if not x.requires_grad}
        for name, own in trainer.networks.items()
    }
    for suffix in ("", "_2"):
        assert frozen[f"student{suffix}"] == frozen[f"teacher{suffix}"] == frozen[f"critic{suffix}"]
    trained = [{x.data_ptr() for x in own.trained.values()} for own in trainer.networks.values()]
    assert not any(a & b for a, b in itertools.combinations([frozen["student"], frozen["student_2"], *trained], 2))
    batch, teacher = runs.first_batch(trainer), trainer.networks["teacher"]
    inputs = batch.noise(), torch.tensor([950.0]), batch.condition
    before = teacher(*inputs)
    take(trainer, 1, 3)
    assert torch.equal(teacher(*inputs), before) and not torch.equal(trainer.networks["student"](*inputs), before)


def test_a_streamed_base_leaves_for_the_samples_and_training_goes_on_exactly(tiny, tmp_path):
    options = LORA | SMALLEST | {"ema": {}, "attention": "vsa"}
    staying, leaving = (runs.trainer_of(tiny(), tmp_path, **options) for _ in range(2))
    weight = weakref.ref(leaving.networks["student"].dit.blocks[0].qkv.weight)
    assert take(staying, 1, 1) == take(leaving, 1, 1)
    with leaving.making_room():
        assert weight() is None
    assert take(staying, 2, 3) == take(leaving, 2, 3) and runs.same(staying.state(), leaving.state())


RESUMED = {
    "low bits, streamed": ("t2v", {"quantize_base": "int8", "repeats": [1.5], "held_out": {"rows": 2}, **SMALLEST}),
    "two experts": ("t2v-experts", {"ema": {}}),
    "shared base": ("t2v", DMD2),
    "8-bit moments": ("t2v", {"lora": {"rank": 128}, "optimizer": {"lr": 0.01, "bits": 8}}),
}


@pytest.mark.parametrize("name", RESUMED)
def test_resuming_is_exact(tiny, tmp_path, name):
    if name == "8-bit moments":
        pytest.importorskip("bitsandbytes")
    model, options = tiny(RESUMED[name][0]), LORA | RESUMED[name][1]
    whole, resumed = (runs.trainer_of(model, tmp_path, **options) for _ in range(2))
    take(whole, 1, 2)
    checkpoints.load(checkpoints.read(whole.save(2)).path, resumed.state())
    assert take(resumed, 3, 5) == take(whole, 3, 5) and runs.same(resumed.state(), whole.state())


@pytest.mark.parametrize("device", ["cpu", pytest.param(DEVICE, marks=pytest.mark.gpu, id="gpu")])
def test_8_bit_moments_are_a_quarter_and_follow_the_exact_ones(tiny, tmp_path, device):
    pytest.importorskip("bitsandbytes")
    options = {"lora": {"rank": 128}, "device": device}
    exact, small = (runs.trainer_of(tiny(), tmp_path, **options, optimizer={"lr": 1e-3, "bits": x}) for x in (32, 8))
    assert take(small, 1, 4) == [pytest.approx(step, rel=0.03) for step in take(exact, 1, 4)]
    moments = [sum(x.nbytes for name, x in own.state().items() if "/weight/" not in name) for own in (exact, small)]
    assert moments[1] < 0.27 * moments[0]


def test_less_room_streams_then_recomputes_then_offloads(tiny, tmp_path, caplog):
    job = job_of(vcore.Pipeline("demo", device="cpu").checkpoint.folder, tmp_path, **LORA, data=demo_set(tmp_path))
    needs, shapes, most = Needs([job.lead], job.config, job.sizes), set(job.shapes), job.fit.device_bytes
    assert (job.fit.checkpointing, job.fit.streamed_blocks) == ("selective", 0)
    rooms = [Room(most * share / 100, float("inf")) for share in range(110, 0, -1)]
    fits = [needs.fit(shapes, room) for room in rooms]
    assert list(dict.fromkeys(fit.checkpointing for fit in fits)) == ["selective", "full", "offload"]
    assert any(fit.streamed_blocks and fit.checkpointing == "selective" for fit in fits)
    assert all(room.holds(fit) or fit == fits[-1] for room, fit in zip(rooms, fits, strict=True))
    assert needs.fit(shapes, Room(1, 0)).host_bytes == 0
    assert job_of(tiny(), tmp_path, **LORA, max_memory="1KiB").fit.checkpointing != "selective"
    assert "training may take" in caplog.text


def demo_set(folder):
    spec = vcore.Pipeline("demo", device="cpu").model.spec
    row = fastvideo_row(vae_latent=floats(spec.vae.z_dim, 9, 16, 24), text_embedding=floats(3, spec.dit.text_dim))
    return write_rows(folder / "demo/rows.parquet", [row])


@given(st.integers(1, 80).flatmap(lambda blocks: st.tuples(st.integers(0, blocks), st.just(blocks))))
def test_streamed_blocks_are_distinct(counts):
    chosen = copies.spread(*counts)
    assert len(set(chosen)) == counts[0] and chosen == sorted(chosen) and set(chosen) <= set(range(counts[1]))


def test_spare_memory_spares_the_last_blocks_by_what_the_first_step_measured(monkeypatch):
    allocated = [100]
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: allocated[0])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda _: allocated[0] + 30)
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", lambda _: None)
    recomputation = Recomputation("selective", torch.device("cpu"), 300)

    def spared(shape, size):
        allocated[0] = 100
        with recomputation.step(shape):
            for _ in (found := [index for index in range(10) if recomputation.spares(index, 10)]):
                with recomputation.sparing():
                    allocated[0] += size
        return found

    assert [spared("small", 25), spared("large", 100)] == [[0, 9], [0, 9]]
    assert [spared("small", 25), spared("large", 100)] == [[5, 6, 7, 8, 9], [9]]


@pytest.mark.gpu
def test_blocks_that_spare_memory_keeps_train_as_recomputed_ones_do(tiny, tmp_path):
    auto, selective = (
        runs.trainer_of(tiny(), tmp_path, device=DEVICE, activation_checkpointing=x) for x in ("auto", "selective")
    )
    assert take(auto, 1, 6) == [pytest.approx(step, rel=1e-2) for step in take(selective, 1, 6)]
    assert auto.recomputation.spared >= 2 and selective.recomputation.spared == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantize_base": "int8"}, "quantize_base goes with lora"),
        ({"export": "lora"}, "export=lora goes with lora"),
        (LORA | {"quantize_base": "int9"}, "int8"),
        (LORA | {"quantize_base": "int8", "export": "full"}, "exports its LoRA alone"),
        (LORA | {"streamed_blocks": 1, "activation_checkpointing": "none"}, "does not go with"),
        ({"optimizer": {"bits": 8}, "shard_size": 1}, "sharded weights"),
        ({"max_memory": "lots"}, "max_memory is a number"),
    ],
)
def test_refusals(tiny, tmp_path, changes, message):
    with pytest.raises(VcoreError, match=message):
        job_of(tiny(), tmp_path, **changes)


def trained(cases):
    """Each case's figures, held-out losses and LoRA."""
    found = {}
    for name, (model, folder, options) in cases.items():
        trainer = runs.trainer_of(model, folder, **options)
        figures = take(trainer, 1, 2)
        figures += [held_out_losses(trainer.job, trainer.networks, trainer.batches)] if trainer.job.held_out else []
        found[name] = figures, torch.cat([x.detach().flatten() for x in trainer.networks["student"].trained.values()])
    return found


def test_two_ranks_equal_one(tiny, tmp_path):
    runs.random_set(tmp_path / "set")
    # A large eps keeps Adam from blowing up the rounding of gradients that are all but zero.
    common = {"lora": {"rank": 2}, "batch_size": 2, "optimizer": {"lr": 0.01, "eps": 1e-3}}
    held_out = {"held_out": {"rows": 1, "draws": 2}, "repeats": [1.5]}
    cases = {
        "low bits, streamed": (tiny(), tmp_path, common | held_out | SMALLEST | {"quantize_base": "int8"}),
        "shared base": (tiny(), tmp_path, common | DMD2 | {"streamed_blocks": 1, "batch_size": 1}),
        "sharded experts": (tiny("t2v-experts"), tmp_path, common | held_out),
    }
    if find_spec("bitsandbytes"):
        cases["8-bit"] = tiny(), tmp_path, common | {"lora": {"rank": 128}, "optimizer": {"eps": 1e-3, "bits": 8}}
    expected = trained(cases)
    for name, (figures, weights) in on_ranks(2, trained, cases)[-1].items():
        assert figures == [pytest.approx(step, rel=1e-4) for step in expected[name][0]], name
        assert error(weights, expected[name][1]) < 1e-5, name
