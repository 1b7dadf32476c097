"""A VSA layer beside fastvideo-kernel's, and its error at full size."""

import os
from collections.abc import Callable, Iterator
from functools import partial

import torch

from benchmarks.harness import Bench, Row, race
from benchmarks.sparse_error import error_row
from vcore_attn_vsa.attention import TILE, attend_in_tile_order, select, tiles_kept
from vcore_block_sparse import block_sparse_attention, pool_tiles, tile_video

CASES = [((21, 30, 52), 12, 0.8), ((20, 48, 80), 40, 0.9)]
Layer = Callable[..., torch.Tensor]


def peer_layer(grid: tuple[int, int, int], kept: int, triton: bool) -> Layer:
    """The peer's operator with what its models do around it: pad into tiles, transpose, and undo both."""
    from fastvideo_kernel import build_vsa_metadata, video_sparse_attn

    layout = build_vsa_metadata(grid)
    counts, slots, order = (layout[key] for key in ("variable_block_sizes", "non_pad_index", "tile_partition_indices"))
    back, buffers = slots[layout["reverse_tile_partition_indices"]], {}

    def padded(name: int, x: torch.Tensor) -> torch.Tensor:
        # Like the peer, inference reuses its buffers.
        buffer = None if x.requires_grad else buffers.get(name)
        buffer = x.new_zeros(1, 64 * len(counts), *x.shape[2:]) if buffer is None else buffer
        buffer[:, slots] = x[:, order]
        buffers[name] = None if x.requires_grad else buffer
        return buffer.transpose(1, 2)

    def layer(*inputs: torch.Tensor) -> torch.Tensor:
        os.environ["FASTVIDEO_VSA_TRITON"] = str(int(triton))
        q, k, v, gate = map(padded, range(4), inputs)
        out = video_sparse_attn(q.contiguous(), k.contiguous(), v.contiguous(), counts, counts, kept, TILE, gate)
        return out.transpose(1, 2)[:, back]

    return layer


def forward_and_backward(layer: Layer, inputs: list[torch.Tensor]) -> None:
    with torch.enable_grad():
        leaves = [x.detach().requires_grad_() for x in inputs]
        torch.autograd.grad(layer(*leaves), leaves, inputs[0])


def measure(bench: Bench) -> Iterator[Row]:
    for grid, heads, sparsity in CASES:
        torch.manual_seed(0)
        tiling = tile_video(grid, TILE, torch.device("cuda:0"))
        kept, name = tiles_kept(tiling, sparsity, "tiles"), f"{' x '.join(map(str, grid))}, {heads} heads, {sparsity}"
        raster = list(torch.randn(4, 1, tiling.video_tokens, heads, 128, device="cuda", dtype=torch.bfloat16))
        tiled = [x[:, tiling.order] for x in raster]  # A model reorders once, before its first block.
        ours = partial(attend_in_tile_order, tiling=tiling, kept=kept, scale=None, kernel="auto")
        layers = [(ours, tiled), (peer_layer(grid, kept, False), raster), (peer_layer(grid, kept, True), raster)]

        # Calls follow one another without a wait, as a model's layers do.
        seconds = race(*(partial(layer, *inputs) for layer, inputs in layers), rounds=3, repeats=10)
        yield Row(f"Forward, {name}", "ms", 1e3 * seconds[0], 1e3 * min(seconds[1:]), target=1.75)
        seconds = race(*(partial(forward_and_backward, layer, inputs) for layer, inputs in layers), rounds=3, repeats=2)
        yield Row(f"Forward and backward, {name}", "ms", 1e3 * seconds[0], 1e3 * min(seconds[1:]), target=1.3)

        mask = select(*(pool_tiles(x, tiling, "triton").transpose(1, 2) for x in tiled[:2]), tiling, kept, "triton")
        yield error_row(name, block_sparse_attention(*tiled[:3], tiling, mask), tiled[:3], tiling, mask)
