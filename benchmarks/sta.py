"""STA with the window 3, 3, 3 on the three canvases that fastvideo-kernel knows. Both get tokens in tile order."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

import torch
import triton

from benchmarks.harness import Bench, Row, race
from benchmarks.sparse_error import error_row
from vcore_attn_sta.attention import TILE, head_masks
from vcore_block_sparse import Tiling, block_sparse_attention, tile_video

CASES = [
    ("Wan", (18, 48, 80), 0, 1.05),
    ("Step-Video", (36, 48, 48), 0, 1.05),
    ("HunyuanVideo", (30, 48, 80), 256, 1.35),
]
HEADS = 24
WINDOWS = [(3, 3, 3)] * HEADS


def mask_of(tiling: Tiling) -> torch.Tensor:
    return head_masks(WINDOWS, tiling.tile_grid, tiling.visible_tiles, tiling.tiles, tiling.order.device)


def ours(inputs: list[torch.Tensor], tiling: Tiling) -> torch.Tensor:
    return block_sparse_attention(*inputs, tiling, mask_of(tiling))


def compile_together(tuner: Any, call: Callable[[], object]) -> None:
    """Compile an autotuner's configurations on all cores. It would take them one by one, for minutes."""

    def compile_all(*arguments: Any, grid: Any, warmup: bool, **keywords: Any) -> None:
        for config in tuner.configs:
            tuner.fn.warmup(*arguments, grid=grid, **keywords, **config.all_kwargs())

    with ThreadPoolExecutor() as pool, triton.AsyncCompileMode(pool), mock.patch.object(tuner, "run", compile_all):
        call()


def measure(bench: Bench) -> Iterator[Row]:
    from fastvideo_kernel import sliding_tile_attention
    from fastvideo_kernel.triton_kernels import st_attn_triton

    for name, grid, text, target in CASES:
        torch.manual_seed(0)
        tiling = tile_video(grid, TILE, torch.device("cuda:0"), text)
        inputs = list(torch.randn(3, 1, len(tiling.order), HEADS, 128, device="cuda", dtype=torch.bfloat16))
        theirs = *(x.transpose(1, 2).contiguous() for x in inputs), WINDOWS, text, text > 0, "x".join(map(str, grid))
        peers = partial(sliding_tile_attention, *theirs), partial(st_attn_triton.sliding_tile_attention_triton, *theirs)
        if grid == CASES[0][1]:  # The peer tunes once, on the first canvas that it meets.
            compile_together(st_attn_triton.triton_sta_kernel, peers[1])
        seconds = race(partial(ours, inputs, tiling), *peers, repeats=4)
        yield Row(f"Forward, {name}'s canvas", "ms", 1e3 * seconds[0], 1e3 * min(seconds[1:]), target=target)
        yield error_row(name, ours(inputs, tiling), inputs, tiling, mask_of(tiling))
