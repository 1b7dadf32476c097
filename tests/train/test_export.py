import json

import numpy as np
import pytest
import torch
from diffusers import WanPipeline

import vcore
from tests.helpers import SMALL, error
from tests.train import runs
from vcore.media.read import read_frames
from vcore_train import export as exporting


def frames(path):
    return np.stack(list(read_frames(path)))


@pytest.mark.parametrize("method", ["finetune", "dmd2"])
def test_validation_at_a_step_equals_vcore_run_on_that_steps_export(tiny, tmp_path, cli, method):
    rows = [
        {"caption": "a red ball", "num_inference_steps": 3},
        {"caption": "a cube", "num_inference_steps": 3, "width": 64},
    ]
    (file := tmp_path / "validation.json").write_text(json.dumps({"data": rows}))
    options = {"method": method, "attention": "vsa", "ema": {"decay": 0.5}, "checkpoints": {"every": 2}, "seed": 3}
    options |= {"optimizer": {"lr": 0.02}, "method_options": {"student_interval": 1} if method == "dmd2" else {}}
    runs.train(tiny(), tmp_path, steps=4, validation={"file": file, "every": 2}, preview_every=4, **options)
    out = tmp_path / "out"
    export = runs.train(tiny(), tmp_path, resume=out / "checkpoints/step-000002", output=tmp_path / "two", **options)
    steps = [] if method == "dmd2" else ["--steps", 3]
    assert (
        cli("run", "a cube", "-m", export, "--width", 64, "--seed", 3, "--device", "cpu", "-o", "a.mp4", *steps)[0] == 0
    )
    early, late = (frames(out / f"validation/step-00000{step}/001.mp4") for step in (2, 4))
    assert np.array_equal(early, frames(tmp_path / "work/a.mp4")) and not np.array_equal(early, late)
    assert early.shape == (5, 32, 64, 3) and frames(out / "validation/step-000002/000.mp4").shape == (5, 32, 32, 3)
    previews = {path.stem for path in (out / "previews/step-000004").iterdir()}
    assert previews >= {"student-teacher" if method == "dmd2" else "student-data"} and not any(out.glob(".vcore*"))
    described = json.loads(cli("run", "a cube", "-m", export, "--dry-run")[1])
    assert described["attention"] == "vsa" and described.get("timesteps") == (
        [1000, 757, 522] if method == "dmd2" else None
    )


def test_diffusers_loads_a_sharded_export_of_the_moving_average(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "SHARD_BYTES", 60_000)
    trainer = runs.trainer_of(tiny(), tmp_path, ema={"decay": 0.5})
    trainer.step([runs.first_batch(trainer)])
    trainer.export(export := tmp_path / "export", 1)
    shards = list((export / "transformer").glob("*-of-*.safetensors"))
    index = json.loads((export / "transformer/diffusion_pytorch_model.safetensors.index.json").read_text())
    loaded = WanPipeline.from_pretrained(export).transformer.state_dict()
    assert len(shards) > 3 and index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in loaded.values())
    assert runs.same(loaded, trainer.networks["student"].part.names.to_stored(trainer.optimisers["student"].result))


def test_a_lora_export_loads_in_diffusers_and_converts_to_comfyui(tiny, tmp_path, cli):
    lora = {"rank": 3, "alpha": 12, "targets": ["attn1.to_k", "attn2.to_*", "proj_out"]}
    trainer = runs.trainer_of(tiny(), tmp_path, lora=lora, optimizer={"lr": 0.02})
    for step in (1, 2):
        trainer.step([runs.first_batch(trainer, step)])
    trainer.export(export := tmp_path / "export", 2)
    merged, base = runs.weights(export), runs.weights(tiny())
    changed = {
        name.removeprefix("blocks.0.") for name in base if "blocks.1" not in name and not merged[name].equal(base[name])
    }
    assert changed == {f"{x}.weight" for x in ("attn1.to_k", "proj_out", *(f"attn2.to_{y}" for y in (*"qkv", "out.0")))}

    (theirs := WanPipeline.from_pretrained(tiny())).load_lora_weights(export, weight_name=exporting.LORA)
    batch, timestep = runs.first_batch(trainer), torch.tensor([600.0])
    with torch.no_grad():
        expected = theirs.transformer(batch.latents, timestep, runs.padded(batch.condition)).sample
        assert error(trainer.networks["student"](batch.latents, timestep, batch.condition), expected) < 1e-5

    assert (
        cli("lora", "convert", export / exporting.LORA, "-m", tiny(), "--to", "comfyui", "-o", "comfy.safetensors")[0]
        == 0
    )
    assert b"diffusion_model.blocks.0.self_attn.k.lora_down" in (tmp_path / "work/comfy.safetensors").read_bytes()
    converted = vcore.Pipeline(tiny(), device="cpu", lora="comfy.safetensors").denoise("a ball", **SMALL)
    assert error(converted, vcore.Pipeline(export, device="cpu").denoise("a ball", **SMALL)) < 1e-5


def test_bfloat16_keeps_float32_masters_and_an_export_trains_on(tiny, tmp_path):
    trainer = runs.trainer_of(tiny(), tmp_path, dtype="bfloat16", attention="vsa", optimizer={"lr": 1e-6})
    weight = trainer.networks["student"].trained["head.weight"]
    before, batch = weight.detach().clone(), runs.first_batch(trainer)
    exact = runs.trainer_of(tiny(), tmp_path, attention="vsa")
    rough, fine = (each.step([runs.first_batch(each)])["student/loss"] for each in (trainer, exact))
    assert batch.latents.dtype == torch.float32 and 1e-6 < abs(rough / fine - 1) < 0.02
    assert weight.dtype == torch.float32 and 5e-7 < (weight - before).abs().mean() < 2e-6
    trainer.export(export := tmp_path / "export", 1)
    stored = runs.weights(export)
    assert (stored["proj_out.weight"].dtype, stored["scale_shift_table"].dtype) == (torch.bfloat16, torch.float32)
    gate = (
        runs.trainer_of(export, tmp_path).networks["student"].trained["blocks.1.attend.weights.to_gate_compress.weight"]
    )
    assert gate.any() and gate.equal(stored["blocks.1.to_gate_compress.weight"].float())
