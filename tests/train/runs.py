"""Short training runs on random rows."""

import json
import os
import signal

import torch
from safetensors.torch import load_file

from tests.train.sets import fastvideo_row, floats, write_rows
from vcore.parallel.groups import join
from vcore_train import checkpoints
from vcore_train.config import Config
from vcore_train.job import Job
from vcore_train.trainer import Trainer, run


def random_set(folder, rows=6):
    """For the tiny Wan: two shapes of latents, and texts of three lengths."""
    made = [
        fastvideo_row(
            n, vae_latent=floats(4, 2, 4, 4 if n % 3 else 6, seed=n), text_embedding=floats(2 + n % 3, 24, seed=n)
        )
        for n in range(rows)
    ]
    write_rows(folder / "rows.parquet", made)
    return folder


def settings(model, folder, **changes):
    data = changes.get("data") or folder / "set"
    data = data if data.exists() else random_set(data)
    usual = {"method": "finetune", "output": folder / "out", "steps": 2, "device": "cpu", "optimizer": {"lr": 1e-3}}
    return {"model": str(model), **usual, **changes, "data": data}


def train(model, folder, **changes):
    return run(Job(Config.parse(settings(model, folder, **changes), "test"), join("cpu")))


def train_until_killed_saving(model, folder, changes):
    """The process dies with the third checkpoint's tensors written, and its index not."""
    finish = checkpoints.FileSystemWriter.finish

    def finish_or_die(*arguments, **keywords):
        if (folder / "out/checkpoints/step-000002").exists():
            os.kill(os.getpid(), signal.SIGKILL)
        return finish(*arguments, **keywords)

    checkpoints.FileSystemWriter.finish = finish_or_die
    train(model, folder, **changes)


def after_step(monkeypatch, step, action):
    real = Trainer.step

    def wrapped(self, parts):
        figures = real(self, parts)
        if parts[0].step == step:
            monkeypatch.setattr(Trainer, "step", real)
            action(self)
        return figures

    monkeypatch.setattr(Trainer, "step", wrapped)


def zero_a_page(checkpoint):
    """As a crash or a bad disk leaves it."""
    with (file := next(checkpoint.glob("*.distcp"))).open("rb+") as opened:
        opened.seek(file.stat().st_size // 2)
        opened.write(bytes(4096))


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def trainer_of(model, folder, **changes):
    return Trainer(Job(Config.parse(settings(model, folder, **changes), "test"), join("cpu")))


def write_config(model, folder, **changes):
    (file := folder / "config.json").write_text(json.dumps(settings(model, folder, **changes), default=str))
    return file


def weights(export, part="transformer"):
    return {name: x for file in (export / part).glob("*.safetensors") for name, x in load_file(file).items()}


def metrics(output):
    return [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def gradients(network):
    """Under diffusers' names. They are cleared."""
    found = network.part.names.to_stored({name: parameter.grad for name, parameter in network.trained.items()})
    network.dit.zero_grad()
    return found


def first_parts(trainer, step):
    [parts] = trainer.batches.of(range(step, step + 1))
    return parts


def first_batch(trainer, step=1):
    [batch] = first_parts(trainer, step)
    return batch


def diffusers_dit(folder):
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel.from_pretrained(folder / "transformer")


def padded(rows):
    texts = [row["text_embedding"] for row in rows]
    return torch.stack([torch.nn.functional.pad(text, (0, 0, 0, 512 - len(text))) for text in texts])


def assert_gradients_match(ours, model):
    theirs = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert ours.keys() == theirs.keys()
    largest = max(gradient.norm() for gradient in theirs.values())
    for name, gradient in theirs.items():
        assert (ours[name] - gradient).norm() < 1e-4 * gradient.norm() + 1e-6 * largest, name
