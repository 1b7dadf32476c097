"""A LoRA's step on Wan2.1 1.3B at 81 x 480 x 832, beside a loop on diffusers and peft."""

from collections.abc import Iterator

from benchmarks.harness import Bench, Row
from benchmarks.random_training import RANK, peer_step, steps, wan
from benchmarks.random_wan import DIT

SHAPE = 16, 21, 60, 104


def measure(bench: Bench) -> Iterator[Row]:
    ours = steps({**wan(bench.scratch / "training-lora", DIT, SHAPE), "lora": {"rank": RANK}})
    yield Row("First step, with any compiling", "s", ours.first_seconds)
    seconds, peak = peer_step(DIT, SHAPE, lora=True)
    yield Row("Step", "s", ours.seconds, seconds, target=1.6)
    yield Row("Peak of allocated memory", "GiB", ours.allocated_gib, peak)
    yield Row("Blocks that spare memory saves from recomputation", "", ours.spared_blocks)
