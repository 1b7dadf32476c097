"""Causal Wan2.1 1.3B, 4 steps, 480 x 832: from a prompt to uint8 frames on the host, as a stream."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch

import vcore
from benchmarks import full_size
from benchmarks.harness import GIB, Bench, Row
from benchmarks.random_wan import DIT

PROMPT, SIZE = " ".join(["a red ball bouncing in the snow"] * 8), {"height": 480, "width": 832, "seed": 0}
# 21 and 210 latent frames.
FRAMES, LONG, WINDOW = 81, 837, {"window": 9, "sink": 3}
# An H100's best rates in FLOP/s, for cuBLAS at the shape of Wan's feed-forward layers and for cuDNN's attention.
MATMUL, ATTENTION = 700e12, 580e12
DECODE_FLOP = 275e12


@dataclass
class Streamed:
    """`arrivals` are the seconds from the prompt to each frame."""

    arrivals: list[float]
    peak: float


def stream(pipe: vcore.Pipeline, frames: int) -> Streamed:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    start, arrivals = time.perf_counter(), []
    for chunk in pipe.stream(PROMPT, num_frames=frames, **SIZE):
        arrivals += [time.perf_counter() - start] * len(chunk)
    assert len(arrivals) == frames
    return Streamed(arrivals, torch.cuda.max_memory_allocated() / GIB)


def median(pipe: vcore.Pipeline, frames: int, rounds: int = 5) -> Streamed:
    runs = [stream(pipe, frames) for _ in range(rounds + 1)][1:]
    return Streamed([*map(statistics.median, zip(*(run.arrivals for run in runs), strict=True))], runs[-1].peak)


def when_full(pipe: vcore.Pipeline) -> float:
    """Frames a second over the last three blocks of a clip that has outgrown the default window."""
    arrivals = stream(pipe, FRAMES + 48).arrivals
    return 36 / (arrivals[-1] - arrivals[-37])


def floor(blocks: int = 7, steps: int = 4, tokens: int = 3 * 30 * 52) -> float:
    """Seconds for the DiT's linear layers and self-attention, and the decoder. The last block needs no context pass."""
    width, passes = 128 * DIT["num_attention_heads"], [steps + 1] * (blocks - 1) + [steps]
    linear = 2 * tokens * width * (6 * width + 2 * DIT["ffn_dim"]) * sum(passes)
    attention = 4 * tokens**2 * width * sum(seen * count for seen, count in enumerate(passes, 1))
    return DIT["num_layers"] * (linear / MATMUL + attention / ATTENTION) + DECODE_FLOP / MATMUL


def measure(bench: Bench) -> Iterator[Row]:
    def load(**keywords: object) -> vcore.Pipeline:
        return vcore.load(full_size.wan(bench.scratch / "causal"), model_options={"sampler": "causal"}, **keywords)

    clip = median(pipe := load(), FRAMES).arrivals
    yield Row("81 frames, beside the arithmetic floor", "s", clip[-1], floor())
    yield Row("Frames a second, beside playback", "", FRAMES / clip[-1], 16, target=27 / 16, higher_is_better=True)
    yield Row("To the first frame", "s", clip[0], limit=0.4)
    yield Row("To the first block's 9 frames", "s", clip[8], limit=0.4)
    exact = when_full(pipe)
    yield Row("Frames a second once the default window is full", "", exact)
    pipe.close()
    with load(fast=True) as pipe:
        yield Row("Frames a second with --fast", "", FRAMES / median(pipe, FRAMES, 3).arrivals[-1])
        yield Row("The same once the window is full, beside exact", "", when_full(pipe), exact, 1.35, None, True)

    pipe = load(attention_options=WINDOW)
    short, long = median(pipe, FRAMES, 3), stream(pipe, LONG)
    for frames, run in ((FRAMES, short), (LONG, long)):
        yield Row(f"Window 9, sink 3: {frames} frames", "s", run.arrivals[-1])
        yield Row("Its last 48", "s", run.arrivals[-1] - run.arrivals[-49])
        yield Row("Its first frame", "s", run.arrivals[0])
        yield Row("Its peak of allocated memory", "GiB", run.peak, limit=1.001 * short.peak if run is long else None)
