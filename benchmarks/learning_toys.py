"""Trains toys from scratch, then distils and quantises them, and scores them on prompts that they never saw.

`python -m benchmarks.learning_toys FOLDER [EXPERIMENT ...]` keeps its runs in that folder, and goes on from them.
"""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import vcore
from benchmarks import toys
from benchmarks.demo_samples import distance
from benchmarks.harness import Bench, Row
from benchmarks.learning import RECIPES
from benchmarks.learning import vcore as command

SEEDS, LENGTHS = 32, 3
COSINE = {"schedule": "cosine", "final_lr_ratio": 0.05, "warmup_steps": 20}
RATES = {
    "optimizer": {"lr": 3e-5, "betas": [0, 0.99], **COSINE},
    "roles": {"critic": {"optimizer": {"lr": 2e-4}}},
    "ema": {"decay": 0.995, "start": 500},
}
# Those of recipes/wan-a14b-dmd2.yaml.
FOUR_STEPS = [1000, 937.5, 833.333, 625]
# Shorter than the clips, so that training meets a cache from which frames have been dropped.
SHORT_WINDOW = {"attention_options": {"frames_per_block": 2, "window": 4}}
SELF_FORCING: dict[str, dict[str, Any]] = {
    "Self-Forcing at guidance 2": {"method_options": {"guidance_scale": 2}},
    "Self-Forcing at guidance 1.3": {"method_options": {"guidance_scale": 1.3}},
    "Self-Forcing at guidance 1.3 and a score_shift of 30": {
        "method_options": {"guidance_scale": 1.3, "score_shift": 30}
    },
    "Self-Forcing at guidance 1.3 in a window of 4": {"method_options": {"guidance_scale": 1.3}, **SHORT_WINDOW},
}


def made(path: Path, make: Callable[[Path], object]) -> Path:
    if not path.exists():
        make(path)
    return path


def file_name(title: str) -> str:
    return title.lower().replace(" ", "-").replace(".", "_")


def train(output: Path, **config: Any) -> Path:
    usual = {"output": output, "activation_checkpointing": "none", "checkpoints": {"every": 0}, "dtype": "float32"}
    (file := output.with_suffix(".json")).write_text(json.dumps(usual | config, default=str))
    return made(output / "export", lambda _: command("train", file, "overwrite=true"))


def sampled(file: Path, model: Path, first_seed: int = 0, load: Any = None, **settings: Any) -> dict[str, Tensor]:
    """Each stream's [scenes, seeds, ...]."""

    def make(file: Path) -> None:
        pipe = vcore.Pipeline(model, dtype="float32", **load or {})
        prompts = [toys.caption(scene) for scene in toys.HELD_OUT for _ in range(SEEDS)]
        found = [pipe.denoise(prompt, seed=seed, **settings) for seed, prompt in enumerate(prompts, first_seed)]
        found = [x if isinstance(x, dict) else {"video": x} for x in found]
        torch.save(
            {name: torch.cat([x[name] for x in found]).unflatten(0, (-1, SEEDS)).cpu() for name in found[0]}, file
        )

    return torch.load(made(file.with_suffix(".pt"), make))


def apart(first: Tensor, second: Tensor) -> float:
    return distance(first.flatten(2), second.flatten(2))


def variety(samples: Tensor) -> float:
    """The deviation among the samples of one prompt."""
    return float(samples.var(1).mean().sqrt())


def offset(first: Tensor, second: Tensor) -> float:
    """The RMS difference between each prompt's two means, less what chance adds."""
    squared = (first.mean(1) - second.mean(1)).square().mean() - (variety(first) ** 2 + variety(second) ** 2) / SEEDS
    return float(squared.clamp_min(0).sqrt())


def from_scratch(folder: Path, name: str, save: Callable[[Path], Path], **config: Any) -> dict[str, Path]:
    """The model and the data of the runs that follow."""
    blank = made(folder / f"{name}-blank", save)
    data = made(folder / f"{name}-rows", lambda path: toys.save_rows(blank, path))
    config |= {"method": "finetune", "optimizer": {"lr": 3e-3, **COSINE}}
    return {"model": train(folder / name, model=blank, data=data, **config), "data": data}


def wan(folder: Path) -> dict[str, Path]:
    return from_scratch(folder, "wan", toys.save_wan, steps=8000, batch_size=16, caption_dropout=0.1)


def fasth3(folder: Path) -> Iterator[Row]:
    """The recipe's method and attention, with the batch and the rates of a toy."""
    base = from_scratch(folder, "h3", toys.save_h3, steps=8000, batch_size=4, method_options={"shift": 5})
    scale = {"steps": 1500, "batch_size": 2, "micro_batch_size": None, "sp_size": None, "validation": None}
    student = train(folder / "fasth3", extends=RECIPES / "fasth3.yaml", **base, **scale, **RATES)
    teacher = sampled(folder / "h3", base["model"], 10_000)
    after, exported = sampled(folder / "fasth3", student), vcore.Pipeline(student)
    steps, sparsity = exported.defaults().sigmas, exported.attention[1].options.sparsity
    before = sampled(folder / "h3-4", base["model"], sigmas=steps)
    vsa = {"attention": "vsa", "attention_options": {"sparsity": sparsity}}
    sparse = sampled(folder / "h3-4-vsa", base["model"], load=vsa, sigmas=steps)
    for name in teacher:
        yield Row(f"FastH3, {name}: distance of 4 undistilled steps under VSA", "", apart(sparse[name], teacher[name]))
        distances = (apart(samples[name], teacher[name]) for samples in (after, before))
        yield Row(f"FastH3, {name}: distance, beside that of 4 undistilled steps", "", *distances, target=2)


