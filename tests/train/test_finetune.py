import json
import math

import pytest
import torch
from diffusers.training_utils import compute_density_for_timestep_sampling, compute_loss_weighting_for_sd3
from torch.utils._python_dispatch import TorchDispatchMode

import vcore
from tests.helpers import DEVICE, error
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, write_clip, write_rows
from vcore.training import Batch, Task, make_method
from vcore_train.seeds import generator_for


@pytest.mark.parametrize("variant", ["t2v", "i2v", "ti2v"])
def test_loss_and_gradients_equal_those_of_diffusers_transformer(tiny, tmp_path, variant):
    folder, channels = tiny(variant), 12 if variant == "ti2v" else 4
    model, vae = runs.diffusers_dit(folder), json.loads((folder / "vae/config.json").read_text())
    raw, first = (torch.from_numpy(floats(channels, 2, 4, 6, seed=seed)) for seed in (1, 2))
    columns = {"vae_latent": raw.numpy(), **({} if variant == "t2v" else {"first_frame_latent": first.numpy()})}
    columns |= {"clip_feature": floats(257, model.config.image_dim)} if variant == "i2v" else {}
    write_rows(
        tmp_path / "set/rows.parquet", [fastvideo_row(n, text_embedding=floats(2 + n, 24), **columns) for n in (0, 1)]
    )
    options = {"shift": 3, "precondition_outputs": True}
    trainer = runs.trainer_of(folder, tmp_path, batch_size=2, seed=5, method_options=options)
    [loss] = trainer.job.method.losses(trainer.networks, batch := runs.first_batch(trainer, 7))
    loss.value.backward()

    generators = [generator_for(5, "sample", 7, place) for place in range(2)]
    level = (
        1 - torch.stack([(1000 * torch.rand((), dtype=torch.float64, generator=g)).floor() for g in generators]) / 1000
    )
    sigma = (3 * level / (1 + 2 * level)).float().view(2, 1, 1, 1, 1)
    noise = torch.stack([torch.randn(raw.shape, generator=g) for g in generators])
    clean = (raw - torch.tensor(vae["latents_mean"]).view(-1, 1, 1, 1)) / torch.tensor(vae["latents_std"]).view(
        -1, 1, 1, 1
    )
    noisy, timesteps, image = (1 - sigma) * clean + sigma * noise, 1000 * sigma.flatten(), None
    inputs = noisy.clone()
    if variant == "i2v":
        mask = torch.tensor([1.0, 0]).view(1, 1, 2, 1, 1).expand(2, 4, 2, 4, 6)
        inputs = torch.cat([noisy, mask, first.expand_as(noisy)], 1)
        image = torch.from_numpy(columns["clip_feature"]).expand(2, -1, -1)
    if variant == "ti2v":
        inputs[:, :, 0], timesteps = first[:, 0], timesteps[:, None] * (torch.arange(12) >= 6)
    predicted = noisy - sigma * model(inputs, timesteps, runs.padded(batch.condition), image).sample
    if variant == "ti2v":
        predicted = torch.cat([first[:, :1].expand(2, -1, -1, -1, -1), predicted[:, :, 1:]], 2)
    (expected := (predicted - clean).square().mean()).backward()
    assert loss.value.item() == pytest.approx(expected.item(), rel=1e-5)
    runs.assert_gradients_match(runs.gradients(trainer.networks["student"]), model)


def drawn(options, count=4000, frames=1, **task):
    """The timesteps that a network is given, and the loss if it is always wrong by 1."""
    method, seen = make_method("finetune", {"shift": 1, **options}), []
    method.prepare(Task(None, **task))

    def network(noisy, timesteps, condition):
        seen.append(timesteps["video"])
        return noisy / (seen[-1].view(count, 1, -1, 1, 1) / 1000) + 1

    generators = (torch.Generator().manual_seed(0),) * count
    [loss] = method.losses({"student": network}, Batch(1, torch.zeros(count, 1, frames, 1, 1), None, generators))
    return seen[0], loss.value.item()


