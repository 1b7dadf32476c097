"""Layers that DiTs are made of. Each is plain PyTorch, and `fuse` moves it onto one kernel for inference."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vcore.embeddings import side_by_side

__all__ = ["AddNorm", "CrossAttention", "FeedForward", "Fusable", "Gate", "HeadNorm", "PerHeadNorm", "fuse"]

_QUERY_PIECES = 8


class Fusable(nn.Module):
    """A layer with a fused kernel. The kernels have no gradients, so training always takes the PyTorch path."""

    fused = False

    @property
    def on_kernel(self) -> bool:
        return self.fused and not torch.is_grad_enabled()

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        """Launch the kernel on a small input so that it is compiled. The weights may not be loaded yet.

        Of the layers that share a class and an `extra_repr`, only one is warmed up.
        """


def fuse(module: nn.Module, fused: bool = True) -> None:
    for layer in module.modules():
        if isinstance(layer, Fusable):
            layer.fused = fused


def warm_ups(module: nn.Module) -> list[Callable[[torch.device, torch.dtype], None]]:
    """One warm-up for each distinct kernel in a module."""
    layers = {(type(layer), layer.extra_repr()): layer for layer in module.modules() if isinstance(layer, Fusable)}
    return [layer.warm_up for layer in layers.values()]


class AddNorm(Fusable):
    """The work between two branches of a block: a gated residual sum, then a modulated layer norm.

    `x` and `update` are [batch, tokens, width]. `gate`, `scale` and `shift` are float32 [batch or 1, rows, width];
    `rows` gives each token's row as int32 [tokens], and is None when there is one row.
    """

    centred = True
    """A subclass that sets this to False has an RMS norm."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.width, self.eps = width, eps

    def extra_repr(self) -> str:
        return str(self.width)

    def forward(
        self,
        x: Tensor,
        update: Tensor | None = None,
        gate: Tensor | None = None,
        scale: Tensor | None = None,
        shift: Tensor | None = None,
        rows: Tensor | None = None,
        dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        """`x + update * gate`, and `norm(that) * scale + shift`. Without `scale` and `shift`, the sum twice.

        The sum has the precision of `x`, which is best kept in float32. The norm has `dtype`, by default the same.
        """
        dtype = dtype or x.dtype
        if self.on_kernel:
            from vcore.layers import _triton

            return _triton.add_norm(x, update, gate, scale, shift, rows, dtype, self.eps, self.centred)

        def per_token(table: Tensor) -> Tensor:
            return table if rows is None or table.shape[1] == 1 else table.index_select(1, rows)

        if update is not None:
            x = x + update if gate is None else torch.addcmul(x, update, per_token(gate)).to(x.dtype)
        if scale is None or shift is None:
            return x, x
        normed = (F.layer_norm if self.centred else F.rms_norm)(x.float(), (self.width,), eps=self.eps)
        return x, torch.addcmul(per_token(shift), normed, per_token(scale)).to(dtype)

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        from vcore.layers import _triton

        x = torch.zeros(1, 2, self.width, device=device)
        _triton.add_norm(x, x.to(dtype), None, None, None, None, dtype, self.eps, self.centred)


def _rotate(x: Tensor, rope: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # The compiler cannot fuse complex products.
        (a, b), (cos, sin) = x.unflatten(-1, (-1, 2)).unbind(-1), rope[:, None].unbind(-1)
        return torch.stack([a * cos - b * sin, a * sin + b * cos], -1).flatten(-2)
    pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * torch.view_as_complex(rope)[:, None]).flatten(-2)


class HeadNorm(Fusable):
    """An RMS norm across all heads of a query or key, then rotary position embedding on adjacent pairs."""

    halves: tuple[int, ...] = ()
    """For a subclass that pairs other channels, as `PerHeadNorm` can."""
    takes_angles = False
    """For a subclass whose `rope` is each head's own angles, within a turn: float32 [tokens, heads, head_dim / 2]."""

    def __init__(self, heads: int, head_dim: int, eps: float) -> None:
        super().__init__()
        self.heads, self.head_dim, self.eps = heads, head_dim, eps
        self.weight = nn.Parameter(torch.ones(heads * head_dim))

    def extra_repr(self) -> str:
        return f"{self.heads}, {self.head_dim}"

    def forward(self, x: Tensor, rope: Tensor | None = None) -> Tensor:
        """[batch, tokens, width] to [batch, tokens, heads, head_dim].

        `rope` holds cosines and sines, float32 [tokens, head_dim / 2, 2].
        """
        if self.on_kernel:
            from vcore.layers import _triton

            return _triton.head_norm(x, self.weight, rope, self.heads, self.eps)
        y = F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.eps).unflatten(-1, (self.heads, -1))
        return (y if rope is None else _rotate(y, rope)).to(x.dtype)

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        from vcore.layers import _triton

        x = torch.zeros(1, 2, self.heads * self.head_dim, device=device, dtype=dtype)
        _triton.head_norm(x, x[0, 0], None, self.heads, self.eps)


