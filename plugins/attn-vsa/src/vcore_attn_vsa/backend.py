"""VSA as an attention backend. It owns each layer's gate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, cast

import pydantic
import torch
from torch import Tensor, nn

from vcore.attention import AttentionBackend, Call, Case, Plan, QKNorm
from vcore.options import Options
from vcore.parallel.tensor import Colwise, Features, Heads, TensorPlan
from vcore.runtime import Runtime
from vcore_attn_vsa.attention import TILE, Budget, attend_in_int8, attend_in_tile_order, tiles_kept
from vcore_block_sparse import KernelChoice, Tiling, kernel_name, obstacle, tile_video
from vcore_block_sparse.int8 import Precision, fast_options, int8_kernel, int8_obstacle


class VSAOptions(Options):
    """A model's preset sets `gate_width` and `gate_bias` unless its gates are square and have a bias, as Wan's do."""

    sparsity: float = pydantic.Field(0.8, ge=0, le=1)
    budget: Budget = "tiles"
    kernel: KernelChoice = "auto"
    precision: Precision = "exact"
    gate_width: pydantic.PositiveInt | None = None
    gate_bias: bool | None = None


@dataclass(frozen=True)
class VSAPlan(Plan):
    tiling: Tiling


class Gate(nn.Module):
    """Zero when new, so that a dense model starts with the fine branch alone."""

    def __init__(self, width: int, heads: int, head_dim: int, bias: bool) -> None:
        super().__init__()
        self.heads, self.first_head = heads, 0
        self.to_gate_compress = nn.Linear(width, heads * head_dim, bias)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def tensor_plan(self) -> TensorPlan:
        heads = Features(self.to_gate_compress.out_features, self.heads)
        return {"": Heads(heads), "to_gate_compress": Colwise(heads)}

    def forward(self, hidden: Tensor) -> Tensor:
        return self.to_gate_compress(hidden)


class VSA(AttentionBackend):
    options_type = VSAOptions
    options: VSAOptions
    reads_hidden = False
    in_rounds = True
    without_weights = "this checkpoint was not trained for VSA: its gates are taken as zero, and quality will suffer"

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        return fast_options(runtime)

    @property
    def in_8_bits(self) -> bool:
        return self.options.precision == "int8"

    def unsupported(self, case: Case) -> str | None:
        why = int8_obstacle(case, self.options.kernel) if self.options.precision == "int8" else None
        return why or obstacle(case, TILE, self.options.kernel)

    def kernel(self, case: Case) -> str:
        return (int8_kernel if self.options.precision == "int8" else kernel_name)(case, self.options.kernel)

    def plan(self, case: Case) -> VSAPlan:
        geometry = case.geometry
        tiling = tile_video(geometry.grid, TILE, case.device, geometry.text_length, segments=geometry.segments)
        return VSAPlan(case, tiling.order[: tiling.video_tokens], tiling)

    def layer_weights(self, heads: int, head_dim: int) -> nn.Module:
        return Gate(self.options.gate_width or heads * head_dim, heads, head_dim, self.options.gate_bias is not False)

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
            first = call.head_offset - cast(Gate, call.weights).first_head
            gate = call.weights(call.hidden).unflatten(-1, (-1, q.shape[-1])).narrow(2, first, q.shape[2])
        plan = cast(VSAPlan, call.plan)
        return self._in_tiles(q, k, v, gate, plan.tiling, norm, bool(plan.case.geometry.segments))

    def _in_tiles(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        gate: Tensor | None,
        tiling: Tiling,
        norm: QKNorm | None,
        packed: bool = False,
    ) -> Tensor:
        options = self.options
        kept = tiles_kept(tiling, options.sparsity, options.budget)
        if options.precision == "int8":
            return attend_in_int8(q, k, v, gate, tiling, kept, norm, options.kernel, packed)
        q, k = norm(q, k) if norm else (q, k)
        return attend_in_tile_order(q, k, v, gate, tiling, kept, None, options.kernel, gate is not None, packed)
