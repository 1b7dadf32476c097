import copy

import pytest
import torch

import vcore
from tests.helpers import error
from tests.train import runs
from tests.train.sets import fastvideo_row, write_rows
from vcore_train.seeds import generator_for


def nudged(network, model, seed):
    """Makes a role differ from the teacher, and returns diffusers' transformer with the same weights."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for parameter in network.trained.values():
            parameter.add_(0.02 * torch.randn(parameter.shape, generator=generator))
    (model := copy.deepcopy(model)).load_state_dict(network.part.names.to_stored(network.trained))
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"rollout": "simulate", "critic_loss": "velocity", "guidance_scale": 3, "warp": True},
        {"rollout": "data_latent", "critic_loss": "x0", "guidance_scale": 1, "warp": False},
    ],
)
def test_both_losses_and_their_gradients_equal_those_of_diffusers_transformer(tiny, tmp_path, options):
    options = options | {"timesteps": [1000, 750, 500], "shift": 5, "min_ratio": 0.6, "max_ratio": 0.9}
    trainer = runs.trainer_of(tiny(), tmp_path, method="dmd2", method_options=options, batch_size=3)
    teacher = runs.diffusers_dit(tiny()).requires_grad_(False)
    student, critic = (nudged(trainer.networks[x], runs.diffusers_dit(tiny()), len(x)) for x in ("student", "critic"))
    batch = runs.first_batch(trainer, 10)
    ours = []
    for loss in trainer.job.method.losses(trainer.networks, batch):
        loss.value.backward()
        ours.append((loss.role, loss.value.item(), runs.gradients(trainer.networks[loss.role])))

    shared, generators = generator_for(0, "step", 10), [generator_for(0, "sample", 10, place) for place in range(3)]
    levels, text = [1, 0.9375, 0.833333] if options["warp"] else [1, 0.75, 0.5], runs.padded(batch.condition)
    exits = []

    def noise():
        return torch.stack([torch.randn(batch.shape, generator=g) for g in generators])

    def x0(model, noisy, sigma, text=text):
        sigma = torch.as_tensor(sigma).float().expand(3, 1, 1, 1, 1)
        return noisy - sigma * model(noisy, 1000 * sigma.flatten(), text).sample

    def rollout():
        exits.append(last := int(torch.randint(3, (), generator=shared)))
        if options["rollout"] == "data_latent":
            return x0(student, (1 - levels[last]) * batch.latents + levels[last] * noise(), levels[last])
        x = torch.zeros(())
        for level in levels[: last + 1]:
            x = x0(student, (1 - level) * x.detach() + level * noise(), level)
        return x

    def score_level():
        u = torch.stack([(1000 * torch.rand((), dtype=torch.float64, generator=g)).floor() for g in generators]) / 1000
        return (5 * u / (1 + 4 * u)).clamp(0.6, 0.9).float().view(3, 1, 1, 1, 1)

    x, sigma = rollout(), score_level()
    with torch.no_grad():
        noisy = (1 - sigma) * x + sigma * noise()
        real = x0(teacher, noisy, sigma)
        if options["guidance_scale"] > 1:
            unconditional = x0(teacher, noisy, sigma, runs.padded(batch.negative))
            real = unconditional + 3 * (real - unconditional)
        gradient = (x0(critic, noisy, sigma) - real) / (x - real).abs().flatten(1).mean(1).view(3, 1, 1, 1, 1)
    (student_loss := 0.5 * (x - (x - gradient).detach()).square().mean()).backward()

    x, sigma, added = rollout().detach(), score_level(), noise()
    difference = x0(critic, (1 - sigma) * x + sigma * added, sigma) - x
    (critic_loss := (difference if options["critic_loss"] == "x0" else difference / sigma).square().mean()).backward()

    assert any(exits) and (batch.negative is None) == (options["guidance_scale"] == 1)
    assert [(role, value) for role, value, _ in ours] == [
        ("student", pytest.approx(student_loss.item(), rel=1e-4)),
        ("critic", pytest.approx(critic_loss.item(), rel=1e-4)),
    ]
    runs.assert_gradients_match(ours[0][2], student)
    runs.assert_gradients_match(ours[1][2], critic)


def test_roles_have_their_own_backends_optimisers_and_intervals(tiny, tmp_path):
    write_rows(tmp_path / "set/rows.parquet", [fastvideo_row(vae_latent=None)])
    options = {"method": "dmd2", "height": 32, "width": 64, "num_frames": 9, "attention": "vsa", "steps": 4}
    options |= {
        "method_options": {"student_interval": 2, "timesteps": [1000]},
        "roles": {"critic": {"optimizer": {"lr": 0.002}}},
    }
    networks = runs.trainer_of(tiny(), tmp_path, **options).networks
    assert [type(network.backend).__name__ for network in networks.values()] == ["VSA", "Dense", "Dense"]
    assert not any(parameter.requires_grad for parameter in networks["teacher"].dit.parameters())
    export = runs.train(tiny(), tmp_path, **options)
    rates = [(line.get("student/lr"), line["critic/lr"]) for line in runs.metrics(tmp_path / "out")]
    assert rates == [(None, 0.002), (0.001, 0.002)] * 2
    video = vcore.load(export, device="cpu").generate("a ball")
    assert video.frames.shape == (9, 32, 64, 3) and video.settings["timesteps"] == [1000]
    with pytest.raises(vcore.VcoreError, match="needs clips"):
        runs.train(tiny(), tmp_path, method="dmd2", method_options={"rollout": "data_latent"})
    with pytest.raises(vcore.VcoreError, match=r"Set roles\.teacher\.attention"):
        runs.train(export, tmp_path, method="dmd2", output=tmp_path / "again")


def test_a_distilled_student_goes_on_at_its_teachers_guidance(tiny, tmp_path, caplog):
    (file := tmp_path / "rows.csv").write_text("caption,num_inference_steps\na ball,40\n")
    options = {"method": "dmd2", "method_options": {"timesteps": "1000, 500"}, "steps": 1}
    export = runs.train(tiny(), tmp_path, validation={"file": file}, preset="wan2.1-t2v-1.3b", **options)
    unused, untrained = (message for name, _, message in caplog.record_tuples if name == "vcore")
    assert "num_inference_steps are not used" in unused and "never updated the student" in untrained
    roles = {"student": {"model": str(export), "attention": "vsa"}}
    options |= {"roles": roles, "attention_options": {"sparsity": 0.3}, "output": tmp_path / "again"}
    job = runs.trainer_of(tiny(), tmp_path, **options).job
    assert (job.method._guidance["teacher"], job.method._shift, job.method.few_steps) == (5, 3, [1000, 500])
    assert job.lead.backend.options.sparsity == 0.3


def test_sampling_repeats_the_rollout(tiny, tmp_path, monkeypatch):
    trainer = runs.trainer_of(tiny(), tmp_path, method="dmd2")
    trainer.export(export := tmp_path / "export", 0)
    pipe, batch, generator = vcore.Pipeline(export, device="cpu"), runs.first_batch(trainer), torch.Generator()
    (channels, frames, height, width), trainable = batch.shape, trainer.job.trainable
    expected = pipe.denoise("a ball", seed=4, height=8 * height, width=8 * width)

    from vcore_train.encoders import load_encoders

    batch.condition[0].update(
        trainable.encode_text("a ball", load_encoders(trainable, pipe.runtime, trainable.text_parts))
    )
    generator.manual_seed(4)
    shape = 1, frames, channels, height, width
    monkeypatch.setattr(type(batch), "noise", lambda _: torch.randn(shape, generator=generator).transpose(1, 2))
    monkeypatch.setattr(torch, "randint", lambda *_, **__: 2)
    assert error(trainer.job.method.sample(trainer.networks, batch)[1]["video"], expected) < 1e-5
