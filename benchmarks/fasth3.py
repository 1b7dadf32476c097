"""FastH3 with --fast at 124 x 768 x 1344, from a prompt to a finished MP4, in the memory of an 80 GB card."""

from collections.abc import Iterator

import vcore
from benchmarks.harness import CARD_GIB, Bench, Row, process_peak, race
from benchmarks.minimax import PROMPT, SIZE, release, save_fasth3


def measure(bench: Bench) -> Iterator[Row]:
    folder, timings = save_fasth3(bench.scratch / "fasth3"), {}
    release()
    with vcore.Pipeline(folder, fast=True, max_memory=CARD_GIB) as pipe:

        def make() -> None:
            (stream := pipe.stream(PROMPT, seed=0, **SIZE)).save(bench.scratch / "fasth3.mp4", overwrite=True)
            timings.update(stream.timings)

        yield Row("Prompt to MP4, warm", "s", *race(make, rounds=1), limit=13)
    for stage in ("text", "denoise", "sound", "decode"):
        yield Row(f"Of that, the stage {stage}", "s", timings[stage])
    yield Row("Peak memory", "GiB", process_peak(), limit=CARD_GIB)
