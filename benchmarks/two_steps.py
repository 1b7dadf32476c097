"""Two training steps of a full-size random DiT, between the tiny encoders of the checkpoint that it is put in."""

import gc
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

import vcore
from benchmarks.full_size import write_pooled
from benchmarks.harness import CARD_GIB, GIB, Row, process_peak
from vcore_train.config import Config
from vcore_train.data.columns import to_cells
from vcore_train.job import Job
from vcore_train.trainer import Trainer


def enlarge_dit(folder: Path, changes: Mapping[str, Any]) -> Path:
    config = folder / "transformer/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | dict(changes)))
    for path in [*folder.glob("transformer/*.safetensors*"), *folder.glob("vcore.json")]:
        path.unlink()
    pipe = vcore.Pipeline(folder)
    with torch.device("meta"):
        part = pipe.model.parts(pipe.runtime)["dit"]
    pieces = part.names.pieces(dict(part.module.named_parameters()))
    write_pooled(folder / "transformer/model.safetensors", {piece.stored: piece.stored_shape for piece in pieces})
    return folder


@torch.enable_grad()
def two_steps(title: str, model: Path, row: Mapping[str, tuple[int, ...]], **settings: Any) -> Iterator[Row]:
    """On one random row of those shapes. The first step includes compiling kernels and pinning memory."""
    cells = {key: cell for name, shape in row.items() for key, cell in to_cells(name, torch.randn(shape)).items()}
    pq.write_table(pa.Table.from_pylist([cells]), data := model.with_suffix(".parquet"))
    given = {"model": str(model), "data": data, "output": model.with_suffix(".out"), "steps": 2, **settings}
    gc.collect()
    if on_gpu := torch.cuda.is_available():
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    job = Job(Config.parse({**given, "max_memory": CARD_GIB}, title))
    print(job.fit)
    with job.within_cap():
        trainer = Trainer(job)
        first, second = trainer.batches.of(range(1, 3))
        yield Row(f"{title}: loading", "s", time.perf_counter() - start)
        for name, parts in (("first step", first), ("second step", second)):
            start = time.perf_counter()
            trainer.step(parts)  # It refuses a loss or a gradient that is not finite.
            job.runtime.synchronize()
            yield Row(f"{title}: {name}", "s", time.perf_counter() - start)
    if on_gpu:
        yield Row(f"{title}: peak of allocated memory", "GiB", torch.cuda.max_memory_allocated() / GIB)
        yield Row(f"{title}: peak of the card's memory", "GiB", process_peak(), limit=CARD_GIB)
