"""LoRA's relatives. Their changes have full rank, so each is worked out only when its weight is."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from vcore.transform import Change


@dataclass(frozen=True, kw_only=True)
class LoHa(Change):
    """The elementwise product of two low-rank ones (arXiv 2108.06098)."""

    down: Tensor = field(kw_only=False)
    up_2: Tensor
    down_2: Tensor

    def add_to(self, rows: Tensor, base: Tensor) -> None:
        rows.addcmul_(
            self.up.to(rows) @ self.down.to(rows), self.up_2.to(rows) @ self.down_2.to(rows), value=self.scale
        )


@dataclass(frozen=True, kw_only=True)
class LoKr(Change):
    """The rows `taken` of the Kronecker product of `up` and `down` (arXiv 2309.14859).

    With `down_2`, the second factor is `down @ down_2`.
    """

    down: Tensor = field(kw_only=False)
    down_2: Tensor | None
    taken: range

    @property
    def rows(self) -> slice:
        return slice(self.row, self.row + len(self.taken))

    def add_to(self, rows: Tensor, base: Tensor) -> None:
        second = self.down.to(rows) if self.down_2 is None else self.down.to(rows) @ self.down_2.to(rows)
        product = torch.kron(self.up.to(rows).contiguous(), second.contiguous())
        rows.add_(product[self.taken.start : self.taken.stop], alpha=self.scale)


@dataclass(frozen=True, kw_only=True)
class DoRA(Change):
    """Changes the base by `direction`, and gives its rows or columns the lengths `up` (arXiv 2402.09353).

    `up` is [rows, 1, 1] or [1, inputs, 1], where the last stands for a convolution's kernel. `scale` is how far to go
    from the base towards the result.
    """

    direction: Change

    @property
    def rows(self) -> slice:
        return self.direction.rows

    def add_to(self, rows: Tensor, base: Tensor) -> None:
        changed, lengths = base.to(rows, copy=True), self.up.to(rows)
        self.direction.add_to(changed, base)
        vectors, others = changed.view(len(changed), lengths.shape[1], -1), (0, 2) if lengths.shape[1] > 1 else (1, 2)
        vectors *= lengths / torch.linalg.vector_norm(vectors, dim=others, keepdim=True).clamp_min(1e-12)
        rows.add_(changed.sub_(base), alpha=self.scale)
