"""8-bit attention, quantising included: dense beside cuDNN and `sageattention`, and sparse beside our bfloat16."""

from collections.abc import Iterator
from functools import partial

import torch

from benchmarks import sta, vsa
from benchmarks.harness import Bench, Row, race, relative_error
from tests.block_sparse.hard_cases import CASES
from vcore.attention import QKNorm
from vcore.dense import dense_attention
from vcore.layers import HeadNorm, fuse
from vcore_attn_vsa.attention import TILE, attend_in_int8, attend_in_tile_order, tiles_kept
from vcore_block_sparse import block_sparse_attention, tile_video
from vcore_block_sparse.int8 import dense_int8, quantised

DENSE = [(32760, 12), (75600, 40)]
LONG, QUERIES = 200_000, 2048
# The clock follows the power drawn a tenth of a second late, so a short turn would run at its rival's clock.
SPARSE_REPEATS = 30


def inputs(count: int, tokens: int, heads: int) -> list[torch.Tensor]:
    torch.manual_seed(0)
    return list(torch.randn(count, 1, tokens, heads, 128, device="cuda", dtype=torch.bfloat16))


def wan_norm(tokens: int, heads: int) -> QKNorm:
    layer, angles = HeadNorm(heads, 128, 1e-6).cuda().bfloat16(), torch.randn(tokens, 64, device="cuda")
    fuse(layer)
    return QKNorm(layer, layer, torch.stack([angles.cos(), angles.sin()], -1))


def peer(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    from sageattention import sageattn

    return sageattn(q, k, v, tensor_layout="NHD")


def dense() -> Iterator[Row]:
    for tokens, heads in DENSE:
        qkv, name = inputs(3, tokens, heads), f"Dense, {tokens:,} tokens, {heads} heads"
        paths = dense_int8, partial(dense_attention, kernel="torch"), dense_attention
        paths += partial(dense_int8, kernel="triton"), peer
        times = race(*(partial(path, *qkv) for path in paths), rounds=3, repeats=10 if heads == 12 else 1)
        ours, cudnn, exact, triton, sage = (1e3 * seconds for seconds in times)
        yield Row(f"{name}, beside cuDNN", "ms", ours, cudnn, target=1.4)
        yield Row(f"{name}, beside our bfloat16", "ms", ours, exact)
        yield Row(f"{name}, Triton path, beside sageattention", "ms", triton, sage, target=1.1)


def vsa_layers(grid: tuple[int, int, int], heads: int, sparsity: float) -> list[float]:
    tiling = tile_video(grid, TILE, torch.device("cuda:0"))
    (q, k, v, gate), norm = inputs(4, tiling.video_tokens, heads), wan_norm(tiling.video_tokens, heads)
    rest = v, gate, tiling, tiles_kept(tiling, sparsity, "tiles")
    return race(
        lambda: attend_in_int8(q, k, *rest, norm, "auto"),
        lambda: attend_in_tile_order(*norm(q, k), *rest, None, "auto"),
        rounds=3,
        repeats=SPARSE_REPEATS * (4 if heads == 12 else 1),
    )


def sta_layers(grid: tuple[int, int, int], text: int) -> list[float]:
    tiling = tile_video(grid, sta.TILE, torch.device("cuda:0"), text)
    qkv, mask = inputs(3, len(tiling.order), sta.HEADS), sta.mask_of(tiling)
    layers = lambda: quantised(*qkv, tiling).attend(mask), lambda: block_sparse_attention(*qkv, tiling, mask)
    return race(*layers, rounds=3, repeats=SPARSE_REPEATS)


def errors() -> Iterator[Row]:
    for name, change in CASES.items():
        q, k, v = inputs(3, LONG, 2)
        change(q, k, v)
        q = q[:, :QUERIES].contiguous()
        exact = dense_attention(q.float(), k.float(), v.float())
        ours, theirs = (100 * relative_error(attend(q, k.clone(), v), exact) for attend in (dense_int8, peer))
        goal = {"limit": 4} if name == "Gaussian" else {"target": 1}
        yield Row(f"Error at {LONG:,} keys, {name}, beside sageattention", "%", ours, theirs, **goal)


def measure(bench: Bench) -> Iterator[Row]:
    yield from dense()
    for grid, heads, sparsity in vsa.CASES:
        name = f"VSA with Wan's norm, {' x '.join(map(str, grid))}, {heads} heads, {sparsity}, beside our bfloat16"
        yield Row(name, "ms", *(1e3 * seconds for seconds in vsa_layers(grid, heads, sparsity)), target=1.3)
    for name, grid, text, _ in sta.CASES:
        name = f"STA, {name}'s canvas, beside our bfloat16"
        yield Row(name, "ms", *(1e3 * seconds for seconds in sta_layers(grid, text)), target=1.3)
    yield from errors()
