"""Steps of the trainer on a full-size Wan whose weights are drawn on the device, and of a loop on diffusers."""

import gc
import shutil
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from diffusers import WanTransformer3DModel
from peft import LoraConfig

from benchmarks import full_size
from benchmarks.harness import GIB, process_peak, race
from tests.train.sets import fastvideo_row, floats, write_rows
from vcore.namemap import Piece
from vcore_demo import FOLDER
from vcore_train.config import Config
from vcore_train.job import Job
from vcore_train.trainer import Trainer

RANK = 32
_PEER_TARGETS = ["to_q", "to_k", "to_v", "to_out.0", "ffn.net.0.proj", "ffn.net.2"]


def wan(folder: Path, dit: Mapping[str, int], shape: Sequence[int]) -> dict[str, Any]:
    """The settings of a run on one random row. The files only give the shapes, and the encoders are never loaded."""
    configs = {"transformer": {**full_size.WAN, **dit}, "text_encoder": {"d_model": 4096}, "vae": full_size.WAN_VAE}
    model = full_size.enlarge(shutil.copytree(FOLDER, folder / "model"), configs)
    row = fastvideo_row(vae_latent=floats(*shape), text_embedding=floats(128, 4096))
    data = write_rows(folder / "set/rows.parquet", [row])
    return {"model": str(model), "method": "finetune", "data": data, "output": folder / "out", "steps": 1000}


def _draw(module: Any, pieces: Sequence[Piece], stored: Any, device: torch.device, dtype_of: Callable) -> None:
    for name in {piece.ours for piece in pieces}:
        owner, _, attribute = name.rpartition(".")
        x = torch.empty_like(module.get_parameter(name), dtype=dtype_of(name), device=device)
        x.normal_(x.ndim == 1 and attribute != "bias", 0.05 if x.ndim == 1 else (3 * x[0].numel()) ** -0.5)
        setattr(module.get_submodule(owner), attribute, torch.nn.Parameter(x, requires_grad=False))


@dataclass(frozen=True)
class Steps:
    """`seconds` is the median after two steps, of which the first compiles and the second may still allocate."""

    seconds: float
    first_seconds: float
    allocated_gib: float
    card_gib: float
    spared_blocks: int
    streamed_blocks: int


def _afresh() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


@torch.enable_grad()
def steps(settings: Mapping[str, Any], timed: int = 3) -> Steps:
    _afresh()
    job, times = Job(Config.parse(settings, "the benchmark")), []
    with job.within_cap():
        with mock.patch("vcore.transform.load_weights", _draw):
            trainer = Trainer(job)
        for parts in trainer.batches.of(range(1, timed + 3)):
            start = time.perf_counter()
            trainer.step(parts)
            job.runtime.synchronize()
            times.append(time.perf_counter() - start)
    spared = min(trainer.recomputation.spared, len(job.lead.part.named_blocks()))
    print(f"{job.fit}; {spared} blocks not recomputed; steps of {times} s")
    peaks = torch.cuda.max_memory_allocated() / GIB, process_peak()
    return Steps(statistics.median(times[2:]), times[0], *peaks, spared, job.fit.streamed_blocks)


@torch.enable_grad()
def peer_step(dit: Mapping[str, int], shape: Sequence[int], lora: bool = False) -> tuple[float, float]:
    """Seconds and GiB. What it trains is in float32, under autocast, checkpointed, with fused AdamW."""
    _afresh()
    with torch.device(device := full_size.DEVICE):
        model = WanTransformer3DModel(**dit).train()
        clean, text, timestep = torch.randn(1, *shape), torch.randn(1, 512, 4096), torch.tensor([700.0])
    if lora:
        model.requires_grad_(False).to(torch.bfloat16)
        model.add_adapter(LoraConfig(r=RANK, lora_alpha=RANK, target_modules=_PEER_TARGETS))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data = parameter.data.float()
    model.enable_gradient_checkpointing()
    optimiser = torch.optim.AdamW(trained, 1e-5, fused=True)

    def step() -> None:
        noise = torch.randn_like(clean)
        with torch.autocast(device, torch.bfloat16):
            velocity = model(clean.lerp(noise, 0.7).bfloat16(), timestep, text.bfloat16()).sample
        (velocity.float() - (noise - clean)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(trained, 1)
        optimiser.step()
        optimiser.zero_grad()

    return race(step, rounds=2)[0], torch.cuda.max_memory_allocated() / GIB
