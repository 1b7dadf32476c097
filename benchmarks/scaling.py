"""MiniMax-H3's dense forward at 124 x 768 x 1344 on 2, 4 and 8 cards, under each way of splitting it."""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.harness import GIB, Bench, Row
from vcore.attention import Attention, Case, Geometry, make_backend
from vcore.latents import ByStream
from vcore.layers import fuse
from vcore.parallel.dims import ParallelDims
from vcore.parallel.groups import join
from vcore.parallel.sharding import Shard
from vcore.parts import Weights
from vcore.runtime import Runtime
from vcore_minimax import dit as h3
from vcore_minimax.layout import lay_out
from vcore_minimax.spec import DiTConfig

SIGMAS, TEXT_TOKENS = ByStream({"video": 0.9, "audio": 0.7}), 60
# The DiT, its tokens in time, height and width, and the sound's length. Without a GPU, a toy checks the suite itself.
CONFIG, GRID, SOUND = DiTConfig(), (37, 24, 42), 207
if not torch.cuda.is_available():
    _TOY = {"num_attention_heads": 8, "attention_head_dim": 16, "hidden_size": 32, "ffn_dim": 64, "rope_freq_dim": 2}
    CONFIG, GRID, SOUND = DiTConfig(**_TOY, num_layers=4, time_embed_hidden_dim=16, time_embed_dim=16), (2, 3, 4), 5


