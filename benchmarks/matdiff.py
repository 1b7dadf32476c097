"""A training step of MatDiff on SD3.5 Medium: one asset, in 6 views of 512 pixels. It needs no geometry library."""

import gc
import statistics
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import vcore
from benchmarks.full_size import DEVICE, enlarge, write_pooled
from benchmarks.harness import GIB, Bench, Row
from tests.matdiff import tiny
from vcore.trainable import LATENT
from vcore_matdiff.dit import MatDiffDiT
from vcore_matdiff.geometry.rays import pixel_centres
from vcore_matdiff.geometry.views import cameras
from vcore_matdiff.spec import Spec, spec_of
from vcore_matdiff.training import CONDITIONS, MATCHES, POOLED, TEXT
from vcore_train.config import Config
from vcore_train.data.columns import to_cells
from vcore_train.job import Job
from vcore_train.trainer import Trainer

VIEWS, STEPS, WARM_UP = 6, 5, 2
MEDIUM: dict[str, Any] = {"num_layers": 24, "num_attention_heads": 24, "attention_head_dim": 64}
MEDIUM |= {"caption_projection_dim": 1536, "pos_embed_max_size": 384, "dual_attention_layers": list(range(13))}
_INPUTS = {"in_channels": 16, "out_channels": 16, "joint_attention_dim": 4096, "pooled_projection_dim": 2048}


def _model(folder: Path, dit: Mapping[str, Any]) -> Spec:
    """Only the DiT runs, so the encoders have just the shapes of their results."""
    tiny.save_model(tiny.save_sd3(folder.with_name("sd3")), folder)
    clip = {"projection_dim": 1024, "max_position_embeddings": 77}
    vae = {"latent_channels": 16, "block_out_channels": [8] * 4}
    configs = {
        "transformer": {**_INPUTS, **dit, "matdiff": {}},
        "vae": vae,
        "text_encoder": clip,
        "text_encoder_2": clip,
    }
    spec = spec_of(vcore.Pipeline(enlarge(folder, configs)).model)
    with torch.device("meta"):  # Its table of positions is stored too, and is no parameter.
        shapes = {name: tuple(x.shape) for name, x in MatDiffDiT(spec.dit).state_dict().items()}
    write_pooled(folder / "transformer/model.safetensors", shapes)
    return spec


def _sphere_matches(across: int) -> torch.Tensor:
    plane, own = 2 * pixel_centres(across) - 1, cameras(VIEWS)
    depth = 0.98**2 - np.square(plane).sum(1, keepdims=True)
    local = np.einsum("nc,acd,bed->anbe", np.hstack([plane, np.sqrt(depth.clip(0))]), own, own)
    column, row = np.moveaxis(((local[..., :2] + 1) * across / 2).astype(np.int32), -1, 0)
    matches = np.where((depth > 0) & (local[..., 2] > 0), row * across + column, -1)
    return torch.from_numpy(matches).view(VIEWS, across, across, VIEWS)


def _write_row(file: Path, spec: Spec, side: int) -> None:
    latent = VIEWS, side // spec.vae.stride, side // spec.vae.stride
    shapes = {LATENT: (16, *latent), CONDITIONS: (32, *latent), TEXT: (spec.text_tokens, 4096), POOLED: (2048,)}
    row = {name: torch.randn(shape) for name, shape in shapes.items()} | {
        MATCHES: _sphere_matches(side // spec.token_side)
    }
    pq.write_table(pa.Table.from_pylist([{k: x for item in row.items() for k, x in to_cells(*item).items()}]), file)


@torch.enable_grad()
def _step(settings: Mapping[str, Any]) -> tuple[float, float]:
    """The median seconds, and the peak of allocated GiB."""
    gc.collect()
    if DEVICE == "cuda":
        torch.cuda.reset_peak_memory_stats()
    trainer, seconds = Trainer(Job(Config.parse(settings, "the benchmark"))), []
    for parts in trainer.batches.of(range(1, STEPS + 1)):
        start = time.perf_counter()
        trainer.step(parts)
        trainer.job.runtime.synchronize()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[WARM_UP:]), torch.cuda.max_memory_allocated() / GIB if DEVICE == "cuda" else 0


def measure(bench: Bench, dit: Mapping[str, Any] = MEDIUM, side: int = 512) -> Iterator[Row]:
    (folder := bench.scratch / "matdiff").mkdir()
    _write_row(folder / "row.parquet", _model(folder / "model", dit), side)
    settings = {"model": str(folder / "model"), "method": "finetune", "data": folder / "row.parquet", "steps": STEPS}
    settings |= {
        "output": folder / "out",
        "dtype": "bfloat16",
        "compile": False,
        "activation_checkpointing": "selective",
    }
    for name, own in (("All weights", {}), ("LoRA of rank 32", {"lora": {"rank": 32}})):
        seconds, peak = _step({**settings, **own})
        yield Row(f"{name}: step", "s", seconds)
        yield Row(f"{name}: peak of allocated memory", "GiB", peak)
