"""STA as an attention backend."""

import logging
import math
import re
from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, cast

import pydantic
import torch
from torch import Tensor

from vcore.attention import AttentionBackend, Call, Case, Plan, QKNorm
from vcore.dense import Dense, DenseOptions
from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.options import Options
from vcore.runtime import Runtime
from vcore_attn_sta.attention import TILE, Window, attend_in_tile_order, head_masks, spans
from vcore_attn_sta.strategy import Strategy
from vcore_block_sparse import KernelChoice, Tiling, kernel_name, obstacle, tile_video
from vcore_block_sparse.int8 import Precision, dense_int8, fast_options, int8_kernel, int8_obstacle, quantised

log = logging.getLogger("vcore")

DEFAULT_WINDOW = (3, 5, 5)


def _split(value: Any) -> Any:
    sizes = re.split(r"\s*[,x]\s*", value.strip(" ()[]")) if isinstance(value, str) else value
    if not isinstance(sizes, Sized) or len(sizes) != 3:
        raise ValueError("takes time, height and width, as in 3,5,5")
    return sizes


_Size = pydantic.PositiveInt
Sizes = Annotated[tuple[_Size, _Size, _Size], pydantic.BeforeValidator(_split)]
"""Time, height and width, also as the text 3,5,5."""


def default_dense_steps(steps: int) -> int:
    """Early steps lay out the scene, which needs the whole canvas. Upstream keeps 15 of 50."""
    return math.ceil(steps * 3 / 10)


class STAOptions(Options):
    """Either a `strategy` file, or one `window` for all heads after `dense_steps` of dense attention."""

    strategy: Path | None = None
    window: Sizes | None = None
    dense_steps: int | None = pydantic.Field(None, ge=0)
    tile: Sizes | None = None
    kernel: KernelChoice = "auto"
    precision: Precision = "exact"

    @pydantic.model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.strategy and (self.window or self.dense_steps is not None):
            raise ValueError("a strategy file sets every window, so leave out window and dense_steps")
        return self


@dataclass(frozen=True)
class STAPlan(Plan):
    tiling: Tiling
    strategy: Strategy


class STA(AttentionBackend):
    options_type = STAOptions
    options: STAOptions
    reads_hidden = False
    in_rounds = True

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        path, tile = self.options.strategy, self.options.tile
        self._strategy = None if path is None else Strategy.read(user_path(path))
        own_tile = self._strategy and self._strategy.tile
        if tile and own_tile and tile != own_tile:
            raise VcoreError(f"{path} is for the tile {own_tile}, not {tile}")
        self.tile: Window = own_tile or tile or TILE
        self._dense = Dense(DenseOptions(kernel="auto" if self.options.kernel in ("auto", "hopper") else "torch"))

    @classmethod
    def fast(cls, runtime: Runtime) -> Mapping[str, Any] | None:
        return fast_options(runtime)

    @property
    def in_8_bits(self) -> bool:
        return self.options.precision == "int8"

    def for_training(self) -> "STA":
        """No step stays dense, in training or in the export."""
        options = self.options
        if options.dense_steps:
            raise VcoreError("training uses STA's windows at every noise level, so leave out attention.dense_steps")
        if self._strategy and (steps := len(self._strategy.windows)) > 1:
            raise VcoreError(
                f"training uses the same windows at every noise level, and {options.strategy} has {steps} steps. "
                "Calibrate with --steps 1 --skip-time-steps 0, or set attention.window"
            )
        uniform = {} if self._strategy else {"window": options.window or DEFAULT_WINDOW, "dense_steps": 0}
        return type(self)(options.model_copy(update={"tile": self.tile, **uniform}))

    def unsupported(self, case: Case) -> str | None:
        if self._strategy and (why := self._strategy.misfit(case, self.tile)):
            return f"the strategy {self.options.strategy} {why}"
        why = int8_obstacle(case, self.options.kernel) if self.options.precision == "int8" else None
        return why or obstacle(case, self.tile, self.options.kernel)

    def kernel(self, case: Case) -> str:
        return (int8_kernel if self.options.precision == "int8" else kernel_name)(case, self.options.kernel)

    def _uniform(self, case: Case, whole: Window) -> Strategy:
        geometry, options = case.geometry, self.options
        dense = default_dense_steps(case.steps) if options.dense_steps is None else options.dense_steps
        windows = [whole if step < dense else options.window or DEFAULT_WINDOW for step in range(case.steps)]
        return Strategy([[(window,) * geometry.heads] * geometry.layers for window in windows])

    def plan(self, case: Case) -> STAPlan:
        tiling = tile_video(case.geometry.grid, self.tile, case.device, case.geometry.text_length)
        strategy = self._strategy.for_steps(case.steps) if self._strategy else self._uniform(case, tiling.tile_grid)
        if not any(strategy.sparsity(tiling.tile_grid)):
            one_step = case.steps == 1 and not self._strategy and self.options.dense_steps != 0
            advice = ". With one step, set attention.dense_steps=0" if one_step else ""
            log.warning(f"STA saves nothing here: at every step its windows cover all {tiling.tile_grid} tiles{advice}")
        return STAPlan(case, tiling.order[: tiling.video_tokens], tiling, strategy)

    def warm_up(self, heads: int, head_dim: int, device: torch.device, dtype: torch.dtype) -> None:
        self._dense.warm_up(heads, head_dim, device, dtype)
        x = torch.zeros(1, math.prod(self.tile), heads, head_dim, device=device, dtype=dtype)
        self._in_windows(x, x, x, tile_video(self.tile, self.tile, device), [(1, 1, 1)], None)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        return self.norm_and_attend(q, k, v, None, call)

    def norm_and_attend(self, q: Tensor, k: Tensor, v: Tensor, norm: QKNorm | None, call: Call) -> Tensor:
        plan = cast(STAPlan, call.plan)
        whole = plan.tiling.tile_grid
        windows = plan.strategy.windows[call.step][call.layer][call.head_offset : call.head_offset + q.shape[2]]
        if any(spans(window, whole) != whole for window in set(windows)):
            return self._in_windows(q, k, v, plan.tiling, windows, norm)
        if self.options.precision == "int8":
            return dense_int8(q, k, v, norm, self.options.kernel)
        q, k = norm(q, k) if norm else (q, k)
        return self._dense.attend(q, k, v, call)

    def _in_windows(
        self, q: Tensor, k: Tensor, v: Tensor, tiling: Tiling, windows: Sequence[Window], norm: QKNorm | None
    ) -> Tensor:
        if self.options.precision == "int8":
            mask = head_masks(windows, tiling.tile_grid, tiling.visible_tiles, tiling.tiles, q.device)
            return quantised(q, k, v, tiling, norm, self.options.kernel).attend(mask)
        q, k = norm(q, k) if norm else (q, k)
        return attend_in_tile_order(q, k, v, tiling, windows, None, self.options.kernel)
