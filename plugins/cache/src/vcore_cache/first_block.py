"""The first-block cache: run the first block, and skip the rest if it added much the same as when they last ran."""

from collections.abc import Mapping
from typing import Any

from pydantic import Field
from torch import Tensor

from vcore.attention import Blocks, CachedPass, run_blocks
from vcore.errors import VcoreError
from vcore.options import Options
from vcore.parallel.groups import Group
from vcore.sampling import StepCache, relative_change


class FirstBlockOptions(Options):
    """`threshold` is the relative change in the first block's residual above which all blocks run."""

    threshold: float = Field(0.05, ge=0)


class FirstBlock(StepCache):
    options_type = FirstBlockOptions
    options: FirstBlockOptions
    copies = 7

    def start(self, steps: int, ranks: Group) -> CachedPass:
        residuals: dict[str, Any] = {}

        def cached(blocks: Blocks, x: Any, signals: Mapping[str, Tensor], step: int) -> Any:
            if len(blocks) < 2:
                raise VcoreError("the first-block cache needs a DiT that lists two or more blocks to `through`")
            after_first = blocks[0](x)
            added = after_first - x
            if residuals and relative_change(added, residuals["first"], ranks) <= self.options.threshold:
                return after_first + residuals["rest"]
            out = run_blocks(blocks[1:], after_first)
            residuals.update(first=added, rest=out - after_first)
            return out

        return cached
