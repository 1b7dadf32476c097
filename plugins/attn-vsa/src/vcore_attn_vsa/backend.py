"""VSA as an attention backend. It owns each layer's gate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import pydantic
import torch
from torch import Tensor, nn

from vcore.attention import AttentionBackend, Call, Case, Plan, QKNorm
from vcore.options import Options
from vcore.runtime import Runtime
from vcore_attn_vsa.attention import TILE, Budget, attend_in_int8, attend_in_tile_order, tiles_kept
from vcore_block_sparse import KernelChoice, Tiling, kernel_name, obstacle, tile_video
from vcore_block_sparse.int8 import Precision, fast_options, int8_kernel, int8_obstacle


class VSAOptions(Options):
    sparsity: float = pydantic.Field(0.8, ge=0, le=1)
    budget: Budget = "tiles"
    kernel: KernelChoice = "auto"
    precision: Precision = "exact"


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

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        return fast_options(runtime)

    def unsupported(self, case: Case) -> str | None:
        why = int8_obstacle(case, self.options.kernel) if self.options.precision == "int8" else None
        return why or obstacle(case, TILE, self.options.kernel)

    def kernel(self, case: Case) -> str:
        return (int8_kernel if self.options.precision == "int8" else kernel_name)(case, self.options.kernel)

    def plan(self, case: Case) -> VSAPlan:
        tiling = tile_video(case.geometry.grid, TILE, case.device, case.geometry.text_length)
        return VSAPlan(case, tiling.order[: tiling.video_tokens], tiling)

    def layer_weights(self, heads: int, head_dim: int) -> nn.Module:
        return Gate(heads * head_dim)

    def warm_up(self, heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        x = torch.zeros(1, 64, heads, head_dim, device=device, dtype=dtype)
        self._in_tiles(x, x, x, x, tile_video(TILE, TILE, device), None)

    def per_token(self, hidden: Tensor, weights: nn.Module) -> Tensor:
        return weights(hidden)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        return self.norm_and_attend(q, k, v, None, call)

    def norm_and_attend(self, q: Tensor, k: Tensor, v: Tensor, norm: QKNorm | None, call: Call) -> Tensor:
        gate = call.per_token
        if gate is None and call.weights is not None:  # A backend that wraps this one may not pass `per_token` on.
            gate = call.weights(call.hidden).unflatten(-1, (-1, q.shape[-1])).narrow(2, call.head_offset, q.shape[2])
        return self._in_tiles(q, k, v, gate, cast(VSAPlan, call.plan).tiling, norm)

    def _in_tiles(
        self, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, tiling: Tiling, norm: QKNorm | None
    ) -> Tensor:
        options = self.options
        kept = tiles_kept(tiling, options.sparsity, options.budget)
        if options.precision == "int8":
            return attend_in_int8(q, k, v, gate, tiling, kept, norm, options.kernel)
        q, k = norm(q, k) if norm else (q, k)
        return attend_in_tile_order(q, k, v, gate, tiling, kept, None, options.kernel, with_coarse=gate is not None)
