"""Leaves the parameters that a DiT seldom needs in its files, and reads them when it asks."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from vcore.checkpoint import Checkpoint
from vcore.parts import Weights
from vcore.runtime import Runtime
from vcore.transform import Change, Transform, merged
from vcore.weights import load_weights


class OnDemand(Transform):
    """`verify` refuses files that have changed since they were checked."""

    def __init__(
        self,
        part: Weights,
        checkpoint: Checkpoint,
        runtime: Runtime,
        changes: Sequence[Change],
        verify: Callable[[], None],
    ) -> None:
        super().__init__()
        # The DiT will refer to this, so this must not refer to the DiT, or dropping it would wait for the collector.
        self.reads: dict[str, nn.Parameter] = part.left_in_files()
        self._dtypes = {name: part.dtype_of(name, runtime) for name in self.reads}
        self._pieces, self._stored = part.pieces(checkpoint)
        self._changes, self._device, self._verify = changes, runtime.device, verify

    def _read(self, name: str) -> Tensor:
        self._verify()
        holder, changes = nn.ParameterDict({"value": self.reads[name]}), [x for x in self._changes if x.name == name]
        pieces = [replace(piece, ours="value") for piece in self._pieces if piece.ours == name]
        dtype = self._dtypes[name]
        load_weights(holder, pieces, self._stored, self._device, lambda _: torch.float32 if changes else dtype)
        return merged(holder["value"], changes).to(dtype)

    def finish(self, dit: nn.Module) -> None:
        dit.read = self._read  # type: ignore[assignment]
