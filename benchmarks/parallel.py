"""The path of many GPUs, NCCL and FSDP2, on one GPU beside the plain path. Wan2.1 1.3B at 81 x 480 x 832."""

import statistics
from collections.abc import Iterator
from functools import partial

import torch

import vcore
from benchmarks import full_size, training
from benchmarks.dit import SIZE
from benchmarks.harness import Bench, Row, race, relative_error
from vcore.parallel.groups import make_mesh


def measure(bench: Bench) -> Iterator[Row]:
    model = full_size.wan(bench.scratch / "wan1.3b")
    config = training.prepare(model, bench.scratch / "training")
    runs = [training.train(config, *extra)[training.WARM_UP :] for extra in (["shard_size=1"], [])]
    steps = (statistics.median(line["step_seconds"] for line in lines) for lines in runs)
    yield Row("Training step", "s", *steps, target=1 / 1.03)
    yield Row("Its last loss", "", *(lines[-1]["student/loss"] for lines in runs))

    settings = {**SIZE, "num_inference_steps": 2, "guidance_scale": 1, "seed": 0}
    calls = [
        partial(vcore.load(model, placement=kind).denoise, "a ball", **settings) for kind in ("sharded", "resident")
    ]
    yield Row("Prompt to latents, 2 steps", "s", *race(*calls, rounds=3), target=1 / 1.03)
    yield Row("Difference between those latents", "", relative_error(*(call() for call in calls)), limit=0)
    torch.distributed.destroy_process_group()
    make_mesh.cache_clear()