def experts(folder: Path) -> Iterator[Row]:
    """The teacher is unguided, since guided scores lead a student past the guided samples, as `drift` shows."""
    base = wan(folder)
    twins = made(folder / "twins", lambda path: toys.with_two_experts(base["model"], path))
    tuning = {"method": "finetune", "steps": 500, "caption_dropout": 0.1, "optimizer": {"lr": 3e-4, **COSINE}}
    base["model"] = train(folder / "experts", **base | {"model": twins}, **tuning, batch_size=16)
    options = {
        "timesteps": FOUR_STEPS,
        "guidance_scale": 1,
        "student_interval": 2,
        "score_shift": 30,
        "max_ratio": 0.995,
    }
    method = {"method": "dmd2", "method_options": options, "steps": 2000, "batch_size": 8}
    student = train(folder / "experts-dmd2", **base, **RATES, **method)
    teacher = sampled(folder / "experts", base["model"], 10_000, guidance_scale=1)
    few = {"sampler": "dmd", "timesteps": FOUR_STEPS, "num_inference_steps": 4, "guidance_scale": 1}
    after, before = sampled(folder / "experts-dmd2", student), sampled(folder / "experts-4", base["model"], **few)
    distances = (apart(samples["video"], teacher["video"]) for samples in (after, before))
    yield Row("Two experts, DMD2: distance, beside that of 4 undistilled steps", "", *distances, target=2)


def nvfp4(folder: Path) -> Iterator[Row]:
    """Weights and activations in 4 bits. Samples share their seeds, so all that differs is what rounding adds."""
    base, options = wan(folder), {"compute": "auto" if torch.cuda.is_available() else "fp4"}
    tuning = {"method": "finetune", "method_options": {"target": "teacher"}, "caption_dropout": 0.3}
    tuning |= {"steps": 1500, "batch_size": 8, "optimizer": {"lr": 3e-4, "weight_decay": 0, **COSINE}}
    aware = train(folder / "aware", **base, **tuning, quantization_aware="nvfp4", quantization_options=options)
    load = {"quantize": "nvfp4", "quantize_options": options | {"text_encoder": False}}
    exact = sampled(folder / "wan-paired", base["model"])["video"]
    both = [sampled(folder / name, x, load=load)["video"] for name, x in (("aware", aware), ("plain", base["model"]))]
    errors = (float((samples - exact).square().mean().sqrt()) for samples in both)
    yield Row("NVFP4-aware: RMS error of a sample, beside that of plain NVFP4", "", *errors)
    teacher = sampled(folder / "wan", base["model"], 10_000)["video"]
    added = (apart(samples, teacher) - apart(exact, teacher) for samples in both)
    yield Row("NVFP4-aware: distance added, beside that of plain NVFP4", "", *added, target=2)


def drift(folder: Path) -> Iterator[Row]:
    """The scenes are periodic, so every stretch of a long rollout should look like one of the teacher's clips."""
    model, prompts = wan(folder)["model"], folder / "prompts.txt"
    prompts.write_text("".join(f"{toys.caption(scene)}\n" for scene in 5 * toys.SEEN))
    flags = prompts, "-m", model, "--trajectories", "--steps", 20, "--dtype", "float32", "-o"
    base = {"model": model, "data": made(folder / "trajectories", lambda path: command("prepare", *flags, path))}
    base |= {"attention_options": {"frames_per_block": 2}, "validation": None}
    start = train(
        folder / "ode-init", extends=RECIPES / "demo-ode-init.yaml", **base | {"steps": 500, "batch_size": 16}
    )
    students = {"ODE-init": (start, {}), "ODE-init in a window of 4": (start, SHORT_WINDOW)}
    base |= {"extends": RECIPES / "demo-self-forcing.yaml", "roles": {"student": {"model": start}}, "batch_size": 8}
    for title, changes in SELF_FORCING.items():
        students[title] = train(folder / file_name(title), **base | changes), {}
    teacher = sampled(folder / "wan", model, 10_000)["video"]
    frames = teacher.shape[3]
    for title, (student, load) in students.items():
        long = sampled(folder / file_name(title), student, load=load, num_frames=4 * LENGTHS * frames - 3)["video"]
        for where, stretch in (("first", long[:, :, :, :frames]), ("last", long[:, :, :, -frames:])):
            yield Row(f"{title}: distance of the {where} stretch", "", apart(stretch, teacher))
            yield Row(f"{title}: its mean's offset from the teacher's", "", offset(stretch, teacher))
            yield Row(f"{title}: its variety, over the teacher's", "", variety(stretch) / variety(teacher))


EXPERIMENTS = {run.__name__: run for run in (fasth3, experts, nvfp4, drift)}


def measure(bench: Bench, names: list[str] | None = None) -> Iterator[Row]:
    for name in names or EXPERIMENTS:
        yield from EXPERIMENTS[name](bench.scratch)


if __name__ == "__main__":
    (scratch := Path(sys.argv[1]).absolute()).mkdir(parents=True, exist_ok=True)
    for row in measure(Bench(scratch, None), sys.argv[2:]):
        print(" | ".join(row.cells()), flush=True)
