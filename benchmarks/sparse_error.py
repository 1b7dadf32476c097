"""The error of a sparse kernel at full size, beside that of PyTorch's bfloat16 attention under the same mask."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F

from benchmarks.harness import Row, relative_error
from vcore_block_sparse import Tiling


def error_row(name: str, out: torch.Tensor, inputs: Sequence[torch.Tensor], tiling: Tiling, mask: torch.Tensor) -> Row:
    """On 2,048 queries spread evenly over the tokens, in every head, against all keys."""
    rows, tile_of = torch.linspace(0, out.shape[1] - 1, 2048, device=out.device).long(), tiling.tile_of_token

    def dense(dtype: torch.dtype) -> torch.Tensor:
        heads = []
        for head in range(out.shape[2]):
            q, k, v = (x[:, None, :, head].to(dtype) for x in inputs)
            visible = mask[0, head % mask.shape[1]][tile_of[rows]][:, tile_of]
            heads.append(F.scaled_dot_product_attention(q[:, :, rows], k, v, visible)[:, 0])
        return torch.stack(heads, 2)

    exact = dense(torch.float32)
    errors = relative_error(out[:, rows], exact), relative_error(dense(torch.bfloat16), exact)
    return Row(f"Error against float32, beside PyTorch's bfloat16, {name}", "", *errors, target=0.5)
