"""A LoRA's step on one expert of Wan2.2 A14B at 33 x 480 x 832, in 16 GiB and on the whole card."""

from collections.abc import Iterator

from benchmarks.full_size import WAN_14B
from benchmarks.harness import Bench, Row
from benchmarks.random_training import RANK, steps, wan

SHAPE, CAP_GIB = (16, 9, 60, 104), 16


def measure(bench: Bench) -> Iterator[Row]:
    settings = {**wan(bench.scratch / "training-capped", WAN_14B, SHAPE), "lora": {"rank": RANK}}
    # First, since small tensors that outlive a run hold on to its large segments, and those count against the cap.
    capped = steps({**settings, "max_memory": CAP_GIB}, timed=2)
    yield Row(f"Under {CAP_GIB} GiB, peak memory", "GiB", capped.card_gib, limit=CAP_GIB)
    yield Row(f"Under {CAP_GIB} GiB, streamed blocks", "", capped.streamed_blocks)
    free = steps(settings, timed=1)
    yield Row("Without a cap, peak memory", "GiB", free.card_gib)
    yield Row(
        f"Under {CAP_GIB} GiB, a step beside one without a cap", "s", capped.seconds, free.seconds, target=1 / 1.3
    )
