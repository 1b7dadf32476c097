"""VSA as an attention backend. It owns each layer's gate."""

from dataclasses import dataclass
from typing import cast

import pydantic
import torch
from torch import Tensor, nn

from vcore.attention import AttentionBackend, Call, Case, Plan
from vcore.options import Options
from vcore_attn_vsa.attention import TILE, Budget, attend_in_tile_order, tiles_kept
from vcore_block_sparse import KernelChoice, Tiling, kernel_name, obstacle, tile_video


class VSAOptions(Options):
    sparsity: float = pydantic.Field(0.8, ge=0, le=1)
    budget: Budget = "tiles"
    kernel: KernelChoice = "auto"


@dataclass(frozen=True)
class VSAPlan(Plan):
    tiling: Tiling


class Gate(nn.Module):
    """Zero when new, so that a dense model starts with the fine branch alone."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.to_gate_compress = nn.Linear(width, width)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.to_gate_compress(hidden)


class VSA(AttentionBackend):
    options_type = VSAOptions
    options: VSAOptions
    reads_hidden = False
    without_weights = "this checkpoint was not trained for VSA: its gates are taken as zero, and quality will suffer"

    def unsupported(self, case: Case) -> str | None:
        return obstacle(case, TILE, self.options.kernel)

    def kernel(self, case: Case) -> str:
        return kernel_name(case, self.options.kernel)

    def plan(self, case: Case) -> VSAPlan:
        tiling = tile_video(case.geometry.grid, TILE, case.device, case.geometry.text_length)
        return VSAPlan(case, tiling.order[: tiling.video_tokens], tiling)

    def layer_weights(self, heads: int, head_dim: int) -> nn.Module:
        return Gate(heads * head_dim)

    def warm_up(self, heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        x = torch.zeros(1, 64, heads, head_dim, device=device, dtype=dtype)
        attend_in_tile_order(x, x, x, x, tile_video(TILE, TILE, device), 1, None, self.options.kernel)

    def per_token(self, hidden: Tensor, weights: nn.Module) -> Tensor:
        return weights(hidden)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        tiling, options, gate = cast(VSAPlan, call.plan).tiling, self.options, call.per_token
        if gate is None and call.weights is not None:  # A backend that wraps this one may not pass `per_token` on.
            gate = call.weights(call.hidden).unflatten(-1, (-1, q.shape[-1])).narrow(2, call.head_offset, q.shape[2])
        kept = tiles_kept(tiling, options.sparsity, options.budget)
        return attend_in_tile_order(q, k, v, gate, tiling, kept, None, options.kernel, with_coarse=gate is not None)
