"""FastWan2.1 1.3B behind `vcore serve`: a request to the downloaded MP4, and how busy a full queue keeps the card."""

import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import vcore
from benchmarks.harness import Bench, Row
from benchmarks.random_wan import save_fastwan
from benchmarks.servers import Api, server, until

PROMPT = " ".join(["a red ball bouncing in the snow"] * 8)
SIZE = {"num_frames": 81, "height": 480, "width": 832}
QUEUED = 10


def timed(work: Any) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def full_queue(api: Api, settings: dict[str, Any], on_gpu: bool) -> tuple[float, float | None]:
    """Seconds for each job, and the percentage of that time in which a kernel ran, by the driver's count."""
    ids = [api.submit(**settings) for _ in range(QUEUED)]
    api.wait(ids[0], every=0.01)
    start, command = time.perf_counter(), ["nvidia-smi", "--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    watcher = on_gpu and subprocess.Popen([*command, "-i", "0", "-lms", "50"], stdout=subprocess.PIPE, text=True)
    try:
        api.wait(ids[-2], every=0.02)  # The last one keeps the queue full until then.
        seconds = (time.perf_counter() - start) / (QUEUED - 2)
    finally:
        if watcher:
            watcher.terminate()
    samples = [int(word) for word in watcher.communicate()[0].split() if word.isdecimal()] if watcher else []
    assert all(api.wait(id)["status"] == "completed" for id in ids)
    return seconds, statistics.mean(samples) if samples else None


def compare(model: Path | str, scratch: Path, size: dict[str, int]) -> Iterator[Row]:
    settings = {"prompt": PROMPT, "seed": 0, **size}
    with server("-m", model, "--data", scratch / "served") as (process, api), vcore.load(model) as pipe:

        def direct() -> None:
            pipe.generate(**settings).save(scratch / "direct.mp4", overwrite=True)

        def served() -> None:
            """At the interval that the server tells OpenAI's client."""
            api.wait(id := api.submit(**settings), every=0.05)
            (scratch / "served.mp4").write_bytes(api.content(id))

        direct()
        until(lambda: process.poll() is not None or api.workers())
        served()
        theirs, ours = map(statistics.median, zip(*[(timed(direct), timed(served)) for _ in range(3)], strict=True))
        yield Row("Request to downloaded MP4, beside `generate` and `save`", "s", ours, theirs, target=1 / 1.1)
        alone = statistics.median(timed(lambda: pipe.generate(**settings)) for _ in range(3))
        each, busy = full_queue(api, settings, pipe.runtime.device.type == "cuda")
        yield Row("A video from a full queue, beside `generate` alone", "s", each, alone, target=0.95)
        if busy is not None:
            yield Row("The card is busy meanwhile, beside always", "%", busy, 100, target=0.95, higher_is_better=True)


def measure(bench: Bench) -> Iterator[Row]:
    save_fastwan(bench.checkpoint, folder := bench.scratch / "served-fastwan")
    yield from compare(folder, bench.scratch, SIZE)
