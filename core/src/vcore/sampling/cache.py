"""The step-cache interface: skipping a DiT's blocks while they would add much the same as last time."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from vcore.attention import CachedPass
from vcore.latents import VIDEO, Latents
from vcore.options import Configurable
from vcore.parallel.groups import ALONE, Group


class StepCache(Configurable, ABC):
    """It keeps nothing about a request on itself."""

    copies = 5
    """For placement: how many float32 copies of the tokens it keeps over two branches, and needs while it works."""

    @classmethod
    def configure(
        cls, given: Mapping[str, Any], published: Sequence[Mapping[str, Any]], signals: Sequence[str]
    ) -> Self:
        """From the user's options, those that the checkpoint or its preset has for it, and the model's signals."""
        return cls(cls.options_type.parse({**(published[0] if published else {}), **given}, "cache"))

    @abstractmethod
    def start(self, steps: int, ranks: Group) -> CachedPass:
        """A function of (blocks, x, signals, step) for one request, branch and expert: `x` after the blocks.

        `x` is this rank's tokens, as a tensor or by stream. `vcore.attention.run_blocks` runs some or all of the
        blocks. They run in order, each on the result of the one before, and all `ranks` must run the same ones.
        """


def relative_change(new: Tensor | Latents, old: Tensor | Latents, ranks: Group = ALONE) -> float:
    """The L1 change of the video's tokens on all ranks, so that they decide alike. This waits for the device."""
    now, before = ((x if isinstance(x, Tensor) else x[VIDEO]).float() for x in (new, old))
    change, size = ranks.add_up(torch.stack([(now - before).abs().sum(), before.abs().sum()]))
    return float(change / size)
