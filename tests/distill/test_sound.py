"""Models with a stream of sound: their data, fine-tuning, and FastH3's distillation."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import vcore
from tests.distill.sound import CAPTION, SIZES, tone, write_clip
from tests.helpers import edit_json, error
from tests.minimax.tiny import FASTH3
from tests.train import runs
from tests.train.sets import fastvideo_row, floats, noise, open_set, write_rows
from vcore.latents import ByStream
from vcore.media.read import read_frames
from vcore.media.sound import Sound
from vcore.training import Batch, Task, make_method
from vcore_train.config_file import load_config
from vcore_train.data.sounds import Soundtrack

RECIPE = Path(__file__).parents[2] / "recipes/fasth3.yaml"
LTX2_DMD2 = {"method": "dmd2", "method_options": {"timesteps": [1000, 500], "student_interval": 1}}


def fasth3(**changes):
    config = load_config(RECIPE, []).model_dump(include={"method", "method_options", "attention", "attention_options"})
    return config | {"method_options": config["method_options"] | {"student_interval": 1} | changes}


def t2va_row(seed=0, length=37):
    tensors = {"vae_latent": floats(4, 7, 2, 4, seed=seed), "audio_latent": floats(2, 6, length, seed=seed)}
    return fastvideo_row(seed, **tensors, text_embedding=floats(3 + seed, 16), fps=24.0, audio_sample_rate=32000)


def test_each_clip_gets_the_sound_of_its_own_moment(tmp_path, caplog):
    samples = np.concatenate([np.zeros((1, 4000), np.float32), tone(0.5).samples], 1)
    write_clip(tmp_path / "a.mp4", noise(24), Sound(samples, 8000))
    track = Soundtrack(tmp_path / "a.mp4")
    clips = [track.during(start, 0.3) for start in (0.1, 0.6, 1.5)]
    assert [clip.samples.shape[1] / clip.rate for clip in clips] == pytest.approx([0.3] * 3)
    assert [clip.samples.std() for clip in clips] == pytest.approx([0, 0.354, 0], abs=0.03) and not caplog.text
    write_clip(tmp_path / "b.mp4", noise(24))
    assert not Soundtrack(tmp_path / "b.mp4").during(0, 1).samples.any() and "no sound" in caplog.text


def test_ltx2s_spectrogram_is_that_of_transformers():
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    from vcore_ltx2.vae.sound_encoder import log_mel

    samples, filters = floats(1, 4000), mel_filter_bank(513, 64, 0, 8000, 16000, "slaney", "slaney")
    expected = spectrogram(samples[0], window_function(1024), 1024, 160, mel_filters=filters, log_mel="log")
    assert error(log_mel(torch.from_numpy(samples), 16000, 160, 64)[0], torch.from_numpy(expected.T)) < 1e-5


@pytest.mark.parametrize(("family", "attention"), [("h3", "dense"), ("h3", "vsa"), ("ltx2", "dense")])
def test_an_export_samples_as_its_rollout(family, attention, sounding, tmp_path, monkeypatch):
    model, data = sounding(family)
    method = {"method": "dmd2", "method_options": {"timesteps": [999, 700, 300], "warp": True, "student_interval": 1}}
    trainer = runs.trainer_of(model, tmp_path, data=data, attention=attention, **method)
    if attention == "vsa":  # Its gates start at zero.
        trainer.step(runs.first_parts(trainer, 1))
    trainer.export(export := tmp_path / "export", 0)
    batch, generator = runs.first_batch(trainer), torch.Generator().manual_seed(4)
    shapes = {"video": batch.shape, **batch.other_shapes}
    start = ByStream({name: torch.randn(1, *shape, generator=generator) for name, shape in shapes.items()})
    expected = vcore.Pipeline(export, device="cpu").denoise(CAPTION, seed=4)
    with monkeypatch.context() as patched:
        patched.setattr(Batch, "noises", lambda _: start)
        patched.setattr(torch, "randint", lambda *_, **__: 2)
        _, sample = trainer.job.method.sample(trainer.networks, batch)
    assert error(sample["video"], expected["video"]) < 1e-4 and error(sample["audio"], expected["audio"]) < 1e-4


@pytest.mark.parametrize("family", SIZES)
def test_a_lora_trains_on_both_streams(family, sounding, tmp_path):
    model, data = sounding(family)
    heard, silent = (open_set(model, data).row(index).tensors["audio_latent"] for index in (0, 1))
    assert error(heard, silent) > 0.01
    extra = {"caption_dropout": 0.5, "check_latents": 1, "preview_every": 1}
    export = runs.train(model, tmp_path, data=data, lora={"rank": 2}, steps=1, batch_size=2, **extra)
    [line] = runs.metrics(export.parent)
    assert line["student/loss"] == pytest.approx(line["student/video_loss"] + line["student/audio_loss"])
    assert runs.weights(export).keys() == runs.weights(model).keys()
    assert not runs.same(runs.weights(export), runs.weights(model))


def test_h3s_loss_on_fastvideos_rows_reaches_every_weight(sounding, tmp_path):
    write_rows(tmp_path / "set/rows.parquet", [t2va_row()])
    trainer = runs.trainer_of(sounding("h3")[0], tmp_path)
    student, batch, seen = trainer.networks["student"], runs.first_batch(trainer), []
    assert torch.equal(batch.streams["audio"][0], torch.from_numpy(floats(2, 6, 37)).mT)
    assert torch.equal(batch.latents[0], torch.from_numpy(floats(4, 7, 2, 4)))
    [loss] = trainer.job.method.losses({"student": lambda *given: seen.append(given[1]) or student(*given)}, batch)
    loss.value.backward()
    assert all(gradient.any() for gradient in runs.gradients(student).values())
    video, audio = (float(seen[0][name]) / 1000 for name in ("video", "audio"))
    assert video / (12 - 11 * video) == pytest.approx(audio / (3 - 2 * audio), rel=1e-4)


@pytest.mark.parametrize(
    ("rows", "changes", "message"),
    [
        ([t2va_row() | {"audio_latent_shape": [], "audio_latent_bytes": b""}], {}, "audio_latent"),
        ([t2va_row(), t2va_row(1, 30)], {}, "other clips of its size"),
        ([t2va_row()], {"model_options": {"task": "ref2va"}}, "cannot be trained"),
        ([t2va_row()], {"image_dropout": 0.1}, "needs a model that reads a picture"),
    ],
    ids=["no sound", "two lengths", "ref2va", "no picture"],
)
def test_what_cannot_work_is_refused(sounding, tmp_path, rows, changes, message):
    write_rows(tmp_path / "set/rows.parquet", rows)
    with pytest.raises(vcore.VcoreError, match=message):
        runs.trainer_of(sounding("h3")[0], tmp_path, **changes)


def test_fasth3s_levels_and_losses_are_the_published_ones():
    method = make_method("dmd2", fasth3()["method_options"])
    method.prepare(Task(None, shifts={"video": 12, "audio": 3}, renoises=False))
    clean, calls = ByStream(video=torch.randn(1, 2, 2, 2, 2), audio=5 * torch.randn(1, 2, 3, 2)), {}
    gains = {"student": torch.tensor(0.3), "teacher": 0.5, "critic": 0.7}

    def network(role):
        return lambda x, timesteps, _: calls.setdefault(role, []).append((x, timesteps / 1000)) or x * gains[role]

    batch = Batch(1, clean["video"], None, (generator := torch.Generator(),), others={"audio": clean["audio"]})
    batch.other_shapes["audio"], state = (2, 3, 2), generator.get_state()
    student, critic = method.losses({role: network(role) for role in gains}, batch)

    def g(r, s):
        return 0.999 * s * r / (0.999 + (s - 1) * r)

    generator.set_state(state)
    batch.noises()
    u = g(0.001 + 0.998 * batch.uniform().item(), 1 / 2.4)
    [(noisy, sigmas)], inputs, expected = calls["teacher"], calls["student"], torch.zeros(2)
    assert sigmas.map(float) == pytest.approx({"video": g(u, 12), "audio": g(u, 3)})
    for name in clean:
        first, second = (x[name] * (1 - levels[name] * 0.3) for x, levels in inputs)
        real, fake = (noisy[name] * (1 - sigmas[name] * gain) for gain in (0.5, 0.7))
        again, levels = calls["critic"][1]
        expected[0] += ((fake - real) / (first - real).abs().mean()).square().mean() / 2
        expected[1] += (again[name] * (1 - levels[name] * 0.7) - second).square().mean()
    assert [student.value, critic.value] == pytest.approx(expected.tolist(), rel=1e-4)


@pytest.mark.parametrize("rollout", ["data_latent", "simulate"])
def test_fasth3_resumes_exactly_and_exports_fastvideos_contract(sounding, tmp_path, rollout):
    model, data = sounding("h3")
    options = fasth3(rollout=rollout) | {"data": data}
    whole = runs.train(model, tmp_path, steps=2, output=tmp_path / "whole", **options)
    runs.train(model, tmp_path, steps=1, **options)
    weights = runs.weights(runs.train(model, tmp_path, steps=2, resume="latest", **options))
    assert runs.same(runs.weights(whole), weights)
    gates = {f"transformer_blocks.{number}.attn.to_gate_compress.weight" for number in range(2)}
    assert weights.keys() == runs.weights(model).keys() | gates and all(weights[name].any() for name in gates)
    contract = json.loads((whole / "fastvideo_inference.json").read_text())
    assert contract == FASTH3 | {"video_scheduler_shift": 12, "audio_scheduler_shift": 3}
    ours = vcore.Pipeline(whole, device="cpu").denoise(CAPTION, seed=1)
    (whole / "vcore.json").unlink()
    theirs = vcore.Pipeline(whole, device="cpu").denoise(CAPTION, seed=1, **SIZES["h3"])
    assert error(ours["video"], theirs["video"]) < 1e-4 and error(ours["audio"], theirs["audio"]) < 1e-4


@pytest.mark.parametrize(
    ("family", "options"),
    [("ltx2", {}), ("ltx2", LTX2_DMD2 | {"lora": {"rank": 2}}), ("h3", {"lora": {"rank": 2}})],
    ids=["ltx2", "ltx2's dmd2 with loras", "h3's lora"],
)
def test_a_run_with_sound_resumes_exactly(sounding, tmp_path, family, options):
    model, data = sounding(family)
    whole = runs.train(model, tmp_path, data=data, output=tmp_path / "whole", checkpoints={"every": 1}, **options)
    resumed = runs.train(model, tmp_path, data=data, resume=tmp_path / "whole/checkpoints/step-000001", **options)
    assert runs.same(runs.weights(whole), runs.weights(resumed))
    assert not runs.same(runs.weights(whole), runs.weights(model))


def test_the_recipe_runs_as_published(sounding, cli):
    model, data = sounding("h3")
    code, out, err = cli("train", RECIPE, f"model={model}", f"data={data}", "--num-gpus", 64, "--dry-run")
    assert code == 0, err
    assert json.loads(out)["ranks"].items() >= {"samples": 32, "tokens": 2, "shards": 64}.items()


def test_h3_at_its_published_size_exports_688_tensors():
    from vcore.attention import SelfAttention, make_backend
    from vcore_minimax import dit, names
    from vcore_minimax.spec import DiTConfig

    backend = make_backend("vsa", {"gate_width": 5376, "gate_bias": False})
    with torch.device("meta"):
        network = dit.MiniMaxDiT(DiTConfig())
        for layer in [layer for layer in network.modules() if isinstance(layer, SelfAttention)]:
            layer.weights = backend.layer_weights(layer.heads, layer.head_dim)
    assert len(names.DIT.by_stored(dict(network.named_parameters()))) == 688


def test_a_distilled_ltx2_is_validated_in_one_stage_at_its_clips_size(sounding, tmp_path, caplog):
    model, data = sounding("ltx2")
    edit_json(
        shutil.copytree(model, tmp_path / "model") / "scheduler/scheduler_config.json", use_dynamic_shifting=False
    )
    export = runs.train(tmp_path / "model", tmp_path, data=data, steps=1, validation={"prompts": [CAPTION]})
    [video] = export.parent.glob("validation/*/*.mp4")
    assert next(read_frames(video)).shape == (32, 64, 3) and "undoes its distillation" in caplog.text


def test_ltx2_holds_a_first_frame_as_sampling_does(sounding, tmp_path, cli):
    model, data = sounding("ltx2")
    flags = "--height", 32, "--width", 64, "--num-frames", 9, "--device", "cpu", "--i2v"
    assert cli("prepare", data.parent / "clips", "-m", model, "-o", tmp_path / "set", *flags)[0] == 0
    trainer = runs.trainer_of(model, tmp_path)
    batch, timesteps = runs.first_batch(trainer), torch.tensor([600.0])
    noisy = batch.streams.map(torch.lerp, added := batch.noises(), 0.6)
    velocity = trainer.networks["student"](noisy, ByStream(video=timesteps, audio=timesteps), batch.condition)
    assert error(velocity["video"][:, :, 0], (added - batch.streams)["video"][:, :, 0]) < 1e-4
    noisy["video"][:, :, 0] = 0
    again = trainer.networks["student"](noisy, ByStream(video=timesteps, audio=timesteps), batch.condition)
    assert torch.equal(again["audio"], velocity["audio"])
    assert "first_frame_latent" not in runs.first_batch(runs.trainer_of(model, tmp_path, image_dropout=1)).condition[0]