class PerHeadNorm(Fusable):
    """An RMS norm of each head of a query or key, with one gain for all heads, then rotary position embedding.

    That turns adjacent pairs, or else cuts a head into runs of the sizes `halves`, and pairs each run's two halves. The
    result has each pair side by side, which attention cannot tell if queries and keys agree.
    """

    def __init__(self, heads: int, head_dim: int, eps: float, halves: Sequence[int] = ()) -> None:
        super().__init__()
        if halves and (sum(halves) != head_dim or any(size % 2 for size in halves)):
            raise ValueError(f"halves must be even sizes that add up to {head_dim}, not {tuple(halves)}")
        self.heads, self.head_dim, self.eps, self.halves = heads, head_dim, eps, tuple(filter(None, halves))
        self.weight = nn.Parameter(torch.ones(head_dim))

    def extra_repr(self) -> str:
        return f"{self.heads}, {self.head_dim}, {self.halves}"

    def forward(self, x: Tensor, rope: Tensor | None = None) -> Tensor:
        """[batch, tokens, heads, head_dim], which may be a slice of a fused projection, to a contiguous one.

        `rope`, float32 [n, head_dim / 2, 2], turns the first n tokens; text tokens may follow.
        """
        if self.on_kernel:
            from vcore.layers import _triton_heads

            return _triton_heads.per_head_norm(x, self.weight, rope, self.halves, self.eps)
        y = F.rms_norm(x.float(), x.shape[-1:], self.weight.float(), self.eps)
        y = side_by_side(y, self.halves) if self.halves else y
        if rope is None:
            return y.to(x.dtype).contiguous()
        turned = _rotate(y[:, : len(rope)], rope).to(x.dtype)
        return torch.cat([turned, y[:, len(rope) :].to(x.dtype)], 1) if len(rope) < x.shape[1] else turned.contiguous()

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        from vcore.layers import _triton_heads

        x = torch.zeros(1, 2, self.heads, self.head_dim, device=device, dtype=dtype)
        _triton_heads.per_head_norm(x, x[0, 0, 0], None, self.halves, self.eps)


class CrossAttention(Fusable):
    """Attention to a few hundred keys, the last of which may stand for many equal ones."""

    def __init__(self, heads: int, head_dim: int) -> None:
        super().__init__()
        self.heads, self.head_dim = heads, head_dim

    def extra_repr(self) -> str:
        return f"{self.heads}, {self.head_dim}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, repeats: int = 1) -> Tensor:
        """All of [batch, tokens, heads, head_dim]. Raising a logit by log(repeats) counts its key `repeats` times."""
        if self.on_kernel:
            from vcore.layers import _triton

            return _triton.cross_attention(q, k, v, repeats)
        bias = None
        if repeats > 1 and q.dtype == torch.float32:
            bias = F.pad(q.new_full((1, 1), math.log(repeats)), (k.shape[1] - 1, 0))
        elif repeats > 1:
            # PyTorch wants the bias in the inputs' precision, where the logarithm would be off by up to 1.6%.
            k, v = (torch.cat([x, x[:, -1:].expand(-1, repeats - 1, -1, -1)], 1) for x in (k, v))
        batch, tokens, heads, _ = shape = q.shape
        # PyTorch's backward pass shares its work out by heads and keys, and so few would leave most of a GPU idle.
        if q.requires_grad and batch * heads <= 24 and tokens >= 4096 and tokens % _QUERY_PIECES == 0:
            q = q.unflatten(1, (_QUERY_PIECES, -1)).flatten(0, 1)
            k, v = (x.repeat_interleave(_QUERY_PIECES, 0) for x in (k, v))
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, bias).transpose(1, 2).reshape(shape)

    def warm_up(self, device: torch.device, dtype: torch.dtype) -> None:
        from vcore.layers import _triton

        x = torch.zeros(1, 2, self.heads, self.head_dim, device=device, dtype=dtype)
        _triton.cross_attention(x, x, x, 1)


class Gate(Fusable):
    """`x` times the SiLU of `logits`, as in SwiGLU, or with `sigmoid` times twice their sigmoid.

    `x` is [..., width]. `logits` may be narrower, and each then serves a run of channels, such as a head's.
    """

    def __init__(self, sigmoid: bool = False) -> None:
        super().__init__()
        self.sigmoid = sigmoid

    def forward(self, x: Tensor, logits: Tensor) -> Tensor:
        if self.on_kernel:
            from vcore.layers import _triton

            return _triton.gate(x, logits, self.sigmoid)
        factors = 2 * logits.sigmoid() if self.sigmoid else F.silu(logits)
        return (x.unflatten(-1, (logits.shape[-1], -1)) * factors[..., None]).flatten(-2)


class FeedForward(Fusable):
    """Two linear layers around a tanh GELU."""

    def __init__(self, width: int, hidden: int, out: int | None = None, bias: bool = True) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden, bias), nn.Linear(hidden, out or width, bias)

    def forward(self, x: Tensor) -> Tensor:
        if self.on_kernel and x.is_cuda and type(self.up) is nn.Linear:
            # cuBLASLt applies the tanh GELU before it writes the product, which saves two passes over it.
            bias = x.new_zeros(self.up.out_features) if self.up.bias is None else self.up.bias
            hidden = torch._addmm_activation(bias, x.flatten(0, -2), self.up.weight.T, use_gelu=True)
            return self.down(hidden).unflatten(0, x.shape[:-1])
        return self.down(F.gelu(self.up(x), approximate="tanh"))