@pytest.mark.parametrize(
    "options",
    [
        {"density": "uniform"},
        {"density": "logit_normal", "logit_mean": 0.7, "logit_std": 1.5},
        {"density": "mode", "mode_scale": 1.2},
    ],
)
def test_densities_are_diffusers(options):
    torch.manual_seed(0)
    rest = {name: value for name, value in options.items() if name != "density"}
    theirs = 1000 - (1000 * compute_density_for_timestep_sampling(options["density"], 100_000, **rest)).floor()
    levels = torch.linspace(0.1, 0.9, 9)
    assert (drawn(options)[0].quantile(levels) - theirs.quantile(levels)).abs().max() < 25


@pytest.mark.parametrize("weighting", ["none", "sigma_sqrt", "cosmap"])
def test_weightings_are_diffusers(weighting):
    timesteps, loss = drawn({"weighting": weighting, "shift": 2}, 50)
    assert loss == pytest.approx(compute_loss_weighting_for_sd3(weighting, timesteps / 1000).mean().item(), rel=1e-4)


def test_diffusion_forcing_draws_and_weighs_each_block():
    timesteps, loss = drawn({"weighting": "diffusion_forcing", "frames_per_block": 2}, 20, 5, timesteps_by_frame=True)
    assert torch.equal(timesteps[:, [0, 2]], timesteps[:, [1, 3]]) and (timesteps[:, 0] != timesteps[:, 4]).any()
    bell = torch.tensor([math.exp(-2 * ((i - 500) / 1000) ** 2) - math.exp(-0.5) for i in range(1000)])
    assert loss == pytest.approx((bell / bell.mean())[(1000 - timesteps).round().long()].mean().item(), rel=1e-4)
    with pytest.raises(vcore.VcoreError, match="a timestep for each frame"):
        drawn({"frames_per_block": 2})


def test_an_expert_trains_on_its_own_timesteps_and_replaces_only_itself(tiny, tmp_path):
    timesteps = drawn({}, 500, timesteps=(0, 875))[0]
    assert 850 < timesteps.max() < 875 <= drawn({}, 500, timesteps=(875, 1000))[0].min()
    with pytest.raises(vcore.VcoreError, match="which of the model's 2 DiTs"):
        runs.train(base := tiny("t2v-experts"), tmp_path, expert=3)
    export = runs.train(base, tmp_path, expert=2, steps=1)
    assert runs.same(runs.weights(export), runs.weights(base))
    assert not runs.same(runs.weights(export, "transformer_2"), runs.weights(base, "transformer_2"))


@pytest.mark.parametrize("family", ["wan", "hunyuan", "stepvideo"])
def test_every_family_is_trained_on_the_velocity_that_it_samples_with(family, request, tiny, tmp_path, cli):
    model, frames = (tiny(), 5) if family == "wan" else (request.getfixturevalue(family), 17)
    size = {"height": 32, "width": 48, "num_frames": frames}
    write_clip(tmp_path / "clips/a.mkv", (255 * torch.rand(frames, 32, 48, 3)).byte().numpy())
    (tmp_path / "clips/a.txt").write_text("a red ball")
    flags = [f"--{name}={value}" for name, value in (size | {"fps": 16, "device": "cpu"}).items()]
    assert cli("prepare", tmp_path / "clips", "-m", model, "-o", tmp_path / "set", *flags)[0] == 0

    trainer = runs.trainer_of(model, tmp_path)
    batch = runs.first_batch(trainer)
    noise, plain = batch.noise(), {"positive_magic": ""} if family == "stepvideo" else {}
    pipe = vcore.Pipeline(model, device="cpu")
    sampled = pipe.denoise("a red ball", **size, **plain, latents=noise, num_inference_steps=1, guidance_scale=1)
    with torch.no_grad():
        velocity = trainer.networks["student"](
            noise, torch.tensor([999.0 if family == "wan" else 1000]), batch.condition
        )
    assert error(noise - velocity, sampled) < (2e-3 if family == "wan" else 1e-5)

    before = runs.weights(model)
    for method in (
        {"method": "finetune", "lora": {"rank": 2}},
        {"method": "dmd2", "method_options": {"student_interval": 1}},
    ):
        export = runs.train(model, tmp_path, steps=1, batch_size=2, overwrite=True, **method)
        after = runs.weights(export)
        assert after.keys() == before.keys() and not runs.same(after, before)
        video = vcore.Pipeline(export, device="cpu").denoise("a ball", num_inference_steps=3)
        assert video.shape == noise.shape and video.isfinite().all()


