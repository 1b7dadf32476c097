import json

import pytest
import torch

import vcore
from tests.helpers import error
from tests.train import runs
from tests.wan.masked import Masked, handle
from vcore_train.encoders import load_encoders
from vcore_train.seeds import generator_for

LAYOUT = {"frames_per_block": 2, "window": 3, "sink": 1}
COMMON = {"method": "self-forcing", "attention_options": LAYOUT, "height": 32, "width": 48, "num_frames": 25}
STEPS = {"timesteps": [1000, 750, 500], "shift": 5, "student_interval": 1}


def weight_gradients(network, value):
    return torch.cat([x.flatten() for x in torch.autograd.grad(value, list(network.trained.values()))])


@pytest.mark.parametrize(
    ("checkpointing", "options"),
    [
        ("none", {"exit_step": "block"}),
        ("selective", {"exit_step": "block"}),
        ("full", {"start_gradient_frame": 3}),
        ("offload", {"exit_step": "last"}),
    ],
)
def test_a_rollout_and_its_gradients_equal_masked_passes_over_the_clip_so_far(tiny, tmp_path, checkpointing, options):
    """The window has moved on by the time that early blocks are recomputed."""
    changes = {"method_options": STEPS | options, "activation_checkpointing": checkpointing, "batch_size": 2}
    trainer = runs.trainer_of(tiny(), tmp_path, **COMMON, **changes)
    student, batch, direction = trainer.networks["student"], runs.first_batch(trainer, 7), torch.randn(2, 4, 7, 4, 6)
    sample = trainer.job.method.sample(trainer.networks, batch)[1]["video"]
    ours = weight_gradients(student, (sample * direction).sum())

    exits = torch.randint(3, (4,), generator=generator_for(0, "step", 7)).tolist()
    exits = {"block": exits, "last": [2] * 4, None: exits[:1] * 4}[options.get("exit_step")]
    assert any(exits) and (len(set(exits)) > 1) == (options.get("exit_step") == "block")
    generators = [generator_for(0, "sample", 7, place) for place in range(2)]
    noises = [torch.stack([torch.randn(4, 7, 4, 6, generator=g) for g in generators]) for _ in range(3)]
    dit, done = vcore.load(tiny(), device="cpu").part("dit").requires_grad_(), torch.zeros(2, 4, 0, 4, 6)
    for start, last in zip(range(0, 7, 2), exits, strict=True):
        x, end, mask = torch.zeros(()), min(start + 2, 7), Masked(**LAYOUT)
        mask.fixed = start
        for sigma, noise in zip([1, 0.9375, 0.833333][: last + 1], noises, strict=False):
            x = (1 - sigma) * x.detach() + sigma * noise[:, :, start:end]
            timesteps = torch.tensor([[0.0] * start + [1000 * sigma] * (end - start)] * 2)
            context = dit.context(runs.padded(batch.condition))
            x = x - sigma * dit(torch.cat([done.detach(), x], 2), timesteps, context, handle(mask, end))[:, :, start:]
        done = torch.cat([done, x if start >= options.get("start_gradient_frame", 0) else x.detach()], 2)
    theirs = torch.autograd.grad((done * direction).sum(), [dit.get_parameter(name) for name in student.trained])
    assert error(sample, done) < 1e-5 and error(ours, torch.cat([x.flatten() for x in theirs])) < 1e-4


def test_the_export_samples_as_the_rollout_does(tiny, tmp_path, monkeypatch):
    options = COMMON | {"attention_options": {"frames_per_block": 2}, "method_options": {"exit_step": "last"}}
    trainer = runs.trainer_of(tiny(), tmp_path, **options)
    trainer.export(export := tmp_path / "export", 0)
    stored = json.loads((export / "vcore.json").read_text())
    assert stored["attention_options"] == {"frames_per_block": 2, "window": 7, "sink": 0, "precision": "exact"}
    pipe, batch, trainable = vcore.Pipeline(export, device="cpu"), runs.first_batch(trainer), trainer.job.trainable
    batch.condition[0].update(
        trainable.encode_text("a ball", load_encoders(trainable, pipe.runtime, trainable.text_parts))
    )
    generator, noises = torch.Generator().manual_seed(4), torch.zeros(4, 1, 4, 7, 4, 6)
    noises[0].normal_(generator=generator)
    for block in (block for start in range(0, 7, 2) for block in noises[1:, :, :, start : start + 2]):
        block.copy_(torch.randn(block.transpose(1, 2).shape, generator=generator).transpose(1, 2))
    monkeypatch.setattr(type(batch), "noise", lambda _, drawn=iter(noises): next(drawn))  # noqa: B008
    sample = trainer.job.method.sample(trainer.networks, batch)[1]["video"]
    assert error(sample, pipe.denoise("a ball", seed=4)) < 1e-5


def test_it_resumes_exactly_and_exports_the_moving_average(tiny, tmp_path):
    options = COMMON | {"method_options": STEPS, "ema": {"decay": 0.5}, "num_frames": 13}
    whole = runs.weights(runs.train(tiny(), tmp_path, steps=3, output=tmp_path / "whole", **options))
    runs.train(tiny(), tmp_path, steps=1, **options)
    assert runs.same(whole, runs.weights(runs.train(tiny(), tmp_path, steps=3, resume="latest", **options)))
    plain = runs.train(tiny(), tmp_path, steps=3, output=tmp_path / "plain", **options | {"ema": None})
    assert not runs.same(whole, runs.weights(plain))
    with pytest.raises(vcore.VcoreError, match=r"roles\.teacher: .* has the causal sampler"):
        runs.train(plain, tmp_path, **options)


@pytest.mark.parametrize(
    ("variant", "changes", "message"),
    [
        ("t2v", {"method_options": {"start_gradient_frame": 7}}, "at most 6"),
        ("t2v", {"attention": "vsa"}, "has the attention causal"),
        ("t2v", {"roles": {"student": {"attention": "dense"}}, "attention_options": {}}, "a causal student needs"),
        ("ti2v", {}, "text-to-video"),
        ("t2v-experts", {"expert": 1}, "leave out `expert`"),
    ],
)
def test_what_cannot_work_is_refused(tiny, tmp_path, variant, changes, message):
    with pytest.raises(vcore.VcoreError, match=message):
        runs.trainer_of(tiny(variant), tmp_path, **COMMON | changes)
