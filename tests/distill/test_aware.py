"""Quantisation-aware training."""

import pytest
import torch

import vcore
from tests.distill.sound import CAPTION
from tests.helpers import error
from tests.train import runs
from vcore.latents import ByStream

AWARE = {"quantization_aware": "nvfp4", "method_options": {"target": "teacher"}}
FORMATS = {"int8": torch.int8, "fp8": torch.float8_e4m3fn, "nvfp4": torch.uint8}


@pytest.mark.parametrize(
    ("kind", "options", "running"),
    [
        ("int8", {}, "int8"),
        ("fp8", {}, "fp8"),
        ("nvfp4", {"compute": "fp4"}, "nvfp4"),
        ("nvfp4", {"compute": "widened"}, None),
    ],
)
def test_the_export_is_quantised_and_computes_what_was_trained(sounding, tmp_path, kind, options, running):
    """H3 has layers that span several stored tensors, and stored tensors that span several layers."""
    model, data = sounding("h3")
    trainer = runs.trainer_of(model, tmp_path, data=data, quantization_aware=kind, quantization_options=options)
    trainer.export(export := tmp_path / "export", 0)
    assert runs.weights(export)["transformer_blocks.0.ff.net.0.proj.weight"].dtype == FORMATS[kind]
    quantised = {"quantize": running, "quantize_options": options | {"text_encoder": False}} if running else {}
    settings = {"seed": 4, "num_inference_steps": 1, "num_frames": 22, "height": 32, "width": 64}
    actual = vcore.Pipeline(export, device="cpu", **quantised).denoise(CAPTION, **settings)["video"]
    exact = vcore.Pipeline(model, device="cpu").denoise(CAPTION, **settings)["video"]

    batch, generator = runs.first_batch(trainer), torch.Generator().manual_seed(4)
    start = batch.streams.map(lambda x: torch.randn(x.shape, generator=generator))
    trained = start - trainer.networks["student"](start, ByStream.fromkeys(start, torch.tensor([1e3])), batch.condition)
    assert error(trained["video"], actual) < error(exact, actual) / 5


def test_a_student_nears_its_teacher_and_resumes_exactly(tiny, tmp_path):
    options = AWARE | {"steps": 4, "optimizer": {"lr": 1e-4}}
    whole = runs.train(tiny(), tmp_path, output=tmp_path / "whole", checkpoints={"every": 2}, **options)
    resumed = runs.train(tiny(), tmp_path, resume=tmp_path / "whole/checkpoints/step-000002", **options)
    first, second = ({name: x.float() for name, x in runs.weights(run).items()} for run in (whole, resumed))
    assert runs.same(first, second)

    trainer = runs.trainer_of(tiny(), tmp_path, **options | {"output": tmp_path / "again"})
    losses = [trainer.step(runs.first_parts(trainer, 1))["student/loss"] for _ in range(4)]
    assert 0 < losses[-1] < losses[0] < 0.01
    [loss] = trainer.job.method.losses(trainer.networks, runs.first_batch(trainer))
    loss.value.backward()
    assert runs.gradients(trainer.networks["student"])["blocks.0.attn1.to_q.weight"].all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"lora": {"rank": 2}}, "trains whole weights"),
        ({"quantization_aware": "int4"}, "int4"),
        ({"quantization_options": {"text_encoder": True}}, "leave out the option text_encoder"),
    ],
    ids=["lora", "unknown", "text_encoder"],
)
def test_what_cannot_work_is_refused(tiny, tmp_path, changes, message):
    with pytest.raises(vcore.VcoreError, match=message):
        runs.trainer_of(tiny(), tmp_path, **AWARE | changes)
