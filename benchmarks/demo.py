"""The demo checkpoint on two CPU cores, from the start of a process to its end, beside diffusers."""

import statistics
import sys
from collections.abc import Iterator

from benchmarks.harness import Bench, Row, run_process
from vcore_demo import FOLDER

PROMPT = "a red ball bouncing in the snow"
# diffusers stops at frames in memory; vcore goes on to write an MP4.
PEER = """
import sys, torch
from diffusers import WanPipeline
pipe = WanPipeline.from_pretrained(sys.argv[1], dtype=torch.float32)
pipe.set_progress_bar_config(disable=True)
pipe(sys.argv[2], "", height=128, width=192, num_frames=33, num_inference_steps=20, guidance_scale=2.0)
"""


def measure(bench: Bench) -> Iterator[Row]:
    commands = (
        [sys.executable, "-m", "vcore", "run", PROMPT, "--device", "cpu", "-o", bench.scratch],
        [sys.executable, "-c", PEER, FOLDER, PROMPT],
    )
    rounds = [[run_process(command, {"OMP_NUM_THREADS": "2"})[0] for command in commands] for _ in range(3)]
    yield Row("The demo's default clip", "s", *map(statistics.median, zip(*rounds, strict=True)), target=1)
    for argument in ("--help", "plugins"):
        seconds = [run_process([sys.executable, "-m", "vcore", argument])[0] for _ in range(3)]
        yield Row(f"`vcore {argument}`", "s", statistics.median(seconds), limit=0.5)
