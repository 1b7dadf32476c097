"""From tokens to one vector a tile, and from scores between tiles to a mask."""

import torch
from torch import Tensor

from vcore_block_sparse import ops
from vcore_block_sparse.tiling import Tiling


def pool_tiles(x: Tensor, tiling: Tiling, kernel: str) -> Tensor:
    """The mean of each tile: [batch, tokens, heads, head_dim] in tile order to [batch, tiles, heads, head_dim].

    `kernel` is a result of `choose_kernel`.
    """
    if kernel != "torch":
        return ops.pool(x, tiling.starts, tiling.tile_of_token, True)
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    sums = wide.new_zeros(len(x), tiling.tiles, *x.shape[2:]).index_add(1, tiling.tile_of_token, wide)
    return (sums / tiling.starts.diff()[:, None, None]).to(x.dtype)


def top_tiles(scores: Tensor, count: int, kernel: str) -> Tensor:
    """True for the `count` highest scores in the last dimension. Of equal ones, the earliest win."""
    scores = scores.detach()
    if kernel != "torch":
        return ops.top(scores, count)
    best = scores.argsort(dim=-1, descending=True, stable=True)[..., :count]
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(-1, best, True)
