"""Applies LoRAs to a DiT that has loaded, and never writes to its weights.

Each block gets changed copies of its weights for the moment of its forward pass. A video has far more tokens than a
layer has inputs, so that moves less memory than adding `up @ down @ x` to each output, and leaves fused kernels alone.
"""

from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from vcore.errors import VcoreError
from vcore.lora._changes import by_name
from vcore.parts import DiT
from vcore.runtime import Runtime
from vcore.transform import Adaptable, Change, merged


def _joined(changes: Sequence[Change], rows: int, dtype: torch.dtype) -> list[Change]:
    """The low-rank changes as one product over all rows, and then the others."""
    if not (low := [change for change in changes if change.low_rank]):
        return list(changes)
    down = torch.cat([change.down.to(dtype) for change in low if change.down is not None])
    up = down.new_zeros(rows, len(down))
    for change, columns in zip(low, up.split([change.up.shape[1] for change in low], 1), strict=True):
        columns[change.rows] = change.scale * change.up.float()
    return [Change(low[0].name, 0, up, down, 1.0), *(change for change in changes if not change.low_rank)]


def _layer(layers: Mapping[str, nn.Module], name: str, shape: torch.Size) -> tuple[nn.Module, Tensor | None]:
    """The layer that has a parameter, and the parameter unless the layer keeps it in a form of its own."""
    place, _, attribute = name.rpartition(".")
    layer = layers.get(place)
    if isinstance(layer, Adaptable) and attribute == "weight":
        return layer, None
    value = getattr(layer, attribute, None)
    if layer is None or not isinstance(value, nn.Parameter) or value.shape != shape or value.itemsize < 2:
        raise VcoreError(
            f"a LoRA changes {name}, which the DiT lacks or a transform has replaced. Load it with the model"
        )
    return layer, value


class Overlay:
    """One DiT's changes, on the device. `shapes` holds its parameters as they were before any transform."""

    def __init__(self, dit: DiT, changes: Sequence[Change], shapes: Mapping[str, Tensor], runtime: Runtime) -> None:
        self.source, layers = changes, dict(dit.named_modules())
        self._changes: dict[str, tuple[nn.Module, list[Change]]] = {}
        for name, own in by_name(changes).items():
            layer, value = _layer(layers, name, shapes[name].shape)
            own = [change.map(lambda x: x.to(runtime.device)) for change in own]
            dtype = runtime.dtype if value is None else value.dtype
            self._changes[name] = layer, _joined(own, len(shapes[name]), dtype)
        # The first block changes with what lies outside the blocks, since a step cache's signal may come from it.
        places = {module: place for place, module in layers.items()}
        self._blocks = {
            block: [name for name in self._changes if name.startswith(f"{places[block]}.")]
            for block in dit.repeated_blocks()[1:]
        }
        self.nbytes = sum(x.nbytes for _, own in self._changes.values() for change in own for x in change.tensors)

    def _change(self, names: Collection[str], undo: ExitStack) -> None:
        for name in names:
            (layer, changes), attribute = self._changes[name], name.rpartition(".")[2]
            if isinstance(layer, Adaptable) and attribute == "weight":
                undo.callback(setattr, layer, "changes", layer.changes)
                layer.changes = changes
            else:
                undo.callback(setattr, layer, attribute, base := getattr(layer, attribute))
                setattr(layer, attribute, nn.Parameter(merged(base, changes), requires_grad=False))

    def apply(self) -> ExitStack:
        """Closing the result leaves the DiT as it was."""
        in_block = ExitStack()

        def before(block: nn.Module, _: Any) -> None:
            self._change(self._blocks[block], in_block)

        with ExitStack() as undo:
            undo.enter_context(in_block)
            self._change(self._changes.keys() - {name for names in self._blocks.values() for name in names}, undo)
            # These run inside the hooks that bring a streamed or sharded block's weights and take them away.
            for block in self._blocks:
                undo.enter_context(block.register_forward_pre_hook(before))
                undo.enter_context(
                    block.register_forward_hook(lambda *_: in_block.close(), prepend=True, always_call=True)
                )
            return undo.pop_all()
