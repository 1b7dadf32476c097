"""STA as an attention backend."""

import logging
import math
import re
from collections.abc import Sized
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Self, cast

import pydantic
import torch
from torch import Tensor

from vcore.attention import AttentionBackend, Call, Case, Plan
from vcore.dense import Dense, DenseOptions
from vcore.errors import VcoreError
from vcore.files import user_path
from vcore.options import Options
from vcore_attn_sta.attention import TILE, Window, attend_in_tile_order, spans
from vcore_attn_sta.strategy import Strategy
from vcore_block_sparse import KernelChoice, Tiling, kernel_name, obstacle, tile_video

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

    def __init__(self, options: Options | None = None) -> None:
        super().__init__(options)
        path, tile = self.options.strategy, self.options.tile
        self._strategy = None if path is None else Strategy.read(user_path(path))
        own_tile = self._strategy and self._strategy.tile
        if tile and own_tile and tile != own_tile:
            raise VcoreError(f"{path} is for the tile {own_tile}, not {tile}")
        self.tile: Window = own_tile or tile or TILE
        self._dense = Dense(DenseOptions(kernel="auto" if self.options.kernel in ("auto", "hopper") else "torch"))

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
        return obstacle(case, self.tile, self.options.kernel)

    def kernel(self, case: Case) -> str:
        return kernel_name(case, self.options.kernel)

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
        x = torch.zeros(1, math.prod(self.tile), 1, head_dim, device=device, dtype=dtype)
        attend_in_tile_order(x, x, x, tile_video(self.tile, self.tile, device), [(1, 1, 1)], None, self.options.kernel)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, call: Call) -> Tensor:
        plan = cast(STAPlan, call.plan)
        whole = plan.tiling.tile_grid
        windows = plan.strategy.windows[call.step][call.layer][call.head_offset : call.head_offset + q.shape[2]]
        if all(spans(window, whole) == whole for window in set(windows)):
            return self._dense.attend(q, k, v, call)
        return attend_in_tile_order(q, k, v, plan.tiling, windows, None, self.options.kernel)