@dataclass(frozen=True)
class Split:
    sp_size: int = 1
    tp_size: int = 1
    sharded: bool = False
    attention: str = "dense"

    @classmethod
    def of(cls, ranks: int) -> list["Split"]:
        mixed = [cls(ranks // 2, 2)] if ranks > 2 else []
        return [cls(1, ranks), *mixed, cls(ranks), cls(ranks, attention="sage"), cls(ranks, sharded=True)]

    def __str__(self) -> str:
        words = [f"{name} {size}" for name in ("sp_size", "tp_size") if (size := getattr(self, name)) > 1]
        return ", ".join([*words, *["sharded"] * self.sharded, *["8-bit attention"] * (self.attention == "sage")])


def _random(like: torch.Tensor, name: str, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    gain, spread = like.ndim == 1 and not name.endswith("bias"), (3 * like.shape[-1]) ** -0.5
    return torch.empty(like.shape, dtype=dtype, device=device).normal_(gain, spread)


def random_dit(ranks: ParallelDims, sharded: bool, runtime: Runtime) -> h3.MiniMaxDiT:
    """This rank's part, as a pipeline would hold it. AdaLN's weights are drawn when they are asked for."""
    with torch.device("meta"):
        part = Weights("transformer", dit := h3.MiniMaxDiT(CONFIG), float32=h3.FLOAT32, on_demand=h3.ON_DEMAND)
    if ranks.tp_size > 1:
        part.split(ranks.tensor)
    later, blocks = part.left_in_files(), part.named_blocks()
    shard = Shard(ranks.shard_mesh(), runtime.dtype, dit.blocks[0]) if sharded else None
    for prefix, module in (*blocks.items(), ("", dit)):
        for name, x in list(module.named_parameters(prefix)):
            if x.is_meta and name not in later:
                owner, _, attribute = name.rpartition(".")
                value = _random(x, name, part.dtype_of(name, runtime), runtime.device)
                setattr(dit.get_submodule(owner), attribute, torch.nn.Parameter(value, False))
        if shard and prefix:
            shard.apply(module, prefix)
    if shard:
        shard.finish(dit)
    dtypes = {name: part.dtype_of(name, runtime) for name in later}
    dit.read = lambda name: _random(later[name], name, dtypes[name], runtime.device)
    fuse(part.finished(), runtime.device.type == "cuda")
    return dit


def forward(dit: h3.MiniMaxDiT, grid: tuple[int, int, int], split: Split, ranks: ParallelDims) -> Callable[[], Any]:
    runtime, backend = Runtime.choose(), make_backend(split.attention)
    shapes = {"video": (1, CONFIG.in_channels, grid[0], 2 * grid[1], 2 * grid[2])}
    shapes["audio"] = 1, 2, SOUND, CONFIG.audio_in_channels
    x = ByStream(shapes).map(partial(torch.randn, device=runtime.device))
    layout = lay_out(grid, SOUND, torch.zeros(TEXT_TOKENS, dtype=torch.bool), [])
    sizes = CONFIG.num_layers, CONFIG.num_attention_heads, CONFIG.attention_head_dim
    geometry = Geometry(grid, *sizes, 0, sum(layout.segments), layout.segments)
    attention = Attention(backend, backend.plan(Case(geometry, runtime.device, runtime.dtype)), ranks=ranks.tokens)
    context = dit.context(torch.randn(1, TEXT_TOKENS, CONFIG.text_dim, device=runtime.device), [], layout, attention)
    return partial(dit, x, SIGMAS, context, attention)


@torch.no_grad()
def run(split: Split, ready: Callable[[], object] = lambda: None) -> dict[str, float]:
    """One forward's seconds, after one of the first few blocks, and the GiB of the weights and at the peak."""
    runtime = Runtime.choose()
    ranks = ParallelDims(sp_size=split.sp_size, tp_size=split.tp_size, device_type=runtime.device.type)
    dit, on_gpu = random_dit(ranks, split.sharded, runtime), runtime.device.type == "cuda"
    weights = sum(getattr(x, "_local_tensor", x).nbytes for x in dit.parameters() if not x.is_meta)
    work = forward(dit, GRID, split, ranks)
    attention = work.args[-1]
    attention.skipped_layers = () if split.sharded else range(2, CONFIG.num_layers)  # FSDP learns the blocks' order.
    work()
    attention.skipped_layers = ()
    runtime.synchronize()
    ready()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    work()
    runtime.synchronize()
    peak = torch.cuda.max_memory_allocated() if on_gpu else 0
    return {"seconds": time.perf_counter() - start, "weights": weights / GIB, "peak": peak / GIB}


def _on_ranks(split: Split, file: Path) -> dict[str, float] | None:
    launch = ["--nproc-per-node", split.sp_size * split.tp_size, "--rdzv-backend", "c10d", "--rdzv-endpoint"]
    launch += ["127.0.0.1:0", "--local-addr", "127.0.0.1", "-m", "benchmarks.scaling", json.dumps(vars(split)), file]
    file.unlink(missing_ok=True)
    ended = subprocess.run([sys.executable, "-m", "torch.distributed.run", *map(str, launch)], check=False)
    if not file.exists():
        ended.check_returncode()
    return json.loads(file.read_text())


def measure(bench: Bench) -> Iterator[Row]:
    """Splits that do not fit the cards are left out. The peer is one card, if that holds the DiT."""
    cards, file = torch.cuda.device_count() or 2, bench.scratch / "scaling.json"
    if cards == 1:
        print("scaling needs two cards or more; `one_rank` measures a rank's own work on one")
        return
    alone = _on_ranks(Split(), file)
    for ranks in (count for count in (2, 4, 8) if count <= cards):
        for split in Split.of(ranks):
            if figures := _on_ranks(split, file):
                yield Row(f"{ranks} cards, {split}: forward", "s", figures["seconds"], alone and alone["seconds"])
                yield Row(f"{ranks} cards, {split}: peak memory", "GiB", figures["peak"], alone and alone["peak"])


if __name__ == "__main__":
    world, file = join(), Path(sys.argv[2])
    try:
        found = run(Split(**json.loads(sys.argv[1])), lambda: world.collect(None))
    except torch.OutOfMemoryError:
        file.write_text("null")
        sys.exit(f"{sys.argv[1]} does not fit")  # The launcher then ends the ranks that wait for this one.
    if world.first:
        file.write_text(json.dumps(found))
