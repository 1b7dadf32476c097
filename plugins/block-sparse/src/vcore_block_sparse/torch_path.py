"""Block-sparse attention in plain PyTorch, for any device, head size and precision. It gathers the visible tiles."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from vcore_block_sparse.tiling import Tiling

_GATHERED_ELEMENTS = 1 << 22


def _some_rows(q: Tensor, k: Tensor, v: Tensor, real: Tensor, rows: Tensor, columns: Tensor, scale: float) -> Tensor:
    keys, values = (x.index_select(0, columns.flatten()).view(len(rows), 1, -1, x.shape[-1]) for x in (k, v))
    visible = real[columns % len(real)].view(len(rows), 1, 1, -1)
    return F.scaled_dot_product_attention(q.index_select(0, rows)[:, None], keys, values, visible, scale=scale)[:, 0]


# Its shapes depend on the mask's values, which no compiled graph can follow.
@torch.compiler.disable
def attend(q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, mask: Tensor, scale: float) -> Tensor:
    (batch, _, heads, dim), tiles, size = q.shape, tiling.tiles, tiling.sizes[1]
    # Every tile is filled up to one size with repeats of its last token, which `real` hides.
    slots = tiling.starts[:-1, None] + torch.arange(size, device=q.device)
    real = slots < tiling.starts[1:, None]
    slots = slots.minimum(tiling.starts[1:, None] - 1)
    q, k, v = (x.transpose(1, 2)[:, :, slots].flatten(0, 2) for x in (q, k, v))

    mask = mask.expand(batch, heads, tiles, tiles).flatten(0, 2)
    counts, results, done = mask.sum(1), [], []
    # Rows that see equally many tiles make one batch, so none pays for a denser one.
    for count in counts.unique().tolist():
        for rows in (counts == count).nonzero()[:, 0].split(max(_GATHERED_ELEMENTS // max(count * size * dim, 1), 1)):
            columns = mask[rows].nonzero()[:, 1].view(len(rows), count) + (rows - rows % tiles)[:, None]
            if count == 0:
                results.append(q[rows] * 0)
            elif torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)):
                # Keeping every gathered key for the backward pass would undo the saving in memory.
                results.append(checkpoint(_some_rows, q, k, v, real, rows, columns, scale, use_reentrant=False))
            else:
                results.append(_some_rows(q, k, v, real, rows, columns, scale))
            done.append(rows)
    out = torch.cat(results)[torch.cat(done).argsort()].view(batch, heads, tiles * size, dim)
    return out.transpose(1, 2)[:, real.flatten()]
