"""Whole Wan2.1 runs at 81 x 480 x 832 under a cap on the GPU's memory, beside the same with everything resident."""

import gc
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

import vcore
from benchmarks import full_size
from benchmarks.dit import SIZE
from benchmarks.harness import Bench, Row, process_peak
from vcore.stage import Progress


def run(folder: Path, steps: int, cap: int | None) -> tuple[vcore.Video, dict[str, float]]:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    start, ends = time.perf_counter(), []

    def note(progress: Progress) -> None:
        if progress.stage == "denoise":
            torch.cuda.synchronize()
            ends.append(time.perf_counter())

    pipe = vcore.Pipeline(folder, max_memory=cap)
    request = pipe.request("a red ball bouncing in the snow", **SIZE, num_inference_steps=steps, seed=0)
    plan, video = pipe.memory(request), pipe.generate(request, callback=note)
    figures = {"forward": (ends[-1] - ends[0]) / (2 * steps - 2), "whole": time.perf_counter() - start}
    return video, {**figures, "peak": process_peak(), "estimate": plan["estimate_gib"], "host": plan["pinned_host_gib"]}


def measure(bench: Bench) -> Iterator[Row]:
    for name, dit, steps, cap in (("1.3B", full_size.DIT, 4, 8), ("14B", full_size.WAN_14B, 2, 16)):
        folder, title = full_size.wan(bench.scratch / f"wan{name.lower()}", dit), f"{name} under {cap} GiB"
        (expected, resident), (video, capped) = run(folder, steps, None), run(folder, steps, cap)
        differing = int(np.sum(video.frames != expected.frames)) + int((video.latents != expected.latents).sum())
        yield Row(f"{title}: peak memory", "GiB", capped["peak"], resident["peak"], limit=cap)
        yield Row(f"{title}: the estimate of that", "GiB", capped["estimate"], resident["estimate"])
        yield Row(f"{title}: pinned host memory", "GiB", capped["host"])
        yield Row(f"{title}: latents and pixels that differ", "", differing, limit=0)
        yield Row(f"{title}: forward", "s", capped["forward"], resident["forward"], target=1 / 1.1)
        yield Row(f"{title}: loading, {steps} guided steps and decoding", "s", capped["whole"], resident["whole"])
