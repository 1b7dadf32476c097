"""Runs the demo's recipes through the command line, and scores what they learn."""

import json
import multiprocessing
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks import demo_samples
from benchmarks.demo_samples import KNOWN, MOON, SEEDS, SHOWN, Samples, distance, generate
from benchmarks.harness import Bench, Row

RECIPES = Path(__file__).parents[1] / "recipes"
STUDENTS = {
    "demo-dmd2-1step": ("One dense step", [1000], {}),
    "demo-dmd2-vsa": ("Three steps, VSA at 0.8", [1000, 757, 522], {"attention": "vsa"}),
}


def vcore(folder: Path, *arguments: object) -> str:
    command = [sys.executable, "-m", "vcore", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout


def trained(folder: Path, recipe: str, *overrides: str) -> tuple[Samples, float]:
    """The export's samples, and the seconds that its steps took."""
    (folder := folder / recipe).mkdir(parents=True)
    if recipe in STUDENTS:
        (folder / "prompts.txt").write_text(vcore(folder, "demo", "prompts"))
        vcore(folder, "prepare", "prompts.txt", "-m", "demo", "-o", "data/prompts")
    else:
        vcore(folder, "demo", "clips", "data/moon-clips", "--place", "moon")
        vcore(folder, "prepare", "data/moon-clips", "-m", "demo", "-o", "data/moon")
    export = Path(vcore(folder, "train", RECIPES / f"{recipe}.yaml", *overrides).strip())
    seconds = sum(
        json.loads(line)["step_seconds"] for line in (export.parent / "metrics.jsonl").read_text().splitlines()
    )
    return generate({"model": export}, {}, *((KNOWN, SEEDS) if recipe in STUDENTS else (MOON, 4))), seconds


def untrained(recipe: str) -> Samples:
    """The demo's own weights, under the recipe's sampler and backend."""
    if recipe not in STUDENTS:
        return generate({}, {}, MOON, 4)
    _, timesteps, backend = STUDENTS[recipe]
    settings = {"timesteps": timesteps, "guidance_scale": 1}
    return generate({"model_options": {"sampler": "dmd"}, **backend}, settings, KNOWN, SEEDS)


def measure(bench: Bench) -> Iterator[Row]:
    # The model is too small to keep a GPU busy, so everything runs at once.
    with ProcessPoolExecutor(6, multiprocessing.get_context("spawn")) as pool:
        recipes = ["demo-lora", *STUDENTS]
        jobs = {name: (pool.submit(untrained, name), pool.submit(trained, bench.scratch, name)) for name in recipes}
        reference, again = demo_samples.teacher(10_000), demo_samples.teacher(20_000)
        strips = {"The teacher: 20 guided steps": generate({}, {}, KNOWN[:SHOWN], 1).strip}
        yield Row("Distance of the teacher from itself", "", distance(again, reference))
        for name, job in jobs.items():
            before, (after, seconds) = job[0].result(), job[1].result()
            title = STUDENTS[name][0] if name in STUDENTS else "LoRA"
            yield Row(f"{title}: training", "s", seconds)
            yield Row(
                f"{title}: clips that the judge rejects", "%", 100 - after.accepted, limit=5 if name in STUDENTS else 10
            )
            yield Row(
                f"{title}: clips accepted before training", "%", before.accepted, limit=None if name in STUDENTS else 10
            )
            pair = {f"{title}: before training": before.strip, f"{title}: after": after.strip}
            if name in STUDENTS:
                yield Row(
                    f"{title}: distance, beside that before",
                    "",
                    *(distance(x.latents, reference) for x in (after, before)),
                    2,
                )
                strips |= pair
            elif bench.pictures:
                demo_samples.save_picture(bench.pictures / "lora.jpg", pair)
    if bench.pictures:
        demo_samples.save_picture(bench.pictures / "distillation.jpg", strips)
