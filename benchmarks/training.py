"""Fine-tuning Wan2.1 1.3B at 81 x 480 x 832 through the command line, beside an eager loop on diffusers."""

import gc
import json
import statistics
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from benchmarks import full_size
from benchmarks.dit import SIZE
from benchmarks.harness import Bench, Row, process_peak, relative_error
from benchmarks.random_training import peer_step
from vcore.cli import main
from vcore.media.write import write_video
from vcore_train.config_file import load_config
from vcore_train.job import Job
from vcore_train.trainer import Trainer

STEPS, WARM_UP, TOKENS, PEAK_FLOPS = 6, 2, 21 * 30 * 52, 989e12
LORA_CAP_GIB = 10


def model_flops() -> float:
    """A forward pass and twice that for the backward one. Recomputation does not count."""
    dit = full_size.DIT
    width = 128 * dit["num_attention_heads"]
    linear = width * (6 * width + 2 * dit["ffn_dim"])
    return 3 * dit["num_layers"] * TOKENS * (2 * linear + 4 * width * (TOKENS + 512))


def prepare(model: Path, folder: Path, clips: int = STEPS) -> Path:
    """A clip for each step, so that no row is read twice. Returns the config."""
    if (folder / "config.json").exists():
        return folder / "config.json"
    for number in range(clips):
        frames = np.random.default_rng(number).integers(0, 256, (81, 30, 52, 3), np.uint8).repeat(16, 1).repeat(16, 2)
        write_video(folder / f"clips/{number}.mp4", [frames], {**SIZE, "fps": 16})
        (folder / f"clips/{number}.txt").write_text("a red ball bouncing in the snow " * 10)
    main(["prepare", str(folder / "clips"), "-m", str(model), "-o", str(folder / "set")])
    config = {"model": model, "method": "finetune", "data": folder / "set", "output": folder / "out", "steps": STEPS}
    config |= {"compile": True, "checkpoints": {"every": 0}, "overwrite": True}
    (folder / "config.json").write_text(json.dumps(config, default=str))
    return folder / "config.json"


def train(config: Path, *overrides: str) -> list[dict[str, float]]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    main(["train", str(config), *overrides])
    return [json.loads(line) for line in (config.parent / "out/metrics.jsonl").read_text().splitlines()]


@torch.enable_grad()
def gradients(config: Path, compile: bool) -> dict[str, torch.Tensor]:
    trainer = Trainer(Job(load_config(config, [f"compile={compile}"])))
    [[batch]] = trainer.batches.of(range(1, 2))
    next(trainer.job.method.losses(trainer.networks, batch)).value.backward()
    return {name: parameter.grad for name, parameter in trainer.networks["student"].trained.items()}


def compiled_error(config: Path) -> float:
    """Of the tensor that differs most."""
    compiled, eager = gradients(config, True), gradients(config, False)
    return max(relative_error(compiled[name], eager[name]) for name in eager)


def measure(bench: Bench) -> Iterator[Row]:
    config = prepare(full_size.wan(bench.scratch / "wan1.3b"), bench.scratch / "training")
    gc.collect()
    theirs, their_peak = peer_step(full_size.DIT, (16, 21, 60, 104))
    lines = train(config)
    seconds = statistics.median(line["step_seconds"] for line in lines[WARM_UP:])
    waiting = statistics.mean(line["data_seconds"] for line in lines[WARM_UP:])
    yield Row("Dense: step", "s", seconds, theirs, target=1.3)
    yield Row("Dense: first step, with any compiling", "s", lines[0]["step_seconds"])
    yield Row("Dense: MFU", "%", 100 * model_flops() / seconds / PEAK_FLOPS)
    yield Row("Dense: peak of allocated memory", "GiB", lines[-1]["peak_memory_gib"], their_peak)
    yield Row("Dense: share of the time that goes to fetching data", "%", 100 * waiting / seconds, limit=2)

    yield Row("Largest error of a compiled gradient against the eager one", "", compiled_error(config), limit=0.1)

    gc.collect()
    lines = train(config, "lora.rank=32", "activation_checkpointing=offload", f"max_memory={LORA_CAP_GIB}", "steps=3")
    yield Row("LoRA of rank 32, offloading: step", "s", lines[-1]["step_seconds"])
    yield Row("LoRA: peak of allocated memory", "GiB", lines[-1]["peak_memory_gib"])
    yield Row("LoRA: peak of the card's memory", "GiB", process_peak(), limit=LORA_CAP_GIB)
