"""What each lossy option gains at full size, and what it costs on the demo checkpoint, beside the exact path."""

import itertools
import json
import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import vcore
from benchmarks.dit import SIZE
from benchmarks.harness import Bench, Row
from benchmarks.random_wan import save_fastwan
from vcore.cli import main
from vcore.media.metrics import similarity
from vcore_attn_sta.strategy import Strategy
from vcore_demo import DECODER
from vcore_demo.judge import judge
from vcore_demo.words import COLOURS, MOTIONS, PLACES, SHAPES
from vcore_enhance.taehv.files import write_random

# Guidance would double every figure's denoising, and the benchmark's time.
FULL = {**SIZE, "num_inference_steps": 20, "guidance_scale": 1, "seed": 0}
CALIBRATION_PROMPTS, TEST_PROMPTS = 4, 16
LOW_BIT: dict[str, dict[str, Any]] = {
    "Sage": {"attention": "sage"},
    **{
        name.upper(): {"quantize": name, "quantize_options": {"text_encoder": False}}
        for name in ("fp8", "int8", "nvfp4")
    },
    "INT8 decoder": {"model_options": {"decoder_precision": "int8"}},
    "--fast": {"fast": True},
}


def lossy_options(folder: Path, arguments: Sequence[object], tile: str, decoder: Path) -> dict[str, dict[str, Any]]:
    """The keywords of `vcore.load` for each option, after calibrating and fitting with the commands' defaults."""
    strategy, fit = folder / "strategy.json", folder / "teacache.json"
    main(list(map(str, ["sta", "calibrate", *arguments, "--tile", tile, "-o", strategy])))
    main(list(map(str, ["teacache", "fit", *arguments, "-o", fit])))
    return {
        "STA calibrated": {"attention": "sta", "attention_options": {"strategy": strategy}},
        "VSA": {"attention": "vsa", "attention_options": {"sparsity": 0.8}},
        "TeaCache": {"teacache": json.loads(fit.read_text())["teacache"]},
        **LOW_BIT,
        "TAEHV": {"decoder": decoder},
    }


def speed(bench: Bench) -> Iterator[Row]:
    def seconds(pipe: vcore.Pipeline) -> float:
        with suppress(vcore.Cancelled):
            pipe.generate("a red ball", **FULL, callback=lambda progress: False)
        start = time.perf_counter()
        pipe.generate("a red ball", **FULL)
        return time.perf_counter() - start

    flags = [f"--{name}={value}" for name, value in FULL.items()]
    tiny = write_random(bench.scratch / "random-taew2_1.safetensors")
    options = lossy_options(bench.scratch / "full", ["a red ball", "-m", bench.checkpoint, *flags], "6,8,8", tiny)
    save_fastwan(bench.checkpoint, gated := bench.scratch / "gated")
    bench.pipe.generate("a red ball", **FULL | {"num_inference_steps": 1})
    exact = seconds(bench.pipe)
    for name, keywords in options.items():
        model = gated if name == "VSA" else bench.checkpoint
        own = {"sampler": "scheduler", **keywords.get("model_options", {})}
        pipe = vcore.load(model, **keywords | {"model_options": own})
        yield Row(f"{name}: prompt to frames at full size", "s", seconds(pipe), exact)


def quality(bench: Bench) -> Iterator[Row]:
    scenes = list(itertools.product(COLOURS, SHAPES, MOTIONS, PLACES))
    scenes = random.Random(0).sample(scenes, TEST_PROMPTS + CALIBRATION_PROMPTS)
    prompts = [f"a {colour} {shape} {MOTIONS[motion][0]} {PLACES[place][0]}" for colour, shape, motion, place in scenes]
    # The demo has 9 x 8 x 12 tokens, which the usual tile would cut in four.
    options = lossy_options(bench.scratch / "demo", prompts[TEST_PROMPTS:], "3,2,2", DECODER)
    # Random weights have no local heads for a budget to find, so this option has no figure at full size.
    careful = bench.scratch / "demo" / "budget.json"
    main(["sta", "calibrate", *prompts[TEST_PROMPTS:], "--tile=3,2,2", "--error-budget=0.2", "-o", str(careful)])
    options["STA within an error of 0.2"] = {"attention": "sta", "attention_options": {"strategy": careful}}
    sparsity = statistics.mean(Strategy.read(careful).sparsity((3, 4, 6)))
    yield Row("STA within an error of 0.2: sparsity on the demo", "", sparsity)

    def clips(**keywords: Any) -> list[Any]:
        pipe = vcore.load("demo", kernels="triton", **keywords)
        return [pipe.generate(prompt, seed=seed).frames for seed, prompt in enumerate(prompts[:TEST_PROMPTS], 1)]

    def accepted(videos: list[Any]) -> int:
        seen = (tuple(judge(frames).values()) for frames in videos)
        return sum(found == (colour, *rest) for found, (colour, _, *rest) in zip(seen, scenes, strict=False))

    exact = clips()
    yield Row(f"Exact: demo clips that the judge accepts, of {TEST_PROMPTS}", "", accepted(exact))
    for name, keywords in options.items():
        videos = clips(**keywords)
        with ThreadPoolExecutor() as pool:
            scores = list(pool.map(similarity, videos, exact))
        yield Row(f"{name}: mean PSNR on the demo", "dB", statistics.mean(score.psnr for score in scores))
        yield Row(f"{name}: mean SSIM", "", statistics.mean(score.ssim for score in scores))
        yield Row(f"{name}: clips accepted", "", accepted(videos))


def measure(bench: Bench) -> Iterator[Row]:
    yield from speed(bench)
    yield from quality(bench)
