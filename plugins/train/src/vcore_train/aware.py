"""Quantisation-aware training: the exported DiT rounds as a quantiser will, and is exported in that format."""

from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor

from vcore.errors import VcoreError
from vcore.parts import Weights
from vcore.training import make_simulated
from vcore_train.config import Config


class Aware:
    """Changes a DiT on the meta device. `groups` holds, for each rounded weight, all that share its stored tensor."""

    def __init__(self, part: Weights, config: Config) -> None:
        if config.lora:
            raise VcoreError("quantization_aware trains whole weights, since a LoRA is not rounded. Leave out one")
        self._quantiser = make_simulated(str(config.quantization_aware), config.quantization_options)
        stored = part.names.by_stored(dict(part.module.named_parameters())).values()
        groups = {piece.ours: [other.ours for other in pieces] for pieces in stored for piece in pieces}
        self.groups: dict[str, Sequence[str]] = {}
        for prefix, block in part.named_blocks().items():
            own = [[x.removeprefix(f"{prefix}.") for x in groups[name]] for name, _ in block.named_parameters(prefix)]
            self.groups |= {f"{prefix}.{x}": groups[f"{prefix}.{x}"] for x in self._quantiser.simulate(block, own)}
        if not self.groups:
            raise VcoreError(f"{config.quantization_aware} can round none of this model's layers")

    def stored(self, name: str, weight: Tensor, ours: str, read: Callable[[str], Tensor]) -> Mapping[str, Tensor]:
        """What the export holds for the stored tensor `name`, which the parameter `ours` has rows in."""
        if ours not in self.groups:
            return {name: weight}
        largest = torch.stack([read(other).abs().max() for other in self.groups[ours]]).max()
        return self._quantiser.stored(name, weight, largest.cpu())
