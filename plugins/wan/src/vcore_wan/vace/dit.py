"""Wan's DiT with a second, shorter stack of blocks, which reads the control and adds to the first."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor, nn

from vcore.attention import Attention
from vcore_wan.dit import Block, Context, WanDiT
from vcore_wan.spec import DiTConfig


@dataclass(kw_only=True)
class ControlContext(Context):
    """`control` is [batch, vace_in_channels, frames, height, width], and `scales` has a number for each VACE block."""

    control: Tensor
    scales: Sequence[float]


class ControlBlock(Block):
    def __init__(self, config: DiTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.proj_in = nn.Linear(config.width, config.width) if layer == 0 else None
        self.proj_out = nn.Linear(config.width, config.width)

    def forward(  # type: ignore[override]
        self, x: Tensor, video: Tensor, time: Tensor, rope: Tensor, context: Context, attention: Attention
    ) -> tuple[Tensor, Tensor]:
        """The control's stream, and what it adds to the video's. The first block also reads the video's tokens."""
        x = super().forward(
            x if self.proj_in is None else video + self.proj_in(x), time, None, rope, context, attention
        )
        return x, self.proj_out(x.to(context.text.dtype))


class VaceDiT(WanDiT):
    def __init__(self, config: DiTConfig) -> None:
        super().__init__(config)
        self.vace_patch = nn.Conv3d(config.vace_in_channels, config.width, config.patch_size, config.patch_size)
        self.vace_blocks = nn.ModuleList(ControlBlock(config, layer) for layer in config.vace_layers)

    def repeated_blocks(self) -> Sequence[nn.Module]:
        controls = dict(zip(self.config.vace_layers, self.vace_blocks, strict=True))
        pairs = ([block, controls[layer]] if layer in controls else [block] for layer, block in enumerate(self.blocks))
        return [block for pair in pairs for block in pair]

    def passes(
        self, x: Tensor, time: Tensor, rows: Tensor | None, rope: Tensor, context: Context, attention: Attention
    ) -> list[Callable[[Tensor], Tensor]]:
        """Each VACE block runs beside the block that it adds to, so that only one addition is held at a time."""
        assert isinstance(context, ControlContext)
        weight, (_, ph, pw) = self.vace_patch.weight, self.config.patch_size
        patches = context.control.unflatten(4, (-1, pw)).unflatten(3, (-1, ph)).permute(0, 2, 3, 5, 1, 4, 6)
        patches = attention.enter(patches.flatten(4).flatten(1, 3).to(weight.dtype))
        control, done = F.linear(patches, weight.flatten(1), self.vace_patch.bias), 0

        def controlled(block: Callable[[Tensor], Tensor], number: int, hidden: Tensor) -> Tensor:
            nonlocal control, done
            hidden = block(hidden)
            # More than one if guidance skipped a layer.
            for control_block in list(self.vace_blocks)[done : number + 1]:
                control, addition = control_block(control, x, time, rope, context, attention)
            done = number + 1
            return hidden.add(addition, alpha=context.scales[number])

        passes = super().passes(x, time, rows, rope, context, attention)
        for number, layer in enumerate(self.config.vace_layers):
            passes[layer] = functools.partial(controlled, passes[layer], number)
        return passes