@pytest.mark.parametrize("attention", ["dense", "vsa", "sta"])
def test_recomputing_changes_no_gradient(tiny, tmp_path, attention):
    found = {}
    for mode in ("none", "selective", "full", "offload"):
        trainer = runs.trainer_of(tiny(), tmp_path, attention=attention, activation_checkpointing=mode)
        next(trainer.job.method.losses(trainer.networks, runs.first_batch(trainer))).value.backward()
        found[mode] = runs.gradients(trainer.networks["student"])
    assert all(runs.same(found["none"], gradients) for gradients in found.values())


@pytest.mark.parametrize(("mode", "again"), [("none", 0), ("selective", 2), ("full", 4)])
def test_selective_recomputing_spares_self_attention(tiny, tmp_path, mode, again):
    class Count(TorchDispatchMode):
        kernels = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.kernels += "attention" in str(op) and "backward" not in str(op)
            return op(*args, **kwargs or {})

    trainer = runs.trainer_of(tiny(), tmp_path, activation_checkpointing=mode)
    [loss] = trainer.job.method.losses(trainer.networks, runs.first_batch(trainer))
    with Count() as count:
        loss.value.backward()
    assert count.kernels == again


def test_blocks_compile_once_for_all_layers_and_sparsities(tiny, tmp_path, monkeypatch):
    from torch._dynamo.testing import CompileCounterWithBackend

    from vcore_train import blocks

    counter, compile = CompileCounterWithBackend("eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, options: compile(function, backend=counter))
    monkeypatch.setattr(blocks, "_compiled", blocks.functools.cache(blocks._compiled.__wrapped__))
    write_rows(tmp_path / "set/rows.parquet", [fastvideo_row()])
    sparse = {"attention": "vsa", "sparsity_schedule": {"rate": 0.5, "interval": 1}, "steps": 3}
    compiled = runs.weights(runs.train(tiny(), tmp_path, compile=True, **sparse))
    assert 0 < counter.frame_count <= 5
    assert [line["sparsity"] for line in runs.metrics(tmp_path / "out")] == [0.5, 0.8, 0.8]
    plain = runs.weights(runs.train(tiny(), tmp_path, overwrite=True, **sparse))
    assert max(error(compiled[name], plain[name]) for name in plain) < 1e-3


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["dense", "vsa"])
def test_bfloat16_gradients_on_a_gpu_are_near_those_of_float32_on_a_cpu(tmp_path, attention):
    rows = [fastvideo_row(vae_latent=floats(16, 5, 16, 24), text_embedding=floats(8, 64))]
    write_rows(tmp_path / "set/rows.parquet", rows)
    found, sparsity = [], {"sparsity": 0} if attention == "vsa" else {}
    for device, compile in (("cpu", False), (DEVICE, False), (DEVICE, True)):
        options = {"device": device, "compile": compile, "attention": attention, "attention_options": sparsity}
        trainer = runs.trainer_of("demo", tmp_path, **options)
        next(trainer.job.method.losses(trainer.networks, runs.first_batch(trainer))).value.backward()
        found.append(torch.cat([x.flatten() for x in runs.gradients(trainer.networks["student"]).values()]))
    assert all(x.dtype == torch.float32 and 0 < error(x, found[0]) < 0.05 for x in found[1:])
