"""A full step on Wan2.1 1.3B with VSA at 0.9, at 81 x 480 x 832, beside a dense loop on diffusers."""

from collections.abc import Iterator

from benchmarks.harness import Bench, Row
from benchmarks.random_training import peer_step, steps, wan
from benchmarks.random_wan import DIT

SHAPE = 16, 21, 60, 104


def measure(bench: Bench) -> Iterator[Row]:
    sparse = {"attention": "vsa", "attention_options": {"sparsity": 0.9}}
    ours = steps({**wan(bench.scratch / "training-vsa", DIT, SHAPE), **sparse})
    yield Row("First step, with any compiling", "s", ours.first_seconds)
    seconds, peak = peer_step(DIT, SHAPE)
    yield Row("Step", "s", ours.seconds, seconds, target=3.1)
    yield Row("Peak of allocated memory", "GiB", ours.allocated_gib, peak)
    yield Row("Blocks that spare memory saves from recomputation", "", ours.spared_blocks)
